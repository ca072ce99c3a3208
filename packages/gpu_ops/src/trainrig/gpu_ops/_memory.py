"""Questions about raw memory, which have the same answers on any device."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._rule import Operand

_OVERLAP_EFFORT: Any = 100_000  # NumPy's stubs allow only 0 and -1


def view(operand: Operand, shape: Sequence[int], dtype: str) -> NDArray[Any]:
    """Return an array over memory that someone else keeps alive. Strides are in bytes."""
    interface = {
        "version": 3,
        "data": (operand[0], False),
        "strides": operand[1],
        "shape": tuple(shape),
        "typestr": np.dtype(dtype).str,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def overlaps_itself(shape: Sequence[int], strides: Sequence[int], item_size: int) -> bool:
    """Return whether two elements may share memory, as those of a broadcast array do."""
    if 0 in shape:
        return False
    extent = item_size
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += stride * (size - 1)
    return False


def overlaps_partly(a: Operand, b: Operand, shape: Sequence[int], item_size: int) -> bool:
    """Return whether two arrays of one shape share memory other than element for element."""
    steps = zip(shape, a[1], b[1], strict=True)
    if 0 in shape or (a[0] == b[0] and all(size == 1 or i == j for size, i, j in steps)):
        return False
    first, second = (view(operand, shape, f"u{item_size}") for operand in (a, b))
    try:
        return bool(np.shares_memory(first, second, _OVERLAP_EFFORT))
    except np.exceptions.TooHardError:
        return True
