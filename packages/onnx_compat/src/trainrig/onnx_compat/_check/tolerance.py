"""Decides whether two results agree."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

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
    """The rounding error of one operation."""
    floor_share: float = 1.0
    """How much of `floor` applies, which is less for an output that is always small."""

    def for_peak(self, largest: float) -> "Tolerance":
        """Adapt to an output whose largest value on ordinary inputs is `largest`."""
        lacks_small_numbers = self.epsilon == _TOLERANCES["float16"].epsilon
        if not largest or lacks_small_numbers:
            return self
        share = max(min(largest / _SMALLEST_PEAK_FOR_FULL_FLOOR, 1.0), _SMALLEST_FLOOR_SHARE)
        return replace(self, floor_share=share)

    def with_noise(self, movement: float) -> "Tolerance":
        """Raise a lowered floor again, to what rounding errors do on ordinary inputs."""
        if not self.floor:
            return self
        share = min(_NOISE_FACTOR * movement / self.floor, 1.0)
        return replace(self, floor_share=max(self.floor_share, share))


# From the least precise to the most.
_TOLERANCES = {
    "bfloat16": Tolerance(relative=5e-2, floor=1e-6, epsilon=2**-7),
    "float16": Tolerance(relative=1e-2, floor=1e-6, epsilon=2**-10),
    "float32": Tolerance(relative=2e-4, floor=1e-6, epsilon=2**-22),
    "float64": Tolerance(relative=1e-9, floor=1e-14, epsilon=2**-51),
}
_SMALLEST_PEAK_FOR_FULL_FLOOR = 0.1
_SMALLEST_FLOOR_SHARE = 1e-30  # TensorFlow rounds float32 below 1e-38 to 0.

# The allowance for rounding noise: this many times the model's own movement, taken at this
# quantile over the elements, and at most this many times the usual tolerance.
_NOISE_FACTOR = 10
_NOISE_QUANTILE = 0.9
_NOISE_CAP = 100
# The same for the largest movement along the last axis, as noise may strike a few rows only.
_ROW_NOISE_FACTOR = 4

# One element in this many may sit on a tie, and be off by this many times its own movement.
_ELEMENTS_PER_TIE = 100
_TIE_FACTOR = 2


def tolerance_for(dtypes: Collection[str], relative: float | None) -> Tolerance:
    """Choose by the least precise float type that an output is computed in.

    `relative` is the user's own tolerance, which replaces that of the type.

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
    return replace(chosen, relative=relative, floor=min(chosen.floor, relative))


def peak(result: Array) -> float:
    """Return the largest finite magnitude in a result, or 0 if it holds no floats."""
    if result.dtype.kind != "f":
        return 0.0
    return float(np.abs(result[np.isfinite(result)]).max(initial=0))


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


def outliers(expected: Array, actual: Array, tolerance: Tolerance) -> Array:
    """Mark the elements that disagree. Anything but floats has to be equal."""
    return np.asarray(errors(expected, actual) > _allowed(expected, tolerance))


def outliers_despite_noise(
    expected: Array, actual: Array, tolerance: Tolerance, movement: Array, *, capped: bool
) -> Array:
    """Mark the elements that disagree by more than rounding explains.

    `movement` is how far rounding errors move each of the model's own results. It excuses two
    kinds of difference that no exporter could avoid:

    - Noise. `sin(4096 * x)` amplifies a rounding error in `x` 4096 times, in every element.
    - Ties. An argmax over two nearly equal scores may flip, in a few elements.

    If `capped`, there is a limit to both, since a check that excuses everything shows nothing.
    """
    gap = errors(expected, actual)
    allowed = _allowed(expected, tolerance)
    if expected.dtype.kind == "f":
        finite = np.where(np.isfinite(movement), movement, 0)
        overall = _NOISE_FACTOR * np.quantile(finite, _NOISE_QUANTILE, method="lower")
        in_row = _ROW_NOISE_FACTOR * np.atleast_1d(finite).max(axis=-1, keepdims=True)
        noise = np.maximum(overall, in_row)
        if capped:
            usual = tolerance.relative * _typical_size(expected) + tolerance.floor
            noise = np.minimum(noise, _NOISE_CAP * usual)
        allowed = allowed + noise
    wrong = np.reshape(gap > allowed, gap.shape)

    are_few = wrong.sum() <= max(1, wrong.size // _ELEMENTS_PER_TIE)
    if not are_few and capped:
        return wrong
    if expected.dtype.kind != "f":
        return np.asarray(wrong & (movement == 0))
    on_a_tie = gap <= _TIE_FACTOR * movement
    if capped:
        on_a_tie &= np.isfinite(gap)
    return np.asarray(wrong & ~on_a_tie)


def same_result(first: Array, second: Array, tolerance: Tolerance) -> bool:
    """Tell whether two results agree in shape and in every element."""
    return first.shape == second.shape and not outliers(first, second, tolerance).any()


def same_results(
    firsts: Sequence[Array], seconds: Sequence[Array], tolerances: Sequence[Tolerance]
) -> bool:
    """Tell whether two runs agree in every output."""
    return all(same_result(*each) for each in zip(firsts, seconds, tolerances, strict=True))


def _allowed(expected: Array, tolerance: Tolerance) -> Array:
    """Return how far each element may be off."""
    if expected.dtype.kind != "f":
        return np.zeros(())
    sizes = np.where(np.isfinite(expected), np.abs(expected.astype(np.float64)), 0)
    floor = tolerance.floor * tolerance.floor_share
    return np.asarray(tolerance.relative * (sizes + _typical_size(expected)) + floor)


def _typical_size(expected: Array) -> float:
    """Return the median magnitude. Zeros are left out, as after a ReLU they may be most values."""
    sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
    if not sizes.size:
        return 0.0
    return float(np.median(sizes.astype(np.float64)))
