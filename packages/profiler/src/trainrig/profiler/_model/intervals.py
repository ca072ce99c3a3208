"""Sets of time intervals."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .columns import Array

# Long before and after any trace. Infinity would give NaN when subtracted from itself.
_FOREVER = 1e300


@dataclass(frozen=True)
class Intervals:
    """Disjoint intervals in order. `a | b` is their union, `a & b` and `a - b` likewise.

    >>> busy = Intervals.union(np.array([0.0, 2, 8]), np.array([3.0, 5, 9]))
    >>> busy.start.tolist(), busy.end.tolist(), busy.total
    ([0.0, 8.0], [5.0, 9.0], 6.0)
    >>> busy.within(np.array([4.0]), np.array([10.0])).tolist()
    [2.0]
    """

    start: Array
    end: Array

    @classmethod
    def empty(cls) -> "Intervals":
        """Return the set that covers no time."""
        return cls(np.zeros(0), np.zeros(0))

    @classmethod
    def union(cls, start: Array, end: Array) -> "Intervals":
        """Return the time that any of these intervals covers. They may overlap, in any order."""
        # `reach[i]` is where the first i + 1 intervals end, taken together.
        if (start[1:] < start[:-1]).any():
            # Which end belongs to which start makes no difference to what they cover.
            start, reach = np.sort(start, kind="stable"), np.sort(end, kind="stable")
        else:
            reach = np.maximum.accumulate(end)
        # Whether a gap comes before each interval, and after the last.
        gap = np.ones(len(start) + 1, bool)
        np.greater(start[1:], reach[:-1], out=gap[1:-1])
        return cls(start[gap[:-1]], reach[gap[1:]])

    @property
    def lengths(self) -> Array:
        """The length of each interval."""
        lengths: Array = self.end - self.start
        return lengths

    @property
    def total(self) -> float:
        """The time that the set covers."""
        return float(self._covered_by_first[-1])

    def __bool__(self) -> bool:
        return len(self.start) > 0

    def select(self, keep: Array) -> "Intervals":
        """Return the intervals that a mask picks."""
        return Intervals(self.start[keep], self.end[keep])

    def within(self, start: Array, end: Array) -> Array:
        """Return how much of each given interval this set covers."""
        covered: Array = np.maximum(self.until(end) - self.until(start), 0)
        return covered

    def holding(self, time: Array) -> Array:
        """Return the index of the interval that holds each time, ends included, or -1."""
        if not self:
            return np.full(len(time), -1)
        last_begun = np.searchsorted(self.start, time, "right") - 1
        return np.where(time <= self.end[last_begun], last_begun, -1)

    @cached_property
    def _covered_by_first(self) -> Array:
        """At index n, the total length of the first n intervals."""
        return np.concatenate([[0.0], np.cumsum(self.lengths)])

    def until(self, time: Array) -> Array:
        """Return how much the set covers before each time."""
        if not self:
            return np.zeros(len(time))
        begun = np.searchsorted(self.start, time, "right")
        still_to_come = np.where(begun > 0, np.maximum(self.end[begun - 1] - time, 0), 0)
        covered: Array = self._covered_by_first[begun] - still_to_come
        return covered

    def __or__(self, other: "Intervals") -> "Intervals":
        if not (self and other):
            return self or other
        return Intervals.union(np.append(self.start, other.start), np.append(self.end, other.end))

    def __sub__(self, other: "Intervals") -> "Intervals":
        if not (self and other):
            return self
        gaps = Intervals(np.append(-_FOREVER, other.end), np.append(other.start, _FOREVER))
        return self & gaps

    def __and__(self, other: "Intervals") -> "Intervals":
        few, many = sorted((self, other), key=lambda side: len(side.start))
        # Each of the few meets a run of the many: `count` of them, from the index `first` on.
        first = np.searchsorted(many.end, few.start, "right")
        count = np.maximum(np.searchsorted(many.start, few.end, "left") - first, 0)
        # All those runs end to end: first=[2, 7] and count=[3, 1] give [2, 3, 4, 7].
        run_offset = np.cumsum(count) - count
        met = np.repeat(first - run_offset, count)
        met += np.arange(len(met))
        start, end = many.start[met], many.end[met]
        np.maximum(start, np.repeat(few.start, count), out=start)
        np.minimum(end, np.repeat(few.end, count), out=end)
        return Intervals(start, end).select(start < end)
