"""Special functions, computed in float64 from series and from fits made at conversion time."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from ..._core.types import Array
from .arithmetic import is_infinite
from .builder import Builder, Op, Value
from .registry import handles

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)
_SHIFT = 10  # Stirling's series reaches float64 precision from here on.
_GAMMA_TERMS = 400  # Enough for shape parameters up to about 3000.


def _horner(x: Value, coefficients: Sequence[float]) -> Value:
    *rest, last = coefficients
    total = x.b.const(last, x.dtype)
    for coefficient in reversed(rest):
        total = total * x + coefficient
    return total


@functools.cache
def _fit(function: Callable[[float], float], degree: int) -> list[float]:
    """Fit a function on [0, inf) by a polynomial in (x - 4) / (x + 4)."""

    def mapped(points: Array) -> Array:
        return np.array([function(4 * (1 + t) / (1 - t)) for t in points])

    fitted = Chebyshev.interpolate(mapped, degree).convert(kind=Polynomial)
    return [float(coefficient) for coefficient in fitted.coef]


def _fitted(function: Callable[[float], float], x: Value, degree: int) -> Value:
    return _horner(1 - 8 / (x + 4), _fit(function, degree))


def _scaled_erfc(x: float) -> float:
    """erfc(x) exp(x^2) (x + 1), which stays near 1."""
    if x < 10:
        return math.erfc(x) * math.exp(x * x) * (x + 1)
    terms = np.cumprod([1.0, *(-(2 * k - 1) / (2 * x * x) for k in range(1, 20))])
    return float(terms.sum()) * (x + 1) / (x * math.sqrt(math.pi))


def _scaled_bessel(order: int, x: float) -> float:
    """I(x) exp(-x) sqrt(x + 1), by the trapezoid rule, which is exact for periodic integrands."""
    angles = np.linspace(0, 2 * np.pi, 8192, endpoint=False)
    integrand = np.exp(-2 * x * np.sin(angles / 2) ** 2) * np.cos(order * angles)
    return float(integrand.mean()) * math.sqrt(x + 1)


def _scaled_i0(x: float) -> float:
    return _scaled_bessel(0, x)


def _scaled_i1(x: float) -> float:
    return _scaled_bessel(1, x) * (x + 1) / x


def _erfc(b: Builder, x: Value, degree: int = 22) -> Value:
    size = abs(x)
    tail = _fitted(_scaled_erfc, size, degree) * b.op("Exp", -(size * size)) / (size + 1)
    return b.where(x < 0, 2 - tail, tail)


def _erf(b: Builder, x: Value) -> Value:
    series = [
        2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(8)
    ]
    return b.where(abs(x) < 0.2, x * _horner(x * x, series), 1 - _erfc(b, x))


def _inverse_erfc(b: Builder, tail: Value) -> Value:
    """Solve erfc(x) = tail for tail in [0, 1], by Newton's method on the logarithms."""
    target = b.op("Log", tail)

    def step(_: Value, x: Value) -> Sequence[Value]:
        scaled = _fitted(_scaled_erfc, x, 22) / (x + 1)
        return [x + (b.op("Log", scaled) - x * x - target) * scaled * (math.sqrt(math.pi) / 2)]

    (root,) = b.loop(6, [b.op("Sqrt", -target)], step)
    return b.where(tail.eq(0), math.inf, root)


def _lgamma(b: Builder, x: Value) -> Value:
    z = b.where(x < 0, 1 - x, x)
    skipped = b.op("Log", z.unsqueeze(-1) + np.arange(_SHIFT)).reduce("Sum", -1)
    z = z + _SHIFT
    series = [value / (2 * k * (2 * k - 1)) for k, value in enumerate(_BERNOULLI, 1)]
    result = (z - 0.5) * b.op("Log", z) - z + _horner(1 / (z * z), series) / z
    result = result + math.log(2 * math.pi) / 2 - skipped
    sine = abs(b.op("Sin", (x - b.op("Round", x)) * math.pi))
    result = b.where(x < 0, b.op("Log", math.pi / sine) - result, result)
    return b.where(is_infinite(x), math.inf, result)


