"""Layers with faults, and ways to read a watch's error."""

import pytest
import torch
from torch import nn

from trainrig.hooks import NonFiniteError


def steep(x):
    """Finite forward, with an infinite gradient."""
    return (x - x.detach()).sqrt()


class RootOfWeight(nn.Module):
    """Its output and the gradient of its input are finite, and that of its weight is not."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x + self.weight.sqrt()


class Switch(nn.Module):
    """Healthy until `fault` is "forward" or "backward". A compiled graph serves all three."""

    def __init__(self):
        super().__init__()
        self.register_buffer("offset", torch.ones(()))

    def set(self, fault):
        self.offset.fill_({None: 1, "backward": 0, "forward": -1}[fault])

    def forward(self, x):
        return x + (x - x.detach() + self.offset).sqrt()


def error_of(watcher):
    with pytest.raises(NonFiniteError) as error:
        watcher.check()
    return error.value


def caught(watcher):
    error = error_of(watcher)
    return error.module, error.phase


def caught_at(watcher):
    error = error_of(watcher)
    return error.module, error.phase, error.step
