"""Whether `diff` catches 20% more work, and passes the same work, while other programs compete.

Each run is recorded beside 0 to 3 busy processes for each core, drawn at random. On a machine that
is busy already, `python diff_under_load.py N` starts at most N in all. Every run is then compared
with every other of its workload.
"""

import collections
import contextlib
import itertools
import os
import random
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import torch

from benchlib import print_setup, print_table
from trainrig import profiler

RUNS, STEPS, FAIL_ABOVE = 6, 20, 10
LAYERS, ROWS, WIDTH = 5, 320, 256
MORE_LAYERS, MORE_ROWS = {"layers": 6}, {"rows": 384}

warnings.filterwarnings("ignore", ".*Profiler clears events")
draw = random.Random(0)
most_competitors = int(sys.argv[1]) if sys.argv[1:] else 3 * os.cpu_count()


def torch_step(layers=LAYERS, rows=ROWS):
    parts = [
        part for _ in range(layers) for part in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh())
    ]
    model, x = torch.nn.Sequential(*parts), torch.randn(rows, WIDTH)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


def jax_step(layers=LAYERS, rows=ROWS):
    def loss(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return jnp.square(x).mean()

    @jax.jit
    def train_step(weights, x):
        return [w - 0.01 * g for w, g in zip(weights, jax.grad(loss)(weights, x), strict=True)]

    weights, x = [jnp.eye(WIDTH)] * layers, jnp.ones((rows, WIDTH))
    return lambda: jax.block_until_ready(train_step(weights, x))


@contextlib.contextmanager
def torchs_own(path):
    with torch.profiler.profile() as profile:
        yield
    profile.export_chrome_trace(str(path))


def ours(framework, **options):
    return lambda path: profiler.record(path, frameworks=[framework], **options)


@contextlib.contextmanager
def competitors():
    # The line that each prints says that it has started.
    command = [sys.executable, "-Sc", "print(flush=True)\nwhile True: pass"]
    with contextlib.ExitStack() as stack:
        for _ in range(draw.randint(0, most_competitors)):
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            process.stdout.readline()
        yield


def run(step, recorder):
    step()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace")
        with competitors(), recorder(path):
            for number in range(STEPS):
                with profiler.StepTraceContext("train", number):
                    step()
        return profiler.load(path)


def verdicts(pairs):
    return collections.Counter(
        profiler.diff(*pair, fail_above=FAIL_ABOVE).verdict for pair in pairs
    )


def cells(more, same):
    return [
        f"{more['regression']} of {more.total()}",
        more["ok"],
        f"{same['regression']} of {same.total()}",
        same["inconclusive"],
    ]


def compare(make, change, recorder):
    """Count the verdicts on more work, and on the same work."""
    base, heavier = make(), make(**change)
    before, after = zip(
        *[(run(base, recorder), run(heavier, recorder)) for _ in range(RUNS)], strict=True
    )
    return verdicts(itertools.product(before, after)), verdicts(itertools.permutations(before, 2))


print_setup("diff on a loaded machine", "jax", "torch")
rows, all_more, all_same = [], collections.Counter(), collections.Counter()
for label, make, change, recorder in (
    ("torch, a sixth layer", torch_step, MORE_LAYERS, ours("torch")),
    ("torch, a larger batch", torch_step, MORE_ROWS, ours("torch")),
    ("torch's own profiler, a sixth layer", torch_step, MORE_LAYERS, torchs_own),
    ("JAX, a sixth layer", jax_step, MORE_LAYERS, ours("jax")),
    ("JAX, a larger batch", jax_step, MORE_ROWS, ours("jax")),
):
    more, same = compare(make, change, recorder)
    rows.append([label, *cells(more, same)])
    all_more, all_same = all_more + more, all_same + same
rows.append(["all", *cells(all_more, all_same)])
# This trace holds no count of the change, so only the times can show it.
uncounted = compare(torch_step, MORE_ROWS, ours("torch", shapes=False))
rows.append(["apart: torch, a larger batch, shapes=False", *cells(*uncounted)])
print_table(["20% more work", "caught", "called ok", "false alarms", "inconclusive"], rows)

print(f"load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
caught = all_more["regression"] / all_more.total()
false_alarms = all_same["regression"] / all_same.total()
print(f"caught: {caught:.1%}")
print(f"false alarms: {false_alarms:.1%}")
