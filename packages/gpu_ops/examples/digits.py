"""Trains a small transformer on handwritten digits with and without `enable()`, and times both."""

import argparse
import contextlib
import copy
import statistics
import time

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from trainrig.gpu_ops.torch import attention_kernel, enable

PIXELS, WIDTH, LAYERS = 64, 64, 2
BATCH, STEPS_PER_ROUND, ROUNDS = 32, 10, 12


class PixelTransformer(nn.Module):
    """Reads an image as a sequence of pixels. It is plain torch, with torch's default dropout."""

    def __init__(self):
        super().__init__()
        self.blank = nn.Parameter(0.1 * torch.randn(PIXELS, WIDTH))
        self.ink = nn.Parameter(torch.randn(PIXELS, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, LAYERS)
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, images):
        tokens = self.blank + images[..., None] * self.ink
        return self.head(self.encoder(tokens).mean(dim=1))


class Run:
    """One model's training. All of it happens inside `switch()`."""

    def __init__(self, model, switch):
        self.model = model
        self.switch = switch
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
        self.step_times = []

    def train_round(self, batches):
        start = time.perf_counter()
        with self.switch():
            for images, labels in batches:
                nn.functional.cross_entropy(self.model(images), labels).backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
        self.step_times.append((time.perf_counter() - start) / len(batches))

    def saved_bytes(self, images):
        """Return what a forward pass keeps for the backward pass, apart from the weights."""
        saved = []  # holding each tensor keeps its address from being used again
        with self.switch(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            self.model(images)
        sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}
        for parameter in self.model.parameters():
            sizes.pop(parameter.data_ptr(), None)
        return sum(sizes.values())

    @torch.no_grad()
    def accuracy(self, images, labels):
        self.model.eval()
        guesses = self.model(images).argmax(dim=1)
        self.model.train()
        return (guesses == labels).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", help="accepted like the other examples'; this one writes no file")
    parser.parse_args()
    torch.manual_seed(0)
    digits = load_digits()
    arrays = train_test_split((digits.data / 16).astype("float32"), digits.target, random_state=0)
    images, test_images, labels, test_labels = map(torch.from_numpy, arrays)

    model = PixelTransformer()
    plain, enabled = Run(copy.deepcopy(model), contextlib.nullcontext), Run(model, enable)
    for number in range(ROUNDS):
        picks = torch.randperm(len(images))[: STEPS_PER_ROUND * BATCH].split(BATCH)
        batches = [(images[pick], labels[pick]) for pick in picks]
        # The two take turns to go first, so that a change in the machine's load reaches both.
        for run in (plain, enabled) if number % 2 else (enabled, plain):
            run.train_round(batches)

    print(f"A transformer of {LAYERS} layers, {WIDTH} wide, reads each digit as {PIXELS} pixels.")
    print(f"Two copies take turns on the same {ROUNDS * STEPS_PER_ROUND} batches of {BATCH}.\n")
    print(f"{'':10}{'step':>10}{'saved for backward':>21}{'unseen digits right':>22}")
    saved = {run: run.saved_bytes(images[:BATCH]) for run in (plain, enabled)}
    for name, run in (("torch", plain), ("enable()", enabled)):
        milliseconds = 1e3 * statistics.median(run.step_times)
        accuracy = run.accuracy(test_images, test_labels)
        print(f"{name:10}{milliseconds:7.1f} ms{saved[run] / 1e6:18.1f} MB{accuracy:22.1%}")

    speeds = [a / b for a, b in zip(plain.step_times, enabled.step_times, strict=True)]
    low, median, high = statistics.quantiles(speeds, n=4)
    print(
        f"\nThe whole step is {median:.2f} times as fast (quartiles of {ROUNDS} rounds: "
        f"{low:.2f} to {high:.2f}),\n"
        f"and stores {saved[enabled] / saved[plain]:.2f} as many bytes for the backward pass."
    )
    with enable() as handle:
        model(images[:BATCH])
    print(f"\nIn one forward pass, with the {attention_kernel(images)} kernel:\n{handle}")


if __name__ == "__main__":
    main()
