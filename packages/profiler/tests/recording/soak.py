"""Record and capture a busy torch program over and over, and count its deaths.

    python tests/recording/soak.py [RECORDINGS CAPTURES]

Each program has two more threads that run torch without pause, and a span that stays open from one
recording into the next. One that dies is counted, and another takes over.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from trainrig import profiler

# What the recordings take turns to add.
OPTIONS = [{}, {"shapes": True, "modules": True}, {"memory": True}, {}, {"python_tracer": True}]


def new_step():
    import torch

    model = torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(4)])
    optimizer = torch.optim.SGD(model.parameters(), 0.001)

    def step(update=True):
        model(torch.ones(2, 8)).sum().backward()
        if update:
            optimizer.step()

    step()
    return step


def start_load():
    def work(step):
        while True:
            with profiler.TraceContext("background"):
                step(update=False)

    # Every torch op gives up the interpreter's lock, and would wait 5 ms to get it back.
    sys.setswitchinterval(1e-4)
    for _ in range(2):
        threading.Thread(target=work, args=[new_step()], daemon=True).start()


def long_spans():
    """Each `next` ends a span of torch's own, and begins another."""
    import torch

    while True:
        with torch.profiler.record_function("epoch"):
            yield


def record_in_this_process(count):
    step, spans = new_step(), long_spans()
    start_load()
    for options in itertools.islice(itertools.cycle(OPTIONS), count):
        with profiler.record(**options) as recording:
            next(spans)
            step()
        assert len(list(recording.trace.events("aten::addmm"))) == 4
        print(flush=True)


def serve_in_this_process():
    step, spans = new_step(), long_spans()
    start_load()
    with profiler.start_server(0) as server:
        print(server.port, flush=True)
        parent = os.getppid()
        while os.getppid() == parent:
            next(spans)
            step()


def start(*args):
    command = [sys.executable, __file__, *map(str, args)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)


def deaths_in_recordings(count):
    deaths = 0
    while count > 0:
        with start("record", count) as program:
            count -= len(program.stdout.readlines())
        deaths += program.returncode != 0
        count -= program.returncode != 0
    return deaths


def deaths_in_captures(count):
    deaths = 0
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "capture.xplane.pb")
        while count > 0:
            with start("serve") as program:
                try:
                    target = f"127.0.0.1:{int(program.stdout.readline())}"
                    while count > 0:
                        count -= 1
                        profiler.capture(target, duration=0.02, output=path)
                        assert any(
                            e.name.startswith("aten::") for e in profiler.load(path).events()
                        )
                except profiler.TraceError:
                    program.wait(10)  # raises if it lives, since the capture should have worked
                    deaths += 1
                finally:
                    program.kill()
    return deaths


def main(recordings=2000, captures=300):
    began = time.monotonic()
    deaths = deaths_in_recordings(int(recordings)), deaths_in_captures(int(captures))
    print(f"{deaths[0]} deaths in {recordings} recordings, {deaths[1]} in {captures} captures")
    print(f"{time.monotonic() - began:.0f} s")
    return any(deaths)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["record", count]:
            record_in_this_process(int(count))
            os._exit(0)  # torch's threads do not survive the interpreter's shutdown
        case ["serve"]:
            serve_in_this_process()
            os._exit(0)
        case counts:
            sys.exit(main(*counts))
