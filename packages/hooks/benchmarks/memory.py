"""find_nan's peak memory, and whether memory grows over 10,000 cycles or watched steps."""

import gc
import json
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

from benchlib import peak_memory, print_setup, print_table
from trainrig.hooks import attach, capture, edit, watch

# The model's width, the batch's shape, whether AdamW steps, and the faults, as named in _peak.py.
# At distilgpt2's width the weights take most of the memory, and at the other the logits do.
PEAK_CASES = [
    (768, (1, 128), False, ["healthy", "forward NaN", "backward NaN"]),
    (768, (1, 128), True, ["healthy"]),
    (48, (4, 256), False, ["forward NaN", "forward overflow", "backward NaN", "two NaNs"]),
]

COUNT = 10_000
model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(inplace=True), nn.Linear(16, 1))
x = torch.randn(2, 4, 16)


def step():
    model(x).sum().backward()


def cycle():
    with (
        attach(model, "0", lambda name, output: None),
        edit(model, "0", lambda name, gradient: gradient, on="grad"),
        capture(model, "*", grads=True),
        watch(model, health_every=0),
    ):
        step()


def usage():
    gc.collect()
    return peak_memory() // 1024, len(gc.get_objects())


def growth(name, fn):
    for _ in range(COUNT // 10):
        fn()
    usage()  # listing the objects takes memory itself
    before = usage()
    for _ in range(COUNT):
        fn()
    memory, objects = (b - a for a, b in zip(before, usage(), strict=True))
    return name, f"{memory} KiB", objects


def peak(*case):
    command = [sys.executable, Path(__file__).with_name("_peak.py"), json.dumps(case)]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def peak_rows():
    for width, shape, optimizes, faults in PEAK_CASES:
        # The healthy step is the baseline for all, since a planted fault only adds to a step.
        plain, _ = peak(width, shape, "healthy", optimizes, False)
        for fault in faults:
            tracked, op = peak(width, shape, fault, optimizes, True)
            ratio = tracked / plain
            yield [
                f"width {width}, {shape[0]} x {shape[1]} tokens{', AdamW' * optimizes}",
                fault,
                op or "",
                f"{plain / 2**20:.0f} MiB",
                f"{ratio:.2f}x",
            ]


if __name__ == "__main__":
    torch.set_num_threads(1)
    print_setup("hooks: memory", "torch", "transformers")
    # First, since a child's peak starts from the memory of the process that forked it.
    print_table(
        ["GPT-2, 6 layers", "fault", "op named", "plain step", "find_nan"], list(peak_rows())
    )
    with watch(model):
        rows = [growth("10,000 watched steps, never checked", step)]
    rows.append(growth("10,000 cycles of attach, edit, capture and watch", cycle))
    print_table(["case", "growth of peak memory", "growth in Python objects"], rows)
