"""Trains a small CNN on handwritten digits with seeded dropout, and compares that with torch's."""

import argparse
import copy
import statistics
import time
from functools import partial

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from trainrig import gpu_ops
from trainrig.gpu_ops.torch import dropout, swap


def network():
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 64, 3, padding=1), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Dropout2d(0.1), nn.Flatten()),
        *(nn.Linear(1024, 128), nn.ReLU(), nn.Dropout(0.25), nn.Linear(128, 10)),
    )


def train(model, images, labels, epochs):
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()


def milliseconds(layers, x):
    """The median time of forward and backward for each layer, taking turns."""
    times, grad = [[] for _ in layers], torch.ones_like(x)
    for _ in range(51):
        for layer, samples in zip(layers, times, strict=True):
            start = time.perf_counter()
            torch.autograd.grad(layer(x), x, grad)
            samples.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(samples) for samples in times]


def saved_bytes(layer, x):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), lambda t: t):
        layer(x)
    return sum(sizes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", help="accepted like the other examples'; this one writes no file")
    parser.parse_args()
    torch.manual_seed(0)
    digits = load_digits()
    arrays = (digits.images[:, None] / 16).astype("float32"), digits.target
    x, x_test, y, y_test = map(torch.from_numpy, train_test_split(*arrays, random_state=0))

    original = network()
    model = swap(copy.deepcopy(original))
    train(model, x, y, epochs=10)
    accuracy = (model.eval()(x_test).argmax(1) == y_test).float().mean()
    print(f"Accuracy on {len(y_test)} unseen digits: {accuracy:.1%}. Kernel: {gpu_ops.kernel(x)}.")

    print(f"\nIts dropout layers on all {len(x)} training digits, forward and backward:")
    print(f"{'':28}{'ours':>9}{'torch':>10}    tensor bytes saved: ours, torch")
    for index in (5, 9):
        activation = model[:index](x).detach().requires_grad_()
        layers = model[index].train(), original[index]
        mine, theirs = milliseconds(layers, activation)
        label = f"{type(layers[0]).__name__} on {'x'.join(map(str, activation.shape))}"
        saved = ", ".join(f"{saved_bytes(layer, activation):,}" for layer in layers)
        print(f"{label:28}{mine:6.2f} ms{theirs:7.2f} ms    {saved}")
    print("Ours keeps an 8-byte seed in place of the mask.")

    maps = model[:4](x).detach()
    drop, (top, bottom) = partial(dropout, p=0.1, seed=7), maps.chunk(2)
    others = {
        "NumPy": torch.from_numpy(gpu_ops.dropout(maps.numpy(), 0.1, seed=7)),
        "channels_last": drop(maps.to(memory_format=torch.channels_last)),
        "two shards": torch.cat([drop(top), drop(bottom, offset=top.numel())]),
    }
    print(f"\nWith seed=7 on {maps.numel():,} activations, values that differ from a plain call:")
    print(", ".join(f"{name} {(out != drop(maps)).sum()}" for name, out in others.items()))


if __name__ == "__main__":
    main()
