"""Sets of time intervals, and the nesting of events."""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ._raw import Array

# Timestamps are rounded, so a child can seem to outlast its parent by this many microseconds.
_SLACK = 0.0021


@dataclass(frozen=True)
class Intervals:
    """Disjoint intervals in order. `a | b` is their union, `a & b` and `a - b` likewise."""

    start: Array
    end: Array

    @classmethod
    def union(cls, start: Array, end: Array) -> "Intervals":
        order = np.argsort(start, kind="stable")
        start, reach = start[order], np.maximum.accumulate(end[order])
        first = np.ones(len(start), bool)
        first[1:] = start[1:] > reach[:-1]
        return cls(start[first], reach[np.roll(first, -1)])

    @cached_property
    def _before(self) -> Array:
        return np.concatenate([[0.0], np.cumsum(self.end - self.start)])

    @property
    def total(self) -> float:
        return float(self._before[-1])

    def _until(self, time: Array) -> Array:
        begun = np.searchsorted(self.start, time, "right")
        unfinished = np.maximum(np.concatenate([[-np.inf], self.end])[begun] - time, 0)
        covered: Array = self._before[begun] - unfinished
        return covered

    def within(self, start: Array, end: Array) -> Array:
        """Return how much of each given interval this set covers."""
        covered: Array = np.maximum(self._until(end) - self._until(start), 0)
        return covered

    def gaps(self) -> "Intervals":
        """Return the complement, which runs from long before to long after any trace."""
        return Intervals(np.append(-1e300, self.end), np.append(self.start, 1e300))

    def __or__(self, other: "Intervals") -> "Intervals":
        return Intervals.union(np.append(self.start, other.start), np.append(self.end, other.end))

    def __sub__(self, other: "Intervals") -> "Intervals":
        outside = self.gaps() | other
        return Intervals(outside.end[:-1], outside.start[1:])

    def __and__(self, other: "Intervals") -> "Intervals":
        return self - other.gaps()


def parents(track: Array, start: Array, end: Array) -> Array:
    """Return the row of the innermost event around each one, or -1. Rows are in time order."""
    parent = np.full(len(track), -1, np.int32)
    edges = np.flatnonzero(np.diff(track, prepend=-1, append=-1)).tolist()
    for low, high in itertools.pairwise(edges):
        starts, ends = start[low:high], end[low:high]
        # An event must outlast this time to enclose the row; an instant at its end is outside.
        needed = np.maximum(ends - _SLACK, np.nextafter(starts, np.inf))
        todo = np.flatnonzero(np.maximum.accumulate(ends)[:-1] >= needed[1:]) + 1
        # Only an event that overlaps the next one can enclose any.
        overlaps = np.where(ends[:-1] > starts[1:], np.arange(high - low - 1), -1)
        guess = np.full(high - low, -1)
        guess[todo] = np.maximum.accumulate(overlaps)[todo - 1]
        while len(todo := todo[ends[guess[todo]] < needed[todo]]):
            # What lies between a row and its guess ends earlier, so it can be skipped at once.
            further = guess[guess[todo]]
            guess[todo] = np.where(further >= 0, further, guess[todo] - 1)
        parent[low:high] = np.where(guess >= 0, guess + low, -1)
    return parent


def nearest(parent: Array, chosen: Array, asked: Array | None = None) -> Array:
    """Return for each row its closest chosen ancestor, not counting itself, or -1.

    Only the rows in the mask `asked` are sure to be worked out.
    """
    found = parent.copy()
    todo = np.flatnonzero(found >= 0 if asked is None else asked & (found >= 0))
    while len(todo := todo[~chosen[found[todo]]]):
        found[todo] = found[found[todo]]
        todo = todo[found[todo] >= 0]
    return found


def self_times(rows: Array, above: Array, start: Array, end: Array) -> Array:
    """Return each row's duration less the time in which one of the rows beneath it runs.

    `above` gives each row's nearest ancestor among `rows`. Siblings may overlap, as asyncio's do.
    """
    children = rows[above[rows] >= 0]
    children = children[np.argsort(above[children], kind="stable")]
    owner = above[children]
    covered_until = np.where(owner == np.roll(owner, 1), np.roll(end[children], 1), -np.inf)
    covered_until[:1] = -np.inf
    last = np.minimum(end[children], end[owner])
    covered = np.maximum(last - np.maximum(start[children], covered_until), 0)
    taken = np.bincount(np.searchsorted(rows, owner), covered, len(rows))
    own: Array = np.maximum(end[rows] - start[rows] - taken, 0)
    return own
