"""What a FlightRecorder costs, what it finds, and whether it stays quiet on healthy runs.

Name keys of SECTIONS to run only those: python recorder.py tiny faults
"""

import gc
import logging
import sys
import tempfile
import tracemalloc
from pathlib import Path

import torch
from _models import distilgpt2, tiny_gpt
from sklearn.datasets import load_digits
from torch import nn

from benchlib import Timing, interleave, print_setup, print_table
from trainrig.hooks import FlightRecorder
from trainrig.hooks._recorder.signals.growth import SAMPLE_EVERY

HEALTHY_STEPS = 20_000
LATE_STEP = 1000


def time_recorder(build, rounds, *, compiled=False):
    """Time plain, ordinary and sampled steps of one model, and charge each its share of samples."""
    model, tokens = build()
    run = torch.compile(model, fullgraph=True) if compiled else model
    state = torch.optim.AdamW(model.parameters(), 1e-5).state

    def forward_backward(batch):
        loss = run(batch, labels=batch).loss
        loss.backward()
        return loss

    def stepper(*, recorded, sampled=False):
        # Each has its own optimizer, for its own hooks, but all work on the same memory.
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
        optimizer.state = state
        recorder = FlightRecorder(run, optimizer, None) if recorded else None
        if recorder:
            recorder._session.monitor._growth.schedule.is_due = lambda: sampled

        def step():
            recorder.run(forward_backward, tokens) if recorder else forward_backward(tokens)
            optimizer.step()
            optimizer.zero_grad()

        return step

    variants = {
        "plain": stepper(recorded=False),
        "ordinary": stepper(recorded=True),
        "sampled": stepper(recorded=True, sampled=True),
    }
    plain, ordinary, sampled = interleave(variants, rounds=rounds).values()
    share = (sampled.median - ordinary.median) / SAMPLE_EVERY
    ours = Timing([seconds + share for seconds in ordinary.seconds])
    name = f"{build.__name__}{', compiled' * compiled}"
    yield f"{name}: step of {plain}", ours / plain
    yield f"{name}: a sampled step alone", sampled / plain


def faults():
    """Plant each of six faults late in a run, under each kind of loop."""
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.recorder import planted, trainers

    def plain_loop(folder, fault, steps, at):
        model = planted.Net(fault, at)
        optimizer, schedule = planted.optimizer_for(model, fault)
        recorder = FlightRecorder(model, optimizer, folder, on_fault="skip")
        planted.train(model, optimizer, recorder, steps, fault, schedule)
        return recorder

    def under(build):
        def train(folder, fault, steps, at):
            trainer, _, fit = build(folder, fault, steps, at)
            recorder = FlightRecorder.for_trainer(trainer, folder, on_fault="skip")
            fit()
            return recorder

        return train

    loops = {
        "plain loop": plain_loop,
        "Trainer": under(trainers.hugging_face),
        "Lightning": under(trainers.lightning_trainer),
    }
    for name, train in loops.items():
        wrong = {}
        for fault in planted.EXPECTED:
            with tempfile.TemporaryDirectory() as folder:
                steps = planted.steps_for(fault, LATE_STEP)
                recorder = train(Path(folder), fault, steps, LATE_STEP)
            if mismatches := planted.mismatches(recorder.incidents, fault, LATE_STEP):
                wrong[fault] = mismatches
        yield f"faults at step {LATE_STEP}, {name}", f"{6 - len(wrong)} of 6 right {wrong or ''}"


def healthy():
    """Train on the digits with each optimizer, and compare Python's live memory early and late."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    optimizers = {
        "AdamW": lambda weights: torch.optim.AdamW(weights, 1e-3),
        "SGD": lambda weights: torch.optim.SGD(weights, 0.02, momentum=0.9, weight_decay=1e-4),
    }
    for name, make in optimizers.items():
        torch.manual_seed(0)
        hidden = nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2)
        model = nn.Sequential(*hidden, nn.Linear(64, 10))
        optimizer = make(model.parameters())
        recorder = FlightRecorder(model, optimizer, None)

        def forward_backward(rows, model=model):
            loss = nn.functional.cross_entropy(model(images[rows]), labels[rows])
            loss.backward()
            return loss

        for step in range(HEALTHY_STEPS):
            if step == HEALTHY_STEPS // 4:
                tracemalloc.start()
            if step == HEALTHY_STEPS // 2:
                gc.collect()
                halfway, _ = tracemalloc.get_traced_memory()
            recorder.run(forward_backward, torch.randint(len(images), (32,)))
            optimizer.step()
            optimizer.zero_grad()
        gc.collect()
        growth = tracemalloc.get_traced_memory()[0] - halfway
        tracemalloc.stop()
        result = f"{len(recorder.incidents)} incidents; {growth / 1000:+.0f} kB in the second half"
        yield f"{HEALTHY_STEPS:,} healthy steps, {name}", result


SECTIONS = {
    "tiny": lambda: time_recorder(tiny_gpt, 101),
    "distilgpt2": lambda: time_recorder(distilgpt2, 21),
    "tiny-compiled": lambda: time_recorder(tiny_gpt, 101, compiled=True),
    "faults": faults,
    "healthy": healthy,
}

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    print_setup("hooks: flight recorder", "torch", "transformers", "lightning")
    rows = [row for name in sys.argv[1:] or SECTIONS for row in SECTIONS[name]()]
    print_table(["case", "result; a ratio has its quartiles"], rows)
