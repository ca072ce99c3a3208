"""A queue's entries, and the shapes in which they are handed out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from . import _tree
from ._block import Array


class Entry(NamedTuple):
    order: int
    nbytes: int
    spec: _tree.Spec
    replicas: Sequence[Sequence[Array]]  # [replica][leaf]

    def leaves(self) -> list[Array]:
        """Return the arrays, with a replica axis where there are several replicas."""
        if len(self.replicas) == 1:
            return list(self.replicas[0])
        return [_across_replicas(shards) for shards in zip(*self.replicas, strict=True)]

    def value(self) -> Any:
        return _tree.unflatten(self.spec, self.leaves())

    def without_data(self) -> "Entry":
        """Return an entry of the same shapes and types that keeps no memory alive."""
        replica = [np.broadcast_to(np.zeros((), x.dtype), x.shape) for x in self.replicas[0]]
        return self._replace(replicas=[replica] * len(self.replicas))


def _across_replicas(shards: Sequence[Array]) -> Array:
    if len({shard.shape for shard in shards}) == 1:
        return np.stack(shards)
    uneven = np.empty(len(shards), object)
    for replica, shard in enumerate(shards):
        uneven[replica] = shard
    return uneven


def join(entries: Sequence[Entry], *, concatenate: bool) -> Any:
    """Stack entries on a new first axis, or concatenate their steps and replicas along it."""
    first = entries[0]
    if any((e.spec, len(e.replicas)) != (first.spec, len(first.replicas)) for e in entries):
        raise _cannot_join("differ in structure", "iterate over the queue")
    joined = []
    for leaf in range(len(first.replicas[0])):
        parts = [replica[leaf] for entry in entries for replica in entry.replicas]
        if len(dtypes := {str(dtype) for dtype in {part.dtype for part in parts}}) > 1:
            raise _cannot_join(f"have dtypes {sorted(dtypes)}", "iterate over the queue")
        shapes = {part.shape for part in parts}
        rows_fit = len({(len(shape), shape[1:]) for shape in shapes}) == 1
        if len(shapes) > 1 and not (concatenate and rows_fit):
            fix = "pass concatenate=True, or iterate" if rows_fit else "iterate over the queue"
            raise _cannot_join(f"have shapes {sorted(shapes)[:4]}", fix)
        if concatenate:
            joined.append(np.concatenate([np.atleast_1d(part) for part in parts]))
        else:
            replicas = [len(first.replicas)] if len(first.replicas) > 1 else []
            joined.append(np.stack(parts).reshape(len(entries), *replicas, *parts[0].shape))
    return _tree.unflatten(first.spec, joined)


def join_none(like: Entry, *, concatenate: bool) -> Any:
    """Return what `join` would give for zero entries shaped as `like`."""
    if concatenate:
        leaves = [np.empty((0, *x.shape[1:]), x.dtype) for x in like.replicas[0]]
    else:
        replicas = [len(like.replicas)] if len(like.replicas) > 1 else []
        leaves = [np.empty((0, *replicas, *x.shape), x.dtype) for x in like.replicas[0]]
    return _tree.unflatten(like.spec, leaves)


def _cannot_join(reason: str, fix: str) -> ValueError:
    return ValueError(f"cannot join entries that {reason}; {fix}. They are all still queued")
