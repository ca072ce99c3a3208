"""Keeps the gradients of a bad step from the weights."""

import math

import torch
from torch.optim import Optimizer

from ..training import Training, weights_of


class Skipper:
    """Optimizers pass over a weight whose gradient is None, but a loop's clipping and logging fail
    if all are. So the gradients are zeros at first, and become None as the optimizer steps."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._to_skip: set[Optimizer] = set()

    def drop_gradients(self) -> None:
        """Leave no gradient, as for a run that ends here."""
        for weight in self._training.named_weights().values():
            weight.grad = None

    def skip_update(self) -> None:
        """Give the loop harmless gradients, and have each optimizer's next step do nothing."""
        trained = set(map(id, self._training.trained_weights()))
        has_gradients = False
        # One at a time, so that there are never two whole sets of gradients in memory.
        for weight in self._training.named_weights().values():
            if weight.grad is not None and id(weight) in trained:
                weight.grad = torch.zeros_like(weight.grad)
                has_gradients = True
            else:
                weight.grad = None
        for optimizer in self._training.optimizers:
            self._to_skip.add(optimizer)
            first = next((w for w in weights_of(optimizer) if w.requires_grad), None)
            if first is not None and self._training.scaler:
                first.grad = torch.full_like(first, math.nan)  # so it never calls the optimizer
            elif first is not None and not has_gradients:
                first.grad = torch.zeros_like(first)

    def cancel(self) -> None:
        """Let the next update run. The loop or its scaler has left out the bad one by itself."""
        self._to_skip.clear()

    def before_update(self, optimizer: Optimizer) -> None:
        """To be called when `optimizer` is about to read the gradients."""
        if optimizer in self._to_skip:
            self._to_skip.remove(optimizer)
            for weight in weights_of(optimizer):
                weight.grad = None
