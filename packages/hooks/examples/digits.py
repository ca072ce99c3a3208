"""Plant a NaN in a small CNN for handwritten digits, and trace it to its module, op and line."""

import argparse
from collections import OrderedDict
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy

from trainrig.hooks import find_nan

FIRST_BATCH = slice(64)


class ChannelNorm(nn.Module):
    """The planted fault: with no epsilon, a channel that ReLU has silenced divides 0 by 0."""

    def forward(self, x):
        return x / x.amax(dim=(2, 3), keepdim=True)


def build_model():
    layers = OrderedDict(
        conv1=nn.Conv2d(1, 32, 3, padding=1),
        relu1=nn.ReLU(),
        conv2=nn.Conv2d(32, 64, 3, padding=1),
        relu2=nn.ReLU(),
        norm=nn.Identity(),  # where the fault goes
        pool=nn.MaxPool2d(2),
        drop1=nn.Dropout2d(0.1),
        flatten=nn.Flatten(),
        fc1=nn.Linear(1024, 128),
        relu3=nn.ReLU(),
        drop2=nn.Dropout(0.25),
        fc2=nn.Linear(128, 10),
    )
    return nn.Sequential(layers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(), help="unused: no file is written")
    parser.parse_args()

    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)
    labels = torch.tensor(digits.target)
    model = build_model()

    def step(batch=FIRST_BATCH):
        loss = cross_entropy(model(images[batch]), labels[batch])
        loss.backward()
        return loss.item()

    optimizer = torch.optim.Adam(model.parameters())
    for batch in torch.randperm(len(images)).split(64):
        optimizer.zero_grad()
        step(batch)
        optimizer.step()
    print(f"Healthy CNN: loss {step():.3f}, find_nan returns {find_nan(model, step)}")

    model.norm = ChannelNorm()
    print(f"With a normalisation that lacks an epsilon: loss {step():.3f}, find_nan returns")
    print(find_nan(model, step))


if __name__ == "__main__":
    main()
