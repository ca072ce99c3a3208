"""Decides whether two results agree."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from .._core.types import Array


@dataclass(frozen=True)
class Tolerance:
    """Allows `relative * (|expected| + typical) + floor`; `typical` is an output's median size."""

    relative: float
    floor: float
    epsilon: float
    """The rounding error of one operation."""


# From the least precise to the most.
_TOLERANCES = {
    "bfloat16": Tolerance(5e-2, 1e-6, 2**-7),
    "float16": Tolerance(1e-2, 1e-6, 2**-10),
    "float32": Tolerance(2e-4, 1e-6, 2**-22),
    "float64": Tolerance(1e-9, 1e-14, 2**-51),
}


def tolerance_for(dtypes: Collection[str], relative: float | None) -> Tolerance:
    """Choose by the least precise float type that the model computes in."""
    chosen = next((t for name, t in _TOLERANCES.items() if name in dtypes), _TOLERANCES["float32"])
    return chosen if relative is None else Tolerance(relative, min(chosen.floor, relative), 0)


def _typical(expected: Array) -> float:
    sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
    return float(np.median(sizes.astype(np.float64))) if sizes.size else 0.0


def errors(expected: Array, actual: Array) -> Array:
    """Return absolute differences: 0 where both are NaN or equal, inf where they cannot compare."""
    if expected.dtype.kind not in "fiu":
        return np.where(expected == actual, 0.0, np.inf)
    with np.errstate(all="ignore"):
        gap = np.abs(expected.astype(np.float64) - actual)
        same = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
        floor = 0 if expected.dtype.kind == "f" else 1  # float64 cannot tell large integers apart.
        return np.where(same, 0.0, np.where(np.isnan(gap), np.inf, np.maximum(gap, floor)))


def outliers(
    expected: Array, actual: Array, tolerance: Tolerance, reruns: Sequence[Array] = ()
) -> Array:
    """Mark the elements that disagree.

    `reruns` are the model's own results on inputs moved by one rounding error. They show how far
    it amplifies rounding, and which few elements sit on a tie, as in an argmax.
    """
    gap = errors(expected, actual)
    spread = np.max([errors(expected, rerun) for rerun in reruns], axis=0) if reruns else None
    allowed: Array = np.zeros(())
    if expected.dtype.kind == "f":
        typical = _typical(expected)
        sizes = np.where(np.isfinite(expected), np.abs(expected.astype(np.float64)), 0)
        allowed = tolerance.relative * (sizes + typical) + tolerance.floor
        if spread is not None and spread.size:
            noise = 10 * float(np.quantile(spread, 0.9, method="lower"))
            allowed = allowed + min(noise, 100 * (tolerance.relative * typical + tolerance.floor))
    wrong: Array = gap > allowed
    if spread is not None and wrong.sum() <= max(1, wrong.size // 100):
        wrong &= ~(np.isfinite(gap) & (gap <= 2 * spread))
    return np.asarray(wrong)


def same_result(first: Array, second: Array, tolerance: Tolerance) -> bool:
    return first.shape == second.shape and not outliers(first, second, tolerance).any()
