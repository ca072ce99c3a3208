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
        if (start[1:] < start[:-1]).any():
            # Which end belongs to which start makes no difference to what they cover.
            start, reach = np.sort(start, kind="stable"), np.sort(end, kind="stable")
        else:
            reach = np.maximum.accumulate(end)
        first = np.ones(len(start) + 1, bool)
        np.greater(start[1:], reach[:-1], out=first[1:-1])
        return cls(start[first[:-1]], reach[first[1:]])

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

    def _gaps(self) -> "Intervals":
        """Return the complement, which runs from long before to long after any trace."""
        return Intervals(np.append(-1e300, self.end), np.append(self.start, 1e300))

    def __or__(self, other: "Intervals") -> "Intervals":
        return Intervals.union(np.append(self.start, other.start), np.append(self.end, other.end))

    def __sub__(self, other: "Intervals") -> "Intervals":
        return self & other._gaps()

    def __and__(self, other: "Intervals") -> "Intervals":
        few, many = sorted((self, other), key=lambda side: len(side.start))
        first = np.searchsorted(many.end, few.start, "right")
        count = np.maximum(np.searchsorted(many.start, few.end, "left") - first, 0)
        # Each of the few meets a run of the many.
        met = np.arange(count.sum()) + np.repeat(first - (np.cumsum(count) - count), count)
        start = np.maximum(np.repeat(few.start, count), many.start[met])
        end = np.minimum(np.repeat(few.end, count), many.end[met])
        return Intervals(start[kept := start < end], end[kept])


def parents(track: Array, start: Array, end: Array) -> Array:
    """Return the row of the innermost event around each one, or -1. Rows are in time order."""
    parent = np.empty(len(track), np.int32)
    edges = [0, *(np.flatnonzero(track[1:] != track[:-1]) + 1).tolist(), len(track)]
    for low, high in itertools.pairwise(edges):
        found = _parents_on_track(start[low:high], end[low:high])
        parent[low:high] = np.where(found >= 0, found + low, -1)
    return parent


def _parents_on_track(start: Array, end: Array) -> Array:
    # An event must outlast this time to enclose the row; an instant at its end is outside.
    needed = end - _SLACK
    brief = np.flatnonzero(needed <= start)
    needed[brief] = np.nextafter(start[brief], np.inf)
    guess = np.full(len(start), -1, np.int32)
    next_inside = np.flatnonzero(end[:-1] >= needed[1:])
    guess[next_inside + 1] = next_inside
    # Any other row can lie only in a long event, which is one that reaches two rows on.
    if not len(long := np.flatnonzero(end[:-2] > start[2:])):
        return guess
    first, runs = long[0] + 2, np.diff(long, append=len(start) - 2)
    reach = np.repeat(np.maximum.accumulate(end[long]), runs)
    todo = np.flatnonzero((reach >= needed[first:]) & (guess[first:] < 0)) + first
    guess[todo] = np.repeat(long.astype(np.int32), runs)[todo - first]
    while len(todo := todo[end.take(guess[todo]) < needed[todo]]):
        # What lies between a row and its guess ends earlier, so it can be skipped at once.
        tried = guess[todo]
        further = guess.take(tried)
        guess[todo] = np.where(further >= 0, further, tried - 1)
    return guess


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
