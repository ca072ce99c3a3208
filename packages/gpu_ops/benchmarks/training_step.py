"""What `swap` does to a whole training step on the CPU, in time and in peak tensor memory."""

import copy
import itertools
from functools import partial

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from benchlib import interleave, print_setup, print_table
from trainrig.gpu_ops.torch import swap


def transformer():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.1, batch_first=True)
    return nn.TransformerEncoder(layer, 4), torch.randn(16, 128, 256)


def cnn():
    def block(inputs, outputs):
        return (
            nn.Conv2d(inputs, outputs, 3, padding=1),
            nn.ReLU(),
            nn.Dropout2d(0.1),
            nn.MaxPool2d(2),
        )

    head = nn.Flatten(), nn.Dropout(0.25), nn.Linear(64 * 8 * 8, 10)
    return nn.Sequential(*block(3, 32), *block(32, 64), *head), torch.randn(128, 3, 32, 32)


def step(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


def peak_bytes(run):
    """The most that the step's own allocations hold at once, from the allocator's events."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        run()
    events = (e for e in recording.profiler.kineto_results.events() if e.name() == "[memory]")
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


if __name__ == "__main__":
    print_setup("A training step before and after swap", "torch")
    rows = []
    for label, (model, x) in (
        ("transformer: 4 layers of width 256, 16x128 tokens", transformer()),
        ("CNN: 2 blocks, 128x3x32x32", cnn()),
    ):
        models = {"torch": model, "ours": swap(copy.deepcopy(model))}
        steps = {
            n: partial(step, m, torch.optim.AdamW(m.parameters()), x) for n, m in models.items()
        }
        times = interleave(steps, rounds=11, warmup=2)
        before, after = (peak_bytes(run) / 1e6 for run in steps.values())
        memory = f"{before:.0f} MB to {after:.0f} MB"
        rows.append([label, times["torch"], times["torch"] / times["ours"], memory])
    print_table(["model", "torch's step", "speed after swap", "peak memory of the step"], rows)
