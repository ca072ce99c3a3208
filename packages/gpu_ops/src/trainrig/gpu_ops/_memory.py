"""Questions about raw memory, which have the same answers on any device.

The overlap tests work on addresses alone and read nothing, so they also serve arrays on a GPU.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._job import Operand

# Whether two strided arrays overlap is NP-complete, so NumPy gives up after this many candidates.
_OVERLAP_EFFORT: Any = 100_000  # NumPy's stubs allow only 0 and -1


def view(operand: Operand, shape: Sequence[int], dtype: str) -> NDArray[Any]:
    """Return an array over memory that someone else keeps alive. Strides are in bytes."""
    address, strides = operand
    read_only = False
    interface = {
        "version": 3,
        "data": (address, read_only),
        "strides": strides,
        "shape": tuple(shape),
        "typestr": np.dtype(dtype).str,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def overlaps_itself(shape: Sequence[int], strides: Sequence[int], item_size: int) -> bool:
    """Return whether two elements may share memory, as those of a broadcast array do.

    >>> overlaps_itself((2, 3), strides=(12, 4), item_size=4)
    False
    >>> overlaps_itself((2, 3), strides=(8, 4), item_size=4)  # row 1 starts inside row 0
    True
    """
    if 0 in shape:
        return False
    # From the smallest stride up, each axis has to step over all that the earlier ones span.
    spanned = item_size
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < spanned:
            return True
        spanned += stride * (size - 1)
    return False


def overlaps_partly(a: Operand, b: Operand, shape: Sequence[int], item_size: int) -> bool:
    """Return whether two arrays of one shape share memory other than element for element.

    A kernel may write over its input, since it reads each element before it writes that one. But
    with `out=x[1:]` and the input `x[:-1]`, it would read what it had just written.
    """
    if 0 in shape or _same_elements(a, b, shape):
        return False
    dtype = f"u{item_size}"
    try:
        return bool(np.shares_memory(view(a, shape, dtype), view(b, shape, dtype), _OVERLAP_EFFORT))
    except np.exceptions.TooHardError:
        return True


def _same_elements(a: Operand, b: Operand, shape: Sequence[int]) -> bool:
    (a_address, a_strides), (b_address, b_strides) = a, b
    if a_address != b_address:
        return False
    for size, a_stride, b_stride in zip(shape, a_strides, b_strides, strict=True):
        # No step is ever taken along an axis of size 1, so its stride can be anything.
        if size != 1 and a_stride != b_stride:
            return False
    return True
