"""The mask rule's arithmetic, and the checks of its arguments that every front end shares."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

# A kernel knows a dtype by its position here.
DTYPES = ("float16", "bfloat16", "float32", "float64")
ITEM_SIZES = (2, 2, 4, 8)
LIMIT = 2**64

_CHANNEL_LAYOUTS = {1: "(N, C, L)", 2: "(N, C, H, W)", 3: "(N, C, D, H, W)"}

# An array as a kernel sees it: its first element's address and its strides.
Operand = tuple[int, tuple[int, ...]]


def threshold(p: float) -> int:
    """Return the 16-bit value below which a unit is dropped."""
    return round(p * 65536)


def scale(p: float) -> float:
    """Return the factor for kept values. At p = 1 there are none, and any finite factor will do."""
    return 1 / (1 - p) if p < 1 else 0.0


@functools.lru_cache(maxsize=1024)
def unit_strides(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[int, ...]:
    """Return each axis's step in the unit number, when units are row-major over `axes`.

    >>> unit_strides((2, 5, 5, 3), axes=(0, 3))
    (3, 0, 0, 1)
    """
    strides, step = [0] * len(shape), 1
    for axis in reversed(axes):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def check_probability(p: Any, name: str = "p") -> float:
    if type(p) is not float:
        if not hasattr(p, "__float__") or getattr(p, "ndim", 0) != 0:
            raise TypeError(f"{name} must be a number between 0 and 1, got {type(p).__name__}")
        p = float(p)
    if not 0.0 <= p <= 1.0:
        raise ValueError(f"{name} is a probability and must be between 0 and 1, got {p}")
    return float(p)


def check_uint64(value: Any, name: str) -> int:
    if type(value) is not int:
        try:
            value = operator.index(value)
        except TypeError:
            raise TypeError(
                f"{name} must be an integer from 0 to 2**64 - 1, got {type(value).__name__}"
            ) from None
    # Shifted, because a compiler that tracks `value` as an int64 cannot compare it with 2**64.
    if value < 0 or value >> 32 >= 2**32:
        raise ValueError(f"{name} must be an integer from 0 to 2**64 - 1, got {value}")
    return int(value)


def check_offset(offset: Any, shape: Sequence[int], axes: Sequence[int]) -> int:
    start = check_uint64(offset, "offset")
    if start >> 32 >= 2**31 and start + (units := math.prod([shape[a] for a in axes])) > LIMIT:
        raise ValueError(f"offset {start} plus {units} units is past 2**64; use a smaller offset")
    return start


def dtype_error(dtype: object) -> TypeError:
    return TypeError(
        f"expected float16, bfloat16, float32 or float64 values, got {dtype}; "
        "convert the input to one of them"
    )


def check_channel_rank(shape: Sequence[int], spatial: int) -> None:
    """Refuse an input to `dropout1d`, `dropout2d` or `dropout3d` that has the wrong rank."""
    if len(shape) == spatial + 2:
        return
    fixes = ["for one sample, pass x[None]"] if len(shape) == spatial + 1 else []
    if layout := _CHANNEL_LAYOUTS.get(len(shape) - 2):
        fixes.append(f"for {layout}, use dropout{len(shape) - 2}d")
    fixes.append("to drop single elements, use dropout")
    raise ValueError(
        f"dropout{spatial}d expected {_CHANNEL_LAYOUTS[spatial]}, got shape {tuple(shape)}; "
        + "; ".join(fixes)
    )


def check_has_samples(shape: Sequence[int]) -> None:
    if not len(shape):
        raise ValueError("drop_path expected (N, ...), got a scalar; for one sample, pass x[None]")


def check_broadcasts(name: str, shape: Sequence[int], target: Sequence[int]) -> None:
    extra = len(target) - len(shape)
    if extra < 0 or any(size != 1 and size != target[extra + i] for i, size in enumerate(shape)):
        raise ValueError(
            f"{name} of shape {tuple(shape)} does not broadcast to x's shape {tuple(target)}; "
            "its sizes must match x's last ones, or be 1"
        )
