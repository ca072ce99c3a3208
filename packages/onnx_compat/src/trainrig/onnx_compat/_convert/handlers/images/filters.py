"""Resampling filters: the weight of a source pixel, given its distance x >= 0 from the sample.

Distances are in pixels. The weights need not add up to 1, since the caller normalises them.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from ..builder import Builder, Value

# The slope of a cubic filter at x = 1. Keys's is the more accurate; TensorFlow 1 used the other.
KEYS_SLOPE = -0.5
LEGACY_SLOPE = -0.75

_GAUSSIAN_RADIUS = 1.5  # Three standard deviations.
_LANCZOS_PEAK_WIDTH = 1e-3  # Up to this distance TensorFlow takes the weight to be 1.


class Filter(NamedTuple):
    """A function for the weights, and the distance beyond which it is 0."""

    radius: float
    weigh: Callable[[Builder, Value], Value]


def _piecewise(b: Builder, x: Value, *, up_to_one: Value, up_to_two: Value) -> Value:
    return b.where(x < 1, up_to_one, b.where(x < 2, up_to_two, 0))


def cubic(b: Builder, x: Value, *, slope: float) -> Value:
    """Keys's cubic convolution, which is 1 at x = 0, and 0 at x = 1 and x = 2."""
    return _piecewise(
        b,
        x,
        up_to_one=((slope + 2) * x - (slope + 3)) * x * x + 1,
        up_to_two=((slope * x - 5 * slope) * x + 8 * slope) * x - 4 * slope,
    )


def _mitchell(b: Builder, x: Value) -> Value:
    """The cubic of Mitchell and Netravali, with B = C = 1/3."""
    return _piecewise(
        b,
        x,
        up_to_one=(7 / 6 * x - 2) * x * x + 8 / 9,
        up_to_two=((-7 / 18 * x + 2) * x - 10 / 3) * x + 16 / 9,
    )


def _lanczos(b: Builder, x: Value, *, radius: int) -> Value:
    """sinc(x) sinc(x / radius), where sinc(x) = sin(pi x) / (pi x)."""
    angle = x * math.pi
    weight = b.op("Sin", angle) * b.op("Sin", angle / radius) * radius / (angle * angle)
    weight = b.where(x <= _LANCZOS_PEAK_WIDTH, 1, weight)  # The formula is 0 / 0 at the peak.
    return b.where(x > radius, 0, weight)


def _gaussian(b: Builder, x: Value) -> Value:
    """exp(-x^2 / (2 sigma^2)), with sigma = 1/2."""
    return b.where(x < _GAUSSIAN_RADIUS, b.op("Exp", x * x * -2), 0)


def _box(b: Builder, x: Value) -> Value:
    """1 within half a pixel, 1/2 at exactly that distance, and 0 beyond."""
    return (b.op("Sign", 0.5 - x) + 1) / 2


def _triangle(b: Builder, x: Value) -> Value:
    """max(1 - x, 0), which gives linear interpolation."""
    return b.op("Relu", 1 - x)


FILTERS = {
    "lanczos1": Filter(1, functools.partial(_lanczos, radius=1)),
    "lanczos3": Filter(3, functools.partial(_lanczos, radius=3)),
    "lanczos5": Filter(5, functools.partial(_lanczos, radius=5)),
    "gaussian": Filter(_GAUSSIAN_RADIUS, _gaussian),
    "box": Filter(1, _box),
    "triangle": Filter(1, _triangle),
    "keyscubic": Filter(2, functools.partial(cubic, slope=KEYS_SLOPE)),
    "mitchellcubic": Filter(2, _mitchell),
}
"""The filter for each `kernel_type` of the op ScaleAndTranslate."""