@handles("Erfc")
def erfc(b: Builder, op: Op) -> Value:
    (x,) = op.inputs
    if x.dtype == np.float64:
        return _erfc(b, x)
    return _erfc(b, x.cast(np.float32), degree=10)


@handles("Erf")
def erf(b: Builder, op: Op) -> Value | None:
    (x,) = op.inputs
    return _erf(b, x) if x.dtype == np.float64 else None


@handles("Erfinv")
def erfinv(b: Builder, op: Op) -> Value:
    y = op.inputs[0].cast(np.float64)
    near_zero = y * _horner(y * y, [1, math.pi / 12]) * (math.sqrt(math.pi) / 2)
    return b.where(abs(y) < 1e-3, near_zero, b.op("Sign", y) * _inverse_erfc(b, 1 - abs(y)))


@handles("Ndtri")
def normal_quantile(b: Builder, op: Op) -> Value:
    p = op.inputs[0].cast(np.float64)
    return b.op("Sign", p - 0.5) * math.sqrt(2) * _inverse_erfc(b, 2 * b.op("Min", p, 1 - p))


@handles("Lgamma")
def lgamma(b: Builder, op: Op) -> Value:
    return _lgamma(b, op.inputs[0].cast(np.float64))


@handles("Digamma")
def digamma(b: Builder, op: Op) -> Value:
    x = op.inputs[0].cast(np.float64)
    z = b.where(x < 0, 1 - x, x)
    skipped = (1 / (z.unsqueeze(-1) + np.arange(_SHIFT))).reduce("Sum", -1)
    z = z + _SHIFT
    series = [0, *(value / (2 * k) for k, value in enumerate(_BERNOULLI, 1))]
    result = b.op("Log", z) - 0.5 / z - _horner(1 / (z * z), series) - skipped
    turn = (x - b.op("Round", x)) * math.pi
    result = b.where(x < 0, result - math.pi * b.op("Cos", turn) / b.op("Sin", turn), result)
    return b.where((x < 0) & turn.eq(0), math.nan, b.where(x.eq(0), -math.inf, result))


@handles("BesselI0", "BesselI0e", "BesselI1", "BesselI1e")
def bessel(b: Builder, op: Op) -> Value:
    x = op.inputs[0].cast(np.float64)
    size, first_order = abs(x), "I1" in op.type
    result = _fitted(_scaled_i1 if first_order else _scaled_i0, size, 30) / b.op("Sqrt", size + 1)
    if first_order:
        result = result * x / (size + 1)
    return result if op.type.endswith("e") else result * b.op("Exp", size)


@handles("Igamma", "Igammac")
def incomplete_gamma(b: Builder, op: Op) -> Value:
    """The power series below x = a + 1, and Legendre's continued fraction above it."""
    a, x = (value.cast(np.float64) for value in op.inputs)
    start = a * 0 + x * 0

    def step(done: Value, series: Value, fraction: Value) -> Sequence[Value]:
        k = (_GAMMA_TERMS - done).cast(np.float64)
        return 1 + series * x / (a + k), k * (k - a) / (x - a + 2 * k + 1 - fraction)

    series, fraction = b.loop(_GAMMA_TERMS, [start, start], step)
    scale = b.op("Exp", a * b.op("Log", x) - x - _lgamma(b, a))
    lower, upper = scale * series / a, scale / (x - a + 1 - fraction)
    upper = b.where(x.eq(math.inf), 0, upper)
    if op.type == "Igamma":
        result = b.where(x < a + 1, lower, 1 - upper)
    else:
        result = b.where(x < a + 1, 1 - lower, upper)
    # Where the sums have not converged, NaN is better than a wrong number.
    unconverged = (a > 3000) & (abs(x - a) < a * 0.06)
    return b.where((a <= 0) | unconverged, math.nan, result)
