"""Compare the total time of two runs' steps, which a median hides if only some of them are slow.

A run is cut into four *parts* of consecutive steps. A cause that comes every few steps is in each
part alike, while a pause of the machine is in one.
"""

import math
from typing import NamedTuple

import numpy as np

from .._model.columns import Array

_PARTS = 4
# Student's t for one side at 97.5%, with the three to six degrees of freedom of two sets of parts.
_STANDARD_ERRORS = 2.8


class MeanChange(NamedTuple):
    """The mean step of two runs, and the bounds on the second's ratio to the first."""

    before_us: float
    after_us: float
    least: float
    most: float


def compare_means(before: Array, after: Array) -> MeanChange:
    """Compare two runs, given the time of each step. With too few steps, there are no bounds."""
    before_us, after_us = float(before.mean()), float(after.mean())
    if min(len(before), len(after)) < _PARTS or not before_us:
        return MeanChange(before_us, after_us, 0.0, math.inf)
    old, new = _part_means(before), _part_means(after)
    error_us = _STANDARD_ERRORS * math.sqrt((old.var(ddof=1) + new.var(ddof=1)) / _PARTS)
    return MeanChange(
        before_us,
        after_us,
        # No pause can bring about this one: every part is slower than every part before.
        least=float(new.min() / old.max()),
        most=(after_us + error_us) / before_us,
    )


def _part_means(times: Array) -> Array:
    return np.array([part.mean() for part in np.array_split(times, _PARTS)])
