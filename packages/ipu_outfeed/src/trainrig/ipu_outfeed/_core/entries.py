"""A queue's entries, held in stacked chunks, and the shapes in which they are handed out."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from . import arrays, tree
from .arrays import Array, Stacked

# Roughly what Python spends on holding one array, so that scalars count for their real cost.
OVERHEAD_BYTES = 256
# How many different shapes an error lists.
_SHAPES_SHOWN = 4
_ITERATE = "iterate over the queue"


class Chunk:
    """Consecutive entries of one structure and shape, stacked along a first axis of `steps`."""

    __slots__ = ("entry_bytes", "order", "replicas", "spec", "steps")

    def __init__(self, spec: tree.Spec, replicas: Stacked, steps: int) -> None:
        self.spec = spec
        self.replicas = replicas
        self.steps = steps
        # The chunk's place among those of all phases, which the buffer gives it on arrival.
        self.order = 0

        # What one entry counts for against `max_bytes`. One with no leaves still costs something.
        array_count = 0
        for leaves in replicas:
            array_count += max(1, len(leaves))
        data_bytes = arrays.count_bytes(replicas) // max(1, steps)
        self.entry_bytes = data_bytes + OVERHEAD_BYTES * array_count

    @property
    def nbytes(self) -> int:
        """What all the entries count for against `max_bytes`."""
        return self.steps * self.entry_bytes

    def fetch(self) -> Sequence[Sequence[Array]]:
        """Bring the arrays to the host, if they are not there yet, and return them."""
        self.replicas = arrays.fetch(self.replicas)
        return self.replicas

    def shards_by_leaf(self) -> list[tuple[Array, ...]]:
        """Return the arrays on the host, indexed [leaf][replica]."""
        return list(zip(*self.fetch(), strict=True))

    def part(self, start: int, stop: int) -> "Chunk":
        """Return a view of the entries from `start` up to `stop`."""
        replicas = []
        for leaves in self.fetch():
            replicas.append([leaf[start:stop] for leaf in leaves])
        part = Chunk(self.spec, replicas, stop - start)
        part.order = self.order
        return part

    def value(self, step: int) -> Any:
        """Return a copy of one entry, with a replica axis where there are several replicas."""
        leaves = []
        for shards in self.shards_by_leaf():
            leaves.append(_across_replicas([shard[step, ...] for shard in shards]))
        return tree.unflatten(self.spec, leaves)

    def emptied(self) -> "Chunk":
        """Return a chunk of the same shapes and dtypes, with no steps."""
        first_replica = self.fetch()[0]
        leaves = [np.empty((0, *leaf.shape[1:]), leaf.dtype) for leaf in first_replica]
        return Chunk(self.spec, [leaves] * len(self.replicas), steps=0)


def _across_replicas(shards: Sequence[Array]) -> Array:
    """Copy one step's shards into one array: an array of objects if their shapes differ."""
    if len(shards) == 1:
        return shards[0].copy()
    if len({shard.shape for shard in shards}) == 1:
        return np.stack(shards)
    uneven = np.empty(len(shards), object)
    for replica, shard in enumerate(shards):
        uneven[replica] = shard.copy()
    return uneven


def join(chunks: Sequence[Chunk], *, concatenate: bool) -> Any:
    """Return all the entries of `chunks` as one nest of arrays, or raise `ValueError`.

    Say there are 4 steps of 2 replicas, each with a batch of shape `[3, 10]`. The result is
    `[4, 2, 3, 10]`, or `[24, 10]` with `concatenate`, which also allows batches of other lengths.
    """
    first = chunks[0]
    leaves_by_chunk = []
    for chunk in chunks:
        # `jax.jit` sorts a dict's keys, so one dict may arrive in two orders.
        leaves = tree.rearrange(chunk.shards_by_leaf(), chunk.spec, like=first.spec)
        if leaves is None or len(chunk.replicas) != len(first.replicas):
            raise _cannot_join("differ in structure", _ITERATE)
        leaves_by_chunk.append(leaves)

    combine_shards = _as_rows if concatenate else _with_replica_axis
    joined = []
    for shards_by_chunk in zip(*leaves_by_chunk, strict=True):  # once for each leaf
        _check_joinable(shards_by_chunk, concatenate=concatenate)
        joined.append(np.concatenate(list(map(combine_shards, shards_by_chunk))))
    return tree.unflatten(first.spec, joined)


def _check_joinable(shards_by_chunk: Sequence[Sequence[Array]], *, concatenate: bool) -> None:
    """Refuse to join one leaf's arrays where NumPy would fail, or convert them in silence."""
    dtypes = set()
    shapes = set()  # of a single entry
    for shards in shards_by_chunk:
        for shard in shards:
            dtypes.add(shard.dtype)
            shapes.add(shard.shape[1:])
    if len(dtypes) > 1:
        raise _cannot_join(f"have dtypes {sorted(map(str, dtypes))}", _ITERATE)
    if len(shapes) == 1:
        return

    reason = f"have shapes {sorted(shapes)[:_SHAPES_SHOWN]}"
    only_batch_size_differs = len({(len(shape), shape[1:]) for shape in shapes}) == 1
    if not only_batch_size_differs:
        raise _cannot_join(reason, _ITERATE)
    if not concatenate:
        raise _cannot_join(reason, "pass concatenate=True, or iterate")


def _with_replica_axis(shards: Sequence[Array]) -> Array:
    """Return `[steps, replicas, ...]`, or `[steps, ...]` for a single replica."""
    if len(shards) == 1:
        return shards[0]
    return np.stack(shards, axis=1)


def _as_rows(shards: Sequence[Array]) -> Array:
    """Return the rows of all steps and replicas along one axis. A scalar counts as one row."""
    batches = arrays.whole_batches(shards)
    if batches.ndim == 1:
        return batches
    steps, batch_size, *row_shape = batches.shape
    return batches.reshape(steps * batch_size, *row_shape)


def _cannot_join(reason: str, fix: str) -> ValueError:
    return ValueError(f"cannot join entries that {reason}; {fix}. They are all still queued")
