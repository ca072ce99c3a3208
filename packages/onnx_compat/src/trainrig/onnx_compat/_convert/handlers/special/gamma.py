"""The logarithm of the gamma function, its derivative, and the incomplete gamma functions.

`lgamma` and `digamma` take the same three steps:

1. *Reflect* a negative x to z = 1 - x, by gamma(x) gamma(1 - x) = pi / sin(pi x).
2. *Shift* z up by ten, by gamma(z + 10) = z (z + 1) ... (z + 9) gamma(z).
3. Sum Stirling's series, which is only precise for large arguments, and undo the first two steps.
"""

import math
from collections.abc import Sequence

import numpy as np

from ..builder import Builder, Op, Value
from ..elementwise.floats import is_infinite
from ..registry import handles
from .polynomials import polynomial

# The Bernoulli numbers B(n) in Stirling's series, by n.
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730}
_SHIFT = 10  # With those terms, the series reaches float64 precision from here on.

# The sums for the incomplete gamma functions converge slowest where x is near a large a. This many
# terms are enough for any x up to the largest a, and beyond it if x is not within 6% of a.
_INCOMPLETE_TERMS = 400
_LARGEST_SAFE_A = 3000
_UNSAFE_RELATIVE_DISTANCE = 0.06


def _reflect(b: Builder, x: Value) -> Value:
    return b.where(x < 0, 1 - x, x)


def _shift_factors(z: Value) -> Value:
    """Return z, z + 1, ..., z + 9 along a new last axis."""
    return z.unsqueeze(-1) + np.arange(_SHIFT)


def _reduced_angle(b: Builder, x: Value) -> Value:
    """Return pi x, less a multiple of pi. It is exactly 0 at integers, where gamma has poles."""
    return (x - b.op("Round", x)) * math.pi


def _lgamma(b: Builder, x: Value) -> Value:
    reflected = _reflect(b, x)
    shift_correction = b.op("Log", _shift_factors(reflected)).reduce("Sum", axis=-1)
    z = reflected + _SHIFT

    # lgamma(z) = (z - 1/2) log(z) - z + log(2 pi) / 2 + sum of B(n) / (n (n - 1) z^(n - 1))
    coefficients = [bernoulli / (n * (n - 1)) for n, bernoulli in _BERNOULLI.items()]
    series = polynomial(1 / (z * z), coefficients) / z
    stirling = (z - 0.5) * b.op("Log", z) - z + series + math.log(2 * math.pi) / 2
    of_reflected = stirling - shift_correction

    sine = abs(b.op("Sin", _reduced_angle(b, x)))
    result = b.where(x < 0, b.op("Log", math.pi / sine) - of_reflected, of_reflected)
    return b.where(is_infinite(x), math.inf, result)


@handles("Lgamma")
def lgamma(b: Builder, op: Op) -> Value:
    """log |gamma(x)|, which is inf at 0 and at the negative integers."""
    return _lgamma(b, op.inputs[0].cast(np.float64))


@handles("Digamma")
def digamma(b: Builder, op: Op) -> Value:
    """The derivative of lgamma(x), which is -inf at 0 and NaN at the negative integers."""
    x = op.inputs[0].cast(np.float64)
    reflected = _reflect(b, x)
    shift_correction = (1 / _shift_factors(reflected)).reduce("Sum", axis=-1)
    z = reflected + _SHIFT

    # digamma(z) = log(z) - 1 / (2 z) - sum of B(n) / (n z^n)
    coefficients = [bernoulli / n for n, bernoulli in _BERNOULLI.items()]
    series = polynomial(1 / (z * z), [0, *coefficients])
    of_reflected = b.op("Log", z) - 0.5 / z - series - shift_correction

    # digamma(x) = digamma(1 - x) - pi cot(pi x)
    angle = _reduced_angle(b, x)
    pi_cotangent = math.pi * b.op("Cos", angle) / b.op("Sin", angle)
    result = b.where(x < 0, of_reflected - pi_cotangent, of_reflected)

    result = b.where(x.eq(0), -math.inf, result)
    is_negative_integer = (x < 0) & angle.eq(0)
    return b.where(is_negative_integer, math.nan, result)


@handles("Igamma", "Igammac")
def incomplete_gamma(b: Builder, op: Op) -> Value:
    """The share of the integral for gamma(a) that lies below x (Igamma), or above it (Igammac).

    With scale = x^a exp(-x) / gamma(a), these are a power series and Legendre's continued fraction:

        lower = scale / a * (1 + x / (a + 1) * (1 + x / (a + 2) * (1 + ...)))
        upper = scale / (x - a + 1 - 1 (1 - a) / (x - a + 3 - 2 (2 - a) / (x - a + 5 - ...)))

    The first converges fast below x = a + 1 and the second above it, and they add up to 1.
    """
    a = op.inputs[0].cast(np.float64)
    x = op.inputs[1].cast(np.float64)

    def add_term(step: Value, series: Value, fraction: Value) -> Sequence[Value]:
        # Both are evaluated from the innermost term outward, so k counts down to 1.
        k = (_INCOMPLETE_TERMS - step).cast(np.float64)
        return 1 + series * x / (a + k), k * (k - a) / (x - a + 2 * k + 1 - fraction)

    zeros = a * 0 + x * 0  # A loop's state must have its final, broadcast shape from the start.
    series, fraction = b.loop(_INCOMPLETE_TERMS, [zeros, zeros], add_term)

    scale = b.op("Exp", a * b.op("Log", x) - x - _lgamma(b, a))
    lower = scale * series / a
    upper = b.where(x.eq(math.inf), 0, scale / (x - a + 1 - fraction))
    series_converges = x < a + 1
    if op.type == "Igamma":
        result = b.where(series_converges, lower, 1 - upper)
    else:
        result = b.where(series_converges, 1 - lower, upper)

    # Where neither has converged, NaN is better than a wrong number.
    unconverged = (a > _LARGEST_SAFE_A) & (abs(x - a) < a * _UNSAFE_RELATIVE_DISTANCE)
    result = b.where((a <= 0) | unconverged, math.nan, result)
    # TensorFlow does not look at `a` for an empty integral.
    return b.where(x.eq(0), 0, result) if op.type == "Igamma" else result
