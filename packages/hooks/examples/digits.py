"""Watch a small CNN learn handwritten digits, then plant a NaN and a bad weight, and find both."""

import argparse
import copy
from collections import OrderedDict
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy

from trainrig.hooks import NonFiniteError, capture, compare, find_nan, watch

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
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the heat map")
    out = parser.parse_args().out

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
    with watch(model, health_every=20) as watcher:
        for batch in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            loss = step(batch)
            optimizer.step()
        watcher.check()
        print(f"watch: one epoch ends at loss {loss:.3f}, with no NaN or Inf")

    health = watcher.health(torch.float8_e5m2)
    worst = max(health.records, key=lambda record: record["flush"])
    print(
        f"health: {health.dtype} flushes {worst['flush']:.0%} of the {worst['kind']} of "
        f"{worst['module']}; a loss scale of {health.loss_scale:.0f} fits"
    )
    out.mkdir(parents=True, exist_ok=True)
    health.plot().savefig(out / "hooks-health.png")
    print(f"health: the heat map is in {out / 'hooks-health.png'}")

    with capture(model.eval(), nn.ReLU, reduce=lambda output: (output == 0).float().mean()) as run:
        model(images[FIRST_BATCH])
    shares = (f"{share:.0%} after {name}" for name, (share,) in run.outputs.items())
    print(f"capture: zeros make up {', '.join(shares)}")

    narrow = copy.deepcopy(model).bfloat16()
    healthy = compare(model, narrow, images[FIRST_BATCH]).culprit
    narrow.conv2.weight.data *= 1.05
    culprit = compare(model, narrow, images[FIRST_BATCH]).culprit
    print(f"compare: the culprit in bfloat16 is {healthy}, and with a weight 5% off, {culprit}")

    model.norm = ChannelNorm()
    try:
        with watch(model) as watcher:
            step()
            watcher.check()
    except NonFiniteError as error:
        print(f"watch, with a normalisation that lacks an epsilon: {error}")
    print(f"find_nan: {find_nan(model, step)}")


if __name__ == "__main__":
    main()
