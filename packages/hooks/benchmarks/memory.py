"""Whether memory grows over 10,000 attach-and-remove cycles, or 10,000 watched steps."""

import gc

import torch
from torch import nn

from benchlib import peak_memory, print_setup, print_table
from trainrig.hooks import attach, capture, edit, watch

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


if __name__ == "__main__":
    torch.set_num_threads(1)
    print_setup("hooks: memory", "torch")
    with watch(model):
        rows = [growth("10,000 watched steps, never checked", step)]
    rows.append(growth("10,000 cycles of attach, edit, capture and watch", cycle))
    print_table(["case", "growth of peak memory", "growth in Python objects"], rows)
