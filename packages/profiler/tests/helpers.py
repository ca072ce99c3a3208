import json
import subprocess
import sys
import textwrap
import time

from trainrig.profiler import _cli


def python(code, *args, **options):
    """Run a program in a fresh interpreter, and return what it prints."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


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


def row(table, name):
    (found,) = (entry for entry in table if entry["name"] == name)
    return found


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

    def kernel(self, name, ts, dur, stream=7, cat="kernel", launched=None, tid=1):
        correlation = len(self.events)
        if launched is not None:
            self.host("cudaLaunchKernel", launched, 2, "cuda_runtime", tid, correlation=correlation)
        self.events.append(
            {"ph": "X", "cat": cat, "name": name, "pid": 0, "tid": stream, "ts": ts, "dur": dur}
            | {"args": {"device": 0, "stream": stream, "correlation": correlation}}
        )

    def text(self):
        return json.dumps({**self.header, "traceEvents": self.events}, indent=1, ensure_ascii=False)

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
