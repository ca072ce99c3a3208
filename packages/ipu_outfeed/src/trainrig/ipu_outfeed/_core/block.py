"""What a compiled execution hands to the host: the entries of its steps, stacked.

Say each of 32 steps enqueues a loss and then predictions. That is one block of 32 steps with two
columns. If the last step had a smaller batch, it would be a second block, of one step.
"""

from collections.abc import Sequence
from typing import NamedTuple

from . import arrays
from .arrays import Stacked
from .entries import Chunk
from .routes import Entry, Route


class Column(NamedTuple):
    """The values of one `enqueue` in each step of a block."""

    route: Route
    replicas: Stacked


class Block(NamedTuple):
    """Consecutive steps that enqueued the same shapes. Columns are in the order of enqueuing."""

    steps: int
    columns: Sequence[Column]

    @classmethod
    def of_one_step(cls, entries: Sequence[Entry]) -> "Block":
        """Return the block of a single step on a single replica."""
        columns = [Column(route, [arrays.one_step(leaves)]) for route, leaves in entries]
        return cls(1, columns)

    @property
    def nbytes(self) -> int:
        """The size of all the arrays."""
        return sum(arrays.count_bytes(column.replicas) for column in self.columns)

    def chunk_of(self, column: Column) -> Chunk:
        """Return one of the columns in the form that a queue stores."""
        return Chunk(column.route.spec, column.replicas, self.steps)
