"""The checks of arguments that all front ends share, so that each refuses in the same words.

`torch.compile` traces through these functions, with symbolic integers in place of some arguments.
It holds those as int64 and cannot compare them with 2**63 or more, so large bounds are tested on
the high half of a value: `value >> 32 >= 2**32` stands for `value >= 2**64`.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

from ._rule import LIMIT

# What dropout1d, dropout2d and dropout3d take, by their number of spatial axes.
_CHANNEL_LAYOUTS = {1: "(N, C, L)", 2: "(N, C, H, W)", 3: "(N, C, D, H, W)"}


def probability(p: Any, name: str = "p") -> float:
    """Return `p` as a float from 0 to 1. Any library's scalar will do."""
    if type(p) is not float:
        is_scalar = hasattr(p, "__float__") and getattr(p, "ndim", 0) == 0
        if not is_scalar:
            raise TypeError(f"{name} must be a number between 0 and 1, got {type(p).__name__}")
        p = float(p)
    if not 0.0 <= p <= 1.0:  # which also refuses NaN
        raise ValueError(f"{name} is a probability and must be between 0 and 1, got {p}")
    return float(p)


def uint64(value: Any, name: str) -> int:
    """Return `value` as an int from 0 to 2**64 - 1. Any library's integer will do."""
    if type(value) is not int:
        try:
            value = operator.index(value)
        except TypeError:
            raise TypeError(
                f"{name} must be an integer from 0 to 2**64 - 1, got {type(value).__name__}"
            ) from None
    if value < 0 or value >> 32 >= 2**32:
        raise ValueError(f"{name} must be an integer from 0 to 2**64 - 1, got {value}")
    return int(value)


def offset(value: Any, shape: Sequence[int], axes: Sequence[int]) -> int:
    """Return an offset as an int, if it leaves a number below 2**64 for every unit.

    The units are row-major over `axes` of `shape`.
    """
    start = uint64(value, "offset")
    # No array has 2**63 units, so a smaller offset needs no look at the shape.
    if start >> 32 >= 2**31:
        units = math.prod([shape[axis] for axis in axes])
        if start + units > LIMIT:
            raise ValueError(
                f"offset {start} plus {units} units is past 2**64; use a smaller offset"
            )
    return start


def dtype_error(dtype: object) -> TypeError:
    """Return the error for a dtype that is not among `_rule.DTYPES`."""
    return TypeError(
        f"expected float16, bfloat16, float32 or float64 values, got {dtype}; "
        "convert the input to one of them"
    )


def channel_rank(shape: Sequence[int], *, spatial: int) -> None:
    """Refuse a shape that is not (N, C) followed by `spatial` more axes."""
    found_spatial = len(shape) - 2
    if found_spatial == spatial:
        return

    fixes = []
    if found_spatial == spatial - 1:
        fixes.append("for one sample, pass x[None]")
    if found_spatial in _CHANNEL_LAYOUTS:
        fixes.append(f"for {_CHANNEL_LAYOUTS[found_spatial]}, use dropout{found_spatial}d")
    fixes.append("to drop single elements, use dropout")
    raise ValueError(
        f"dropout{spatial}d expected {_CHANNEL_LAYOUTS[spatial]}, got shape {tuple(shape)}; "
        + "; ".join(fixes)
    )


def distinct_axes(axes: Sequence[int], shape: Sequence[int]) -> None:
    """Refuse `axes` that repeat, or that an array of this shape does not have."""
    if len(set(axes) & set(range(len(shape)))) != len(axes):
        raise ValueError(f"axes must be distinct axes of x, got {axes} for shape {tuple(shape)}")


def has_samples(shape: Sequence[int]) -> None:
    """Refuse a shape with no first axis for `drop_path` to drop along."""
    if len(shape) == 0:
        raise ValueError("drop_path expected (N, ...), got a scalar; for one sample, pass x[None]")


def broadcasts(name: str, shape: Sequence[int], target: Sequence[int]) -> None:
    """Refuse a bias or residual whose `shape` does not broadcast to x's, which is `target`."""
    if not broadcasts_to(shape, target):
        raise ValueError(
            f"{name} of shape {tuple(shape)} does not broadcast to x's shape {tuple(target)}; "
            "its sizes must match x's last ones, or be 1"
        )


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    missing_axes = len(target) - len(shape)
    if missing_axes < 0:
        return False
    for axis, size in enumerate(shape):
        if size != 1 and size != target[missing_axes + axis]:
            return False
    return True
