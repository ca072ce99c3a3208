"""What crosses from the device to the host: runs of steps, stacked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _arrays
from ._tree import Spec

Array = NDArray[Any]


class Route(NamedTuple):
    """Where one enqueued value goes, and how its arrays nest."""

    sink: Any  # an OutfeedQueue, or the name of a quantity that a Recorder asked for
    spec: Spec


class Column(NamedTuple):
    """One route's values over a run of steps."""

    route: Route
    replicas: Sequence[Sequence[Any]]  # [replica][leaf], each with the steps on its first axis

    @property
    def nbytes(self) -> int:
        return sum(int(leaf.nbytes) for leaves in self.replicas for leaf in leaves)

    def fetch(self) -> list[list[Array]]:
        """Wait for the device, and return `replicas` as NumPy arrays."""
        return [[_arrays.to_numpy(leaf) for leaf in leaves] for leaves in self.replicas]


@dataclass(frozen=True)
class Block:
    """Consecutive steps that enqueued the same shapes. Columns are in the order of enqueuing."""

    steps: int
    columns: Sequence[Column]

    @classmethod
    def of_one_step(cls, entries: Sequence[tuple[Route, Sequence[Any]]]) -> "Block":
        return cls(1, [Column(route, [[x[None] for x in leaves]]) for route, leaves in entries])


def unstack(stacked: Array) -> list[Array]:
    # Plain iteration would give NumPy scalars in place of zero-dimensional arrays.
    return [stacked[step, ...] for step in range(len(stacked))]


def whole_batches(shards: Sequence[Array]) -> Array:
    """Join the replicas' stacked shards into each step's whole batch."""
    if len(shards) == 1:
        return shards[0]
    return np.concatenate(shards, axis=1) if shards[0].ndim > 1 else np.stack(shards, axis=1)
