"""Measures each column of an output on its own scale, so that a large one cannot hide the others.

A **column** is all values at one index of an axis other than the first: a class, a predicted
quantity, a channel, a position.
"""

import numpy as np

from ..._core.types import Array

FEWEST_VALUES = 16
"""With fewer nonzero values than this, a column may be small by chance, and has no known scale."""

_SMALLEST_PROBABILITY = 1e-30
_CONSTANT = 1e-10  # A variance under this share of the mean square is float32's own rounding.


class _Moments:
    """The mean square and the variance of each column, over any number of runs."""

    def __init__(self, width: int) -> None:
        self._count = 0
        self._sums = np.zeros(width)
        self._squares = np.zeros(width)

    def add(self, rows: Array) -> None:
        self._count += len(rows)
        self._sums += rows.sum(axis=0)
        self._squares += np.einsum("ij,ij->j", rows, rows)

    @property
    def mean_square(self) -> Array:
        return self._squares / self._count

    @property
    def variance(self) -> Array:
        return np.asarray(self.mean_square - (self._sums / self._count) ** 2)


class Columns:
    """The columns along one axis of one output."""

    def __init__(self, width: int) -> None:
        self._nonzero = np.zeros(width, int)
        self._values, self._errors = _Moments(width), _Moments(width)
        self._logs, self._log_errors = _Moments(width), _Moments(width)
        self._are_probabilities = True

    def add(self, expected: Array, actual: Array) -> None:
        """Add finite float64 values of shape (rows, width)."""
        self._nonzero += np.count_nonzero(expected, axis=0)
        self._values.add(expected)
        self._errors.add(actual - expected)
        self._are_probabilities &= bool(expected.min() >= 0 and expected.max() <= 1)
        if self._are_probabilities:
            logs = np.log(np.maximum(expected, _SMALLEST_PROBABILITY))
            self._logs.add(logs)
            self._log_errors.add(np.log(np.maximum(actual, _SMALLEST_PROBABILITY)) - logs)

    @property
    def are_judged(self) -> Array:
        return self._nonzero >= FEWEST_VALUES

    def relative_errors(self) -> Array:
        """Return each column's error as a share of its size or its spread, whichever is more."""
        values, errors = self._values, self._errors
        varies = values.variance > _CONSTANT * values.mean_square
        shares = np.maximum(
            _share(errors.mean_square, values.mean_square),
            np.where(varies, _share(errors.variance, values.variance), 0),
        )
        # A class that is never likely may go from 1e-9 to 2e-9, by a small error in its logit.
        if self._are_probabilities:
            shares = np.minimum(shares, _share(self._log_errors.mean_square, self._logs.variance))
        return np.sqrt(np.where(self.are_judged, shares, 0))


def _share(part: Array, whole: Array) -> Array:
    """Divide, with infinity for a `whole` of 0. Rounding can make a variance negative."""
    return np.asarray(
        np.divide(np.maximum(part, 0), whole, np.full_like(part, np.inf), where=whole > 0)
    )
