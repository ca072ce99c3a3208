"""`summary` beside XProf's overview on a recorded trace of 1M events, and alone on ten times that.

Each is a whole command in a fresh process. A last part checks that the time is linear in traces of
awkward shapes. `python summary_speed.py FOLDER peer`, `... scaling` or `... shapes` runs one part,
and keeps the recorded traces in FOLDER.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchlib import interleave, peak_memory, print_setup, print_table
from trainrig import profiler

RECORD = """
import sys, jax, jax.numpy as jnp
from trainrig import profiler

def loss(weights, x):
    for number, w in enumerate(weights):
        with jax.named_scope(f"layer_{number}"):
            x = jnp.tanh(x @ w)
    return (x * x).sum()

@jax.jit
def step(weights, x):
    return [w - 0.01 * g for w, g in zip(weights, jax.grad(loss)(weights, x))]

def run(steps, path=None):
    weights, x = [jnp.eye(16)] * 24, jnp.ones((16, 16))
    with profiler.record(path) as recording:
        for number in range(steps):
            with profiler.StepTraceContext("train", number):
                weights = jax.block_until_ready(step(weights, x))
    return recording

run(1)
run(round(int(sys.argv[2]) / len(run(50).trace) * 50), sys.argv[1])
"""
COUNT = "import sys; from trainrig import profiler; print(len(profiler.load(sys.argv[1])))"


def recorded(folder, events):
    """Return a real JAX trace of about this many events, and their exact number."""
    path = folder / str(events) / "plugins" / "profile" / "run" / "host.xplane.pb"
    count = folder / f"{events}.count"
    if not count.exists():
        subprocess.run([sys.executable, "-c", RECORD, path, str(events)], check=True)
        count.write_bytes(subprocess.check_output([sys.executable, "-c", COUNT, path]))
    return path, int(count.read_text())


class Command:
    """Runs a command on a fresh copy of a trace, since XProf caches its results beside one."""

    def __init__(self, words, trace):
        self.words, self.trace, self.peak_mb = words, trace, 0.0

    def __call__(self):
        with tempfile.TemporaryDirectory(dir=self.trace.parents[4]) as folder:
            Path(folder, "host.xplane.pb").hardlink_to(self.trace)
            env = {**os.environ, "TMPDIR": folder, "XDG_CACHE_HOME": folder}
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            process = subprocess.Popen([*self.words, folder], env=env, **quiet)
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = status
        assert status == 0, self.words
        self.peak_mb = max(self.peak_mb, peak_memory(usage) / 2**20)


def ours(trace):
    return Command([sys.executable, "-m", "trainrig.profiler", "summary"], trace)


def peer(folder):
    trace, events = recorded(folder, 1_000_000)
    commands = {
        "ours": ours(trace),
        "XProf": Command([shutil.which("xprof"), "get_overview"], trace),
    }
    timings = interleave(commands, rounds=7)
    share = commands["ours"].peak_mb / commands["XProf"].peak_mb
    print(f"{events:,} events, {trace.stat().st_size / 1e6:.0f} MB\n")
    times = ["time", *timings.values(), f"{timings['XProf'] / timings['ours']} faster"]
    memory = ["peak memory", *(f"{command.peak_mb:.0f} MB" for command in commands.values())]
    memory.append(f"{share:.2f} of it")
    print_table(["", "summary", "xprof get_overview", "ratio"], [times, memory])


def scaling(folder):
    traces = [recorded(folder, events) for events in (1_000_000, 10_000_000)]
    commands = {f"{events:,}": ours(trace) for trace, events in traces}
    timings = interleave(commands, rounds=2, warmup=0)
    rows = []
    for (name, command), (_, events) in zip(commands.items(), traces, strict=True):
        each = f"{timings[name].median / events * 1e6:.2f} us"
        memory = f"{command.peak_mb:.0f} MB", f"{command.peak_mb * 2**20 / events:.0f} B"
        rows.append([name, timings[name], each, *memory])
    print_table(["events", "time", "an event", "peak memory", "an event"], rows)


def span(name, start, length, category="cpu_op", thread=1, **args):
    ids = {"pid": 1, "tid": thread, "cat": category, "name": name}
    return {"ph": "X", **ids, "ts": start, "dur": length, "args": args}


def mark(name, start, length, thread=1, **args):
    return span(name, start, length, "user_annotation", thread, **args)


def step(i, name="train"):
    return mark(name, i * 1000, 1000, step_num=i)


def kernel(i, name="gemm", device=0, stream=7, thread=1, start=None):
    start = i * 1000 + 700 if start is None else start
    launch = span("cudaLaunchKernel", i * 1000 + 690, 5, "cuda_runtime", thread, correlation=i)
    work = span(name, start, 200, "kernel", stream, correlation=i, device=device)
    return [launch, {**work, "pid": 2 + device}]


def compilation(i, function):
    return [
        span(f"PjitFunction({function})", i * 1000, 600),
        span("backend_compile", i * 1000 + 9, 500),
    ]


def allocation(i):
    sizes = {"Bytes": 8, "Total Allocated": 8 * i, "Addr": i}
    return span("[memory]", i * 1000 + 5, 0, "cpu_instant_event", **sizes)


def sync(i):
    return span("cudaStreamSynchronize", i * 1000 + 696, 210, "cuda_runtime")


# For each shape, the events of the i-th of n parts of a trace.
SHAPES = {
    "a plain loop": lambda i, n: [step(i), mark("load", i * 1000, 600), *kernel(i), sync(i)],
    "a name for each step": lambda i, n: [step(i, f"loss {i * 7919:x}"), *kernel(i)],
    "a name for each op and span": lambda i, n: [mark(f"a{i}", i * 1000, 900), *kernel(i, f"k{i}")],
    "a thread and a stream for each op": lambda i, n: [
        mark("task", i * 1000, 900, i),
        span("trainrig.metadata#id=1#", i * 1000 + 1, 1, "user_annotation", i),
        *kernel(i, stream=i, thread=i),
    ],
    "a device for each 100 steps": lambda i, n: [step(i), *kernel(i, "ncclKernel", i % (n // 100))],
    "spans nested n deep": lambda i, n: [mark("f", i, 3000 * n - 2 * i), *kernel(i)],
    "ops nested n deep": lambda i, n: [span(f"aten::op{i % 2}", i, 3 * n - 2 * i)],
    "spans that all overlap": lambda i, n: [mark("task", i * 1000, 500 * n), *kernel(i)],
    "the host n steps ahead": lambda i, n: [step(i), *kernel(i, start=i * 3000 + 700)],
    "a recompile in each step": lambda i, n: [step(i), *compilation(i, "sin"), *kernel(i)],
    "n functions that recompile": lambda i, n: [step(i), *compilation(i, f"f{i // 2}"), *kernel(i)],
    "a leak in each step": lambda i, n: [step(i), allocation(i), *kernel(i)],
}


def seconds_to_report(folder):
    times = []
    for _ in range(2):
        start = time.process_time()
        summary = profiler.summarize(folder)
        summary.to_text(), summary.to_html()
        times.append(time.process_time() - start)
    return min(times)


def shapes(_):
    """Linear time gives 8 for eight times the events, and quadratic time 64."""

    def of_one_trace(part):
        return lambda n: [{"traceEvents": [event for i in range(n) for event in part(i, n)]}]

    def of_many_ranks(n):
        events = [event for i in range(50) for event in (step(i), *kernel(i, "ncclKernel"))]
        return [{"distributedInfo": {"rank": r}, "traceEvents": events} for r in range(n // 50)]

    builders = {name: of_one_trace(part) for name, part in SHAPES.items()}
    rows = []
    for name, build in {**builders, "a rank for each 50 steps": of_many_ranks}.items():
        times = []
        for size in (2_000, 16_000):
            with tempfile.TemporaryDirectory() as folder:
                for number, trace in enumerate(build(size)):
                    Path(folder, f"{number}.trace.json").write_text(json.dumps(trace))
                times.append(seconds_to_report(folder))
        growth = f"{times[1] / times[0]:.1f}x"
        rows.append([name, *(f"{seconds * 1e3:.0f} ms" for seconds in times), growth])
    print_table(["shape of trace", "n = 2,000", "n = 16,000", "growth"], rows)


PARTS = {"peer": peer, "scaling": scaling, "shapes": shapes}

if __name__ == "__main__":
    print_setup("Summary of a large trace", "jax", "numpy", "protobuf")
    with tempfile.TemporaryDirectory() as scratch:
        for part in sys.argv[2:] or PARTS:
            PARTS[part](Path(sys.argv[1] if sys.argv[1:] else scratch))
