"""A queue's entries, held in stacked runs, and the shapes in which they are handed out."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _tree
from ._block import Array, Column, whole_batches

# Roughly what Python spends on holding one array, so that scalars count for their real cost.
OVERHEAD_BYTES = 256


class Run:
    """Consecutive entries of one structure and shape."""

    __slots__ = ("column", "entry_bytes", "order", "steps")

    def __init__(self, column: Column, steps: int) -> None:
        # Without its sink, so that a queue is freed as soon as nobody uses it.
        self.column = Column(column.route._replace(sink=None), column.replicas)
        self.steps, self.order = steps, 0
        arrays = sum(max(1, len(leaves)) for leaves in column.replicas)
        self.entry_bytes = column.nbytes // steps + OVERHEAD_BYTES * arrays

    @property
    def nbytes(self) -> int:
        return self.steps * self.entry_bytes

    def fetch(self) -> Sequence[Sequence[Array]]:
        """Bring the arrays to the host, if they are not there yet."""
        self.column = self.column._replace(replicas=self.column.fetch())
        return self.column.replicas

    def part(self, start: int, stop: int) -> "Run":
        replicas = [[leaf[start:stop] for leaf in leaves] for leaves in self.fetch()]
        part = Run(Column(self.column.route, replicas), stop - start)
        part.order = self.order
        return part

    def value(self, step: int) -> Any:
        """Return a copy of one entry, with a replica axis where there are several replicas."""
        by_leaf = zip(*self.fetch(), strict=True)
        leaves = [_across_replicas([x[step, ...] for x in shards]) for shards in by_leaf]
        return _tree.unflatten(self.column.route.spec, leaves)

    def emptied(self) -> Column:
        """Return a column of the same shapes and types, with no steps."""
        leaves = [np.empty((0, *x.shape[1:]), x.dtype) for x in self.fetch()[0]]
        return Column(self.column.route, [leaves] * len(self.column.replicas))


def _across_replicas(shards: Sequence[Array]) -> Array:
    if len(shards) == 1:
        return shards[0].copy()
    if len({shard.shape for shard in shards}) == 1:
        return np.stack(shards)
    uneven = np.empty(len(shards), object)
    for replica, shard in enumerate(shards):
        uneven[replica] = shard.copy()
    return uneven


def join(columns: Sequence[Column], *, concatenate: bool) -> Any:
    """Join columns along their steps, or concatenate steps and replicas along the batch axis."""
    if len({(column.route.spec, len(column.replicas)) for column in columns}) > 1:
        raise _cannot_join("differ in structure", "iterate over the queue")
    joined = []
    for runs in zip(*(zip(*column.fetch(), strict=True) for column in columns), strict=True):
        parts = [shard for shards in runs for shard in shards]
        if len(dtypes := {part.dtype for part in parts}) > 1:
            raise _cannot_join(f"have dtypes {sorted(map(str, dtypes))}", "iterate over the queue")
        shapes = {part.shape[1:] for part in parts}
        rows_fit = len({(len(shape), shape[1:]) for shape in shapes}) == 1
        if len(shapes) > 1 and not (concatenate and rows_fit):
            fix = "pass concatenate=True, or iterate" if rows_fit else "iterate over the queue"
            raise _cannot_join(f"have shapes {sorted(shapes)[:4]}", fix)
        joined.append(np.concatenate([(_rows if concatenate else _steps)(run) for run in runs]))
    return _tree.unflatten(columns[0].route.spec, joined)


def _steps(shards: Sequence[Array]) -> Array:
    return shards[0] if len(shards) == 1 else np.stack(shards, axis=1)


def _rows(shards: Sequence[Array]) -> Array:
    batches = whole_batches(shards)
    if batches.ndim == 1:
        return batches
    return batches.reshape(len(batches) * batches.shape[1], *batches.shape[2:])


def _cannot_join(reason: str, fix: str) -> ValueError:
    return ValueError(f"cannot join entries that {reason}; {fix}. They are all still queued")
