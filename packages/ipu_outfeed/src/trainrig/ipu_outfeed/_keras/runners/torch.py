"""Keras on torch: its loop is Python, so each step is collected as it runs."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ..._core import delivery
from ..._core.block import Block, Column
from ..._core.routes import Entry
from .base import Runner


class TorchRunner(Runner):
    """Calls Keras's own function, and notes where each step ends."""

    def run(self, args: Sequence[Any], blocks: list[Block]) -> Any:
        (batches,) = args
        finished_steps: list[list[Entry]] = []

        def one_by_one(entries: list[Entry]) -> Iterator[Any]:
            for batch in batches:
                yield batch
                # Keras is asking for the next batch, so the step on this one has finished.
                finished_steps.append(entries.copy())
                entries.clear()

        try:
            with delivery.collecting() as entries:
                if len(batches) > 1:
                    return self.plain(one_by_one(entries))
                result = self.plain(batches)  # before Keras 3.16, this must be a list of one
                finished_steps.append(entries)
                return result
        finally:
            for _, alike in itertools.groupby(finished_steps, _signature):
                blocks.append(_stack_steps(list(alike)))


def _signature(step: list[Entry]) -> list[Any]:
    """Return what must be equal for two steps to be stacked."""
    signature = []
    for route, leaves in step:
        signature.append((route, [(leaf.shape, leaf.dtype, leaf.device) for leaf in leaves]))
    return signature


def _stack_steps(steps: list[list[Entry]]) -> Block:
    """Stack steps of one signature on their device, so that each leaf costs one transfer."""
    columns = []
    for entries in zip(*steps, strict=True):  # the same enqueue, in each step
        leaves_by_step = [entry.leaves for entry in entries]
        stacked = list(map(_stack_leaf, zip(*leaves_by_step, strict=True)))
        columns.append(Column(entries[0].route, [stacked]))
    return Block(len(steps), columns)


def _stack_leaf(values: tuple[Any, ...]) -> Any:
    if torch.is_tensor(values[0]):
        return torch.stack(values)
    return np.stack(values)
