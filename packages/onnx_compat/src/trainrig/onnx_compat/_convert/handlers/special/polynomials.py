"""Evaluates polynomials in the graph, and fits them to functions on [0, inf)."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from ...._core.types import Array
from ..builder import Value

# A fit is a polynomial in t = (x - _MIDPOINT) / (x + _MIDPOINT), which maps [0, inf) to [-1, 1).
_MIDPOINT = 4


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Return c[0] + c[1] x + c[2] x^2 + ..., by Horner's rule."""
    *lower, highest = coefficients
    total = x.b.const(highest, x.dtype)
    for coefficient in reversed(lower):
        total = total * x + coefficient
    return total


def fitted(function: Callable[[float], float], x: Value, *, degree: int) -> Value:
    """Approximate `function(x)` for x >= 0. It must be smooth, and have a finite limit at inf."""
    # Written this way, t is 1 for an infinite x. The quotient would be NaN.
    t = 1 - 2 * _MIDPOINT / (x + _MIDPOINT)
    return polynomial(t, _coefficients(function, degree))


@functools.cache
def _coefficients(function: Callable[[float], float], degree: int) -> list[float]:
    """Interpolate at Chebyshev points, which spreads the error evenly over the range of t."""

    def function_of_t(points: Array) -> Array:
        return np.array([function(_MIDPOINT * (1 + t) / (1 - t)) for t in points])

    fit = Chebyshev.interpolate(function_of_t, degree).convert(kind=Polynomial)
    return [float(coefficient) for coefficient in fit.coef]
