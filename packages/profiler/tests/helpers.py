import itertools
import json
import re
import subprocess
import sys
import textwrap
import time

from trainrig.profiler import _cli
from trainrig.profiler._formats import perfetto, schema
from trainrig.profiler._formats.planes import PlaneWriter
from trainrig.profiler._formats.trace import parse_trace

HOSTILE = '</script><img src=x onerror="document.title=1">\x1b[2J\u202e\n`&amp;'


def python(code, *args, **options):
    """Run a program in a fresh interpreter, and return what it prints."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def python_counting_graphs(code, *args):
    """Like `python`, with a `backend` for torch.compile that adds each graph to `graphs`."""
    prelude = """
        graphs = []
        def backend(graph, inputs):
            graphs.append(graph)
            return graph
    """
    return python(textwrap.dedent(prelude) + textwrap.dedent(code), *args)


def command(capsys, *args):
    """Run trainrig-profile, and return its status, output and errors."""
    capsys.readouterr()
    status = _cli.main(list(map(str, args)))
    return status, *capsys.readouterr()


def until(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def kinds(summary):
    return [finding.kind for finding in summary.findings]


def only(summary, kind):
    (finding,) = (finding for finding in summary.findings if finding.kind == kind)
    return finding


def budget(summary):
    return {entry["cause"]: entry["us"] for entry in summary.budget}


def what_if(summary):
    return {entry["cause"]: entry["step_us"] for entry in summary.what_if}


def notes(summary):
    return " ".join(summary.warnings)


def row(table, name):
    (found,) = (entry for entry in table if entry["name"] == name)
    return found


def retimed(trace, slow=None, us=0):
    """Keep a live trace's events and their order, and replace its clock with an even one.

    A microsecond passes from each start or end to the next, and `us` more just before the end of
    each event whose name matches `slow`. So nothing depends on how fast the machine was.
    """
    events = list(perfetto.events([trace]))
    spans = [
        (event, round(event["ts"] * 1000), round((event["ts"] + event["dur"]) * 1000))
        for event in events
        if event["ph"] == "X"
    ]
    late = {end for event, _, end in spans if slow and re.match(slow, event["name"])}
    assert late or not slow
    moments = sorted({moment for _, *ends in spans for moment in ends})
    ticks = itertools.accumulate(1 + us * (moment in late) for moment in moments)
    clock = dict(zip(moments, ticks, strict=True))
    for event, start, end in spans:
        event.update(ts=clock[start], dur=clock[end] - clock[start])
    return parse_trace(json.dumps(events).encode(), trace.path)


class XlaCpu:
    """Builds the trace of an imagined JAX job on a CPU."""

    def __init__(self):
        self.space = schema.Space()
        self.plane = PlaneWriter(self.space, "/host:CPU")
        self.lines = {}

    def add(self, name, start, duration=0, thread="python", **stats):
        if thread not in self.lines:
            self.lines[thread] = self.plane.plane.lines.add(
                id=len(self.lines), name=thread.encode()
            )
        times = round(start * 1e6), round(duration * 1e6)
        self.lines[thread].events.append(self.plane.event(name, *times, stats))

    def op(self, name, start, duration, thread="pool/1"):
        self.add(name, start, duration, thread, hlo_op=name, hlo_module="jit_step", program_id=1)

    def program(self, *dimensions):
        instruction = {"opcode": b"dot", "shape": {"dimensions": dimensions}}
        hlo = schema.Hlo(module={"computations": [{"instructions": [instruction]}]})
        plane = PlaneWriter(self.space, "/host:metadata")
        stats = plane.event_type("jit_step(1)").stats
        plane.add_stats(stats, {"Hlo Proto": hlo.SerializeToString()})

    def trace(self):
        return parse_trace(self.space.SerializeToString(), "built")


class Kineto:
    """Builds the trace of an imagined GPU job, in the form that torch writes."""

    def __init__(self, **header):
        self.header = {"schemaVersion": 1, **header}
        self.events = []

    def host(self, name, ts, dur, cat="user_annotation", tid=1, **args):
        self.events.append(
            {"ph": "X", "cat": cat, "name": name, "pid": 100, "tid": tid, "ts": ts, "dur": dur}
            | {"args": args}
        )

    def step(self, number, ts, dur):
        self.host(f"ProfilerStep#{number}", ts, dur)

    def kernel(self, name, ts, dur, stream=7, cat="kernel", launched=None, tid=1, **args):
        correlation = len(self.events)
        if launched is not None:
            self.host("cudaLaunchKernel", launched, 2, "cuda_runtime", tid, correlation=correlation)
        self.events.append(
            {"ph": "X", "cat": cat, "name": name, "pid": 0, "tid": stream, "ts": ts, "dur": dur}
            | {"args": {"device": 0, "stream": stream, "correlation": correlation, **args}}
        )

    def text(self):
        return json.dumps({**self.header, "traceEvents": self.events}, indent=1, ensure_ascii=False)

    def trace(self):
        text = json.dumps({**self.header, "traceEvents": self.events})
        return parse_trace(text.encode(), "built")

    def save(self, path):
        path.write_text(self.text(), encoding="utf-8")
        return path


def steady(durations, kernel="gemm", **header):
    """A job whose steps take the given times, nearly all of it in one kernel."""
    job, now = Kineto(**header), 1000.0
    for number, duration in enumerate(durations):
        job.step(number, now, duration)
        job.host("forward", now + 1, 30)
        job.kernel(kernel, now + 20, duration - 140, launched=now + 5)
        job.kernel("relu", now + duration - 110, 100, launched=now + 40)
        now += duration
    return job
