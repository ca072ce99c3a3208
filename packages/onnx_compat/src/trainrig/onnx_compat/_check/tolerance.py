"""Decides whether two results agree."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from .._core.types import Array


@dataclass(frozen=True)
class Tolerance:
    """Allows `relative * (|expected| + typical) + floor`; `typical` is an output's median size.

    With `typical`, a value that cancels to nearly 0 is judged at the scale of its neighbours, and
    yet an output that is small throughout is judged at its own.
    """

    relative: float
    floor: float
    epsilon: float
    """The rounding error of one operation. 0 turns off the allowance for rounding noise."""


# From the least precise to the most.
_TOLERANCES = {
    "bfloat16": Tolerance(relative=5e-2, floor=1e-6, epsilon=2**-7),
    "float16": Tolerance(relative=1e-2, floor=1e-6, epsilon=2**-10),
    "float32": Tolerance(relative=2e-4, floor=1e-6, epsilon=2**-22),
    "float64": Tolerance(relative=1e-9, floor=1e-14, epsilon=2**-51),
}

# The allowance for rounding noise: this many times the model's own movement, taken at this
# quantile over the elements, and at most this many times the usual tolerance.
_NOISE_FACTOR = 10
_NOISE_QUANTILE = 0.9
_NOISE_CAP = 100

# One element in this many may sit on a tie, and be off by this many times its own movement.
_ELEMENTS_PER_TIE = 100
_TIE_FACTOR = 2


def tolerance_for(dtypes: Collection[str], relative: float | None) -> Tolerance:
    """Choose by the least precise float type that the model computes in.

    `relative` is the user's own tolerance, which is then applied as it is.

    >>> tolerance_for({"float32", "float16", "int32"}, None).relative
    0.01
    """
    chosen = _TOLERANCES["float32"]
    for dtype, tolerance in _TOLERANCES.items():
        if dtype in dtypes:
            chosen = tolerance
            break
    if relative is None:
        return chosen
    return Tolerance(relative, floor=min(chosen.floor, relative), epsilon=0)


def errors(expected: Array, actual: Array) -> Array:
    """Return absolute differences: 0 where both are NaN or equal, inf where they cannot compare.

    >>> errors(np.array([1.0, np.nan, np.nan]), np.array([1.5, np.nan, 0.0])).tolist()
    [0.5, 0.0, inf]
    """
    if expected.dtype.kind not in "fiu":  # Booleans and strings.
        return np.where(expected == actual, 0.0, np.inf)
    with np.errstate(all="ignore"):
        gap = np.abs(expected.astype(np.float64) - actual)
        if expected.dtype.kind != "f":
            gap = np.maximum(gap, 1)  # float64 cannot tell large integers apart.
        gap = np.where(np.isnan(gap), np.inf, gap)
        same = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
        return np.where(same, 0.0, gap)


def outliers(
    expected: Array, actual: Array, tolerance: Tolerance, reruns: Sequence[Array] = ()
) -> Array:
    """Mark the elements that disagree. Anything but floats has to be equal.

    `reruns` are the model's own results on inputs moved by one rounding error. They excuse two
    kinds of difference that no exporter could avoid:

    - Noise. `sin(4096 * x)` amplifies a rounding error in `x` 4096 times, in every element.
    - Ties. An argmax over two nearly equal scores may flip, in a few elements.
    """
    gap = errors(expected, actual)
    movement = None
    if reruns:
        movement = np.max([errors(expected, rerun) for rerun in reruns], axis=0)

    wrong: Array = gap > _allowed(expected, tolerance, movement)

    are_few = wrong.sum() <= max(1, wrong.size // _ELEMENTS_PER_TIE)
    if movement is not None and are_few:
        on_a_tie = np.isfinite(gap) & (gap <= _TIE_FACTOR * movement)
        wrong &= ~on_a_tie
    return np.asarray(wrong)


def same_result(first: Array, second: Array, tolerance: Tolerance) -> bool:
    """Tell whether two results agree in shape and in every element."""
    return first.shape == second.shape and not outliers(first, second, tolerance).any()


def same_results(firsts: Sequence[Array], seconds: Sequence[Array], tolerance: Tolerance) -> bool:
    """Tell whether two runs agree in every output."""
    pairs = zip(firsts, seconds, strict=True)
    return all(same_result(first, second, tolerance) for first, second in pairs)


def _allowed(expected: Array, tolerance: Tolerance, movement: Array | None) -> Array:
    """Return how far each element may be off."""
    if expected.dtype.kind != "f":
        return np.zeros(())

    typical = _typical_size(expected)
    sizes = np.where(np.isfinite(expected), np.abs(expected.astype(np.float64)), 0)
    allowed: Array = tolerance.relative * (sizes + typical) + tolerance.floor
    if movement is None or not movement.size:
        return allowed

    noise = _NOISE_FACTOR * float(np.quantile(movement, _NOISE_QUANTILE, method="lower"))
    cap = _NOISE_CAP * (tolerance.relative * typical + tolerance.floor)
    return allowed + min(noise, cap)


def _typical_size(expected: Array) -> float:
    """Return the median magnitude. Zeros are left out, as after a ReLU they may be most values."""
    sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
    if not sizes.size:
        return 0.0
    return float(np.median(sizes.astype(np.float64)))
