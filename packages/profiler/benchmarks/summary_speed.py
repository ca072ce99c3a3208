"""`summary` beside XProf's overview on a recorded trace of 1M events, and alone on ten times that.

Each is a whole command in a fresh process. `python summary_speed.py FOLDER peer` or
`... FOLDER scaling` runs one part, and keeps the traces in FOLDER.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchlib import interleave, peak_memory, print_setup, print_table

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
    times = ["time", *timings.values(), (timings["XProf"] / timings["ours"]).at_least(4)]
    memory = ["peak memory", *(f"{command.peak_mb:.0f} MB" for command in commands.values())]
    memory.append(f"{share:.2f} of it, {'meets' if share <= 1 / 3 else 'MISSES'} a third")
    print_table(["", "summary", "xprof get_overview", "ratio and target"], [times, memory])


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


if __name__ == "__main__":
    print_setup("Summary of a large trace", "jax", "numpy", "protobuf")
    with tempfile.TemporaryDirectory() as scratch:
        for part in sys.argv[2:] or ("peer", "scaling"):
            {"peer": peer, "scaling": scaling}[part](Path(sys.argv[1] if sys.argv[1:] else scratch))
