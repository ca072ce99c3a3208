"""Keras on torch: its loop is Python, so each step is collected as it runs."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from . import _staging
from ._block import Block, Column
from ._runner import Runner


class TorchRunner(Runner):
    def run(self, args: Sequence[Any], blocks: list[Block]) -> Any:
        (batches,) = args
        steps: list[_staging.Entries] = []

        def one_by_one() -> Iterator[Any]:
            for batch in batches:
                yield batch
                steps.append(entries.copy())
                entries.clear()

        try:
            with _staging.collecting() as entries:
                if len(batches) > 1:
                    return self.plain(one_by_one())
                result = self.plain(batches)  # before Keras 3.16, this must be a list of one
                steps.append(entries)
                return result
        finally:
            blocks.extend(_stack(list(run)) for _, run in itertools.groupby(steps, _signature))


def _signature(step: _staging.Entries) -> list[Any]:
    return [(route, [(x.shape, x.dtype, x.device) for x in leaves]) for route, leaves in step]


def _stack(steps: list[_staging.Entries]) -> Block:
    columns = []
    for entries in zip(*steps, strict=True):
        by_leaf = zip(*(leaves for _, leaves in entries), strict=True)
        stacked = [torch.stack(xs) if torch.is_tensor(xs[0]) else np.stack(xs) for xs in by_leaf]
        columns.append(Column(entries[0][0], [stacked]))
    return Block(len(steps), columns)
