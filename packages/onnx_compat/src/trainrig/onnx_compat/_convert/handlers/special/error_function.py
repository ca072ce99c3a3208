"""The error function, its complement erfc(x) = 1 - erf(x), and their inverses.

All rest on one fit of erfc. Taking 1 - Erf(x) instead would lose the tail: in float32 that is 0
from x = 4 on, where erfc is 1.5e-8.
"""

import math
from collections.abc import Sequence

import numpy as np

from ..builder import Builder, Op, Value
from ..registry import handles
from .polynomials import fitted, polynomial

# The degrees at which the fit of erfc is about as precise as each dtype.
_FLOAT32_DEGREE = 10
_FLOAT64_DEGREE = 22

# From here on, the reference for the fit is an asymptotic series; exp(x^2) would soon overflow.
_ASYMPTOTIC_FROM = 10
_ASYMPTOTIC_TERMS = 20

# Near zero, going through erfc cancels digits. Below these magnitudes a Taylor series takes over.
_ERF_SERIES_BELOW = 0.2
_ERF_SERIES_TERMS = 8
_ERFINV_SERIES_BELOW = 1e-3

_NEWTON_STEPS = 6
_HALF_SQRT_PI = math.sqrt(math.pi) / 2  # 1 / erf'(0)


def _scaled_erfc(x: float) -> float:
    """Return erfc(x) exp(x^2) (x + 1), which stays near 1 for every x >= 0.

    >>> round(_scaled_erfc(0), 3), round(_scaled_erfc(1e6), 3)
    (1.0, 0.564)
    """
    if x < _ASYMPTOTIC_FROM:
        return math.erfc(x) * math.exp(x * x) * (x + 1)
    # erfc(x) exp(x^2) x sqrt(pi) = 1 - 1 / (2 x^2) + 1 * 3 / (2 x^2)^2 - ...
    ratios = [-(2 * k - 1) / (2 * x * x) for k in range(1, _ASYMPTOTIC_TERMS)]
    terms = np.cumprod([1.0, *ratios])
    return float(terms.sum()) * (x + 1) / (x * math.sqrt(math.pi))


def _erfc(b: Builder, x: Value, *, degree: int) -> Value:
    """Undo the scaling of the fit, and use erfc(-x) = 2 - erfc(x) for negative x."""
    magnitude = abs(x)
    scaled = fitted(_scaled_erfc, magnitude, degree=degree)
    tail = scaled * b.op("Exp", -(magnitude * magnitude)) / (magnitude + 1)
    return b.where(x < 0, 2 - tail, tail)


def _inverse_erfc(b: Builder, tail: Value) -> Value:
    """Solve erfc(x) = tail for tail in [0, 1].

    Newton's method runs on log erfc(x) = log(tail). That is close to the parabola -x^2, so
    sqrt(-log(tail)) is a good start, and a few steps are enough even for a tail of 1e-30.
    """
    log_tail = b.op("Log", tail)

    def newton_step(_step: Value, x: Value) -> Sequence[Value]:
        # With s = erfc(x) exp(x^2), log erfc(x) is log(s) - x^2, of slope -2 / (sqrt(pi) s).
        s = fitted(_scaled_erfc, x, degree=_FLOAT64_DEGREE) / (x + 1)
        residual = b.op("Log", s) - x * x - log_tail
        return [x + residual * s * _HALF_SQRT_PI]

    (root,) = b.loop(_NEWTON_STEPS, [b.op("Sqrt", -log_tail)], newton_step)
    return b.where(tail.eq(0), math.inf, root)


@handles("Erfc")
def erfc(b: Builder, op: Op) -> Value:
    """1 - erf(x), with its relative precision kept far into the tail."""
    (x,) = op.inputs
    if x.dtype == np.float64:
        return _erfc(b, x, degree=_FLOAT64_DEGREE)
    return _erfc(b, x.cast(np.float32), degree=_FLOAT32_DEGREE)


@handles("Erf")
def erf(b: Builder, op: Op) -> Value | None:
    """erf(x) in float64, for which onnxruntime has no kernel. Other dtypes keep ONNX's Erf."""
    (x,) = op.inputs
    if x.dtype != np.float64:
        return None
    # erf(x) = 2 / sqrt(pi) (x - x^3 / 3 + x^5 / 10 - ...)
    coefficients = [
        2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1))
        for k in range(_ERF_SERIES_TERMS)
    ]
    near_zero = x * polynomial(x * x, coefficients)
    elsewhere = 1 - _erfc(b, x, degree=_FLOAT64_DEGREE)
    return b.where(abs(x) < _ERF_SERIES_BELOW, near_zero, elsewhere)


@handles("Erfinv")
def erfinv(b: Builder, op: Op) -> Value:
    """The x with erf(x) = y, which is sign(y) erfcinv(1 - |y|)."""
    y = op.inputs[0].cast(np.float64)
    magnitude = abs(y)
    # erfinv(y) = sqrt(pi) / 2 (y + pi y^3 / 12 + ...)
    near_zero = y * polynomial(y * y, [1, math.pi / 12]) * _HALF_SQRT_PI
    elsewhere = b.op("Sign", y) * _inverse_erfc(b, 1 - magnitude)
    return b.where(magnitude < _ERFINV_SERIES_BELOW, near_zero, elsewhere)


@handles("Ndtri")
def normal_quantile(b: Builder, op: Op) -> Value:
    """The x that a standard normal variable is below with probability p: 1.96 for p = 0.975.

    The probability of lying beyond |x| on one side is erfc(|x| / sqrt 2) / 2.
    """
    p = op.inputs[0].cast(np.float64)
    nearer_tail = b.op("Min", p, 1 - p)
    side = b.op("Sign", p - 0.5)
    return side * math.sqrt(2) * _inverse_erfc(b, 2 * nearer_tail)
