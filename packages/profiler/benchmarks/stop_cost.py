"""How long a program waits for a torch recording to end, against torch's own stop and export."""

import contextlib
import random
import tempfile
import time
import warnings
from pathlib import Path

import torch

from benchlib import Timing, print_setup, print_table
from trainrig import profiler

ROUNDS, STEPS = 9, 10

warnings.filterwarnings("ignore", ".*Profiler clears events")
layer = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
model = torch.nn.TransformerEncoder(layer, 4)
optimizer = torch.optim.AdamW(model.parameters())


def train(mark):
    for step in range(STEPS):
        with mark(step):
            optimizer.zero_grad()
            model(torch.ones(2, 8, 32)).sum().backward()
            optimizer.step()


@contextlib.contextmanager
def torchs(folder, *, shapes, memory=False):
    with torch.profiler.profile(record_shapes=shapes, profile_memory=memory) as profile:
        train(lambda step: torch.profiler.record_function("train"))
        yield
    profile.export_chrome_trace(str(folder / "trace.json"))


@contextlib.contextmanager
def ours(folder, **options):
    with profiler.record(folder / "trace.xplane.pb", **options):
        train(lambda step: profiler.StepTraceContext("train", step))
        yield


def compare(label, folder, **options):
    """Time only the end of each block, in a new order every round. The first round warms up."""
    timings = {torchs: Timing(), ours: Timing()}
    for number in range(1 + ROUNDS):
        for variant in random.Random(number).sample(list(timings), 2):
            with variant(folder, **options):
                start = time.perf_counter()
            if number:
                timings[variant].seconds.append(time.perf_counter() - start)
    events = len(profiler.load(folder / "trace.xplane.pb"))
    ratio = timings[ours] / timings[torchs]
    return [label, f"{events:,}", timings[ours], timings[torchs], ratio]


def cost_of_defaults(folder):
    """Time the steps and the stop of `record`, with its shapes, against recordings without them."""
    variants = {
        "record": lambda: ours(folder),
        "record(shapes=False)": lambda: ours(folder, shapes=False),
        "torch's default, with no shapes": lambda: torchs(folder, shapes=False),
    }
    steps, stops = ({name: Timing() for name in variants} for _ in range(2))
    for number in range(1 + ROUNDS):
        for name in random.Random(number).sample(list(variants), len(variants)):
            start = time.perf_counter()
            with variants[name]():
                trained = time.perf_counter()
            if number:
                steps[name].seconds.append(trained - start)
                stops[name].seconds.append(time.perf_counter() - trained)
    others = list(variants)[1:]
    return [[name, steps["record"] / steps[name], stops["record"] / stops[name]] for name in others]


print_setup("Stopping a torch recording", "torch")
with tempfile.TemporaryDirectory() as name:
    rows = [
        compare("ops", Path(name), shapes=False),
        compare("shapes, as by default", Path(name), shapes=True),
        compare("shapes and memory", Path(name), shapes=True, memory=True),
    ]
    print_table(["record() against", "steps", "stop"], cost_of_defaults(Path(name)))
    import jax  # noqa: F401

    rows.append(compare("ops, with JAX recording too", Path(name), shapes=False))
print_table(["recorded", "events", "record", "torch", "ratio"], rows)
