"""The CPU kernel in plain NumPy, for installs without a C compiler."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._memory import view
from ._rule import DTYPES, ITEM_SIZES, Operand

_BLOCKS_AT_ONCE = 8192


def _keep(seed: int, offset: int, units: int, threshold: int) -> NDArray[np.bool_]:
    skipped = offset % 8
    keep = np.empty((-(-(skipped + units) // 8), 8), bool)
    for start in range(0, len(keep), _BLOCKS_AT_ONCE):
        part = keep[start : start + _BLOCKS_AT_ONCE]
        block = np.arange(len(part), dtype=np.uint64) + np.uint64(offset // 8 + start)
        zero = np.zeros(len(part), np.uint32)
        words = [block.astype(np.uint32), (block >> 32).astype(np.uint32), zero, zero]
        for i in range(10):
            a = np.multiply(words[0], 0xD2511F53, dtype=np.uint64)
            b = np.multiply(words[2], 0xCD9E8D57, dtype=np.uint64)
            key0 = np.uint32((seed + i * 0x9E3779B9) % 2**32)
            key1 = np.uint32(((seed >> 32) + i * 0xBB67AE85) % 2**32)
            words = [
                (b >> 32).astype(np.uint32) ^ words[1] ^ key0,
                b.astype(np.uint32),
                (a >> 32).astype(np.uint32) ^ words[3] ^ key1,
                a.astype(np.uint32),
            ]
        for i, word in enumerate(words):
            part[:, 2 * i] = (word & 0xFFFF) >= threshold
            part[:, 2 * i + 1] = (word >> 16) >= threshold
    return keep.reshape(-1)[skipped:]


def _widen(stored: NDArray[Any]) -> NDArray[Any]:
    """Return the values in the dtype of the arithmetic. bfloat16 is stored as uint16."""
    if stored.dtype == np.uint16:
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32) if stored.dtype == np.float16 else stored


def _narrow(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    if dtype != "uint16":
        return values.astype(dtype, copy=False)
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)


def run(
    threads: int,
    is_torch: bool,
    fresh: bool,
    dtype: int,
    shape: tuple[int, ...],
    unit_strides: tuple[int, ...],
    threshold: int,
    scale: float,
    seed: int,
    offset: int,
    out: Operand,
    x: Operand,
    bias: Operand | None,
    residual: Operand | None,
) -> None:
    """Do what `_native.run` does, on one thread."""
    if 0 in shape:
        return
    stored = "uint16" if DTYPES[dtype] == "bfloat16" else DTYPES[dtype]

    def array(operand: Operand) -> NDArray[Any]:
        strides = tuple(s * ITEM_SIZES[dtype] for s in operand[1]) if is_torch else operand[1]
        return np.atleast_1d(view((operand[0], strides), shape, stored))

    units = 1 + sum((size - 1) * step for size, step in zip(shape, unit_strides, strict=True))
    keep = _keep(seed, offset, units, threshold)
    keep = np.lib.stride_tricks.as_strided(keep, shape, unit_strides)
    with np.errstate(all="ignore"):
        values = _widen(array(x))
        if bias:
            values = _widen(_narrow(values + _widen(array(bias)), stored))
        values = _narrow(np.where(keep, values * values.dtype.type(scale), 0), stored)
        if residual:
            values = _narrow(_widen(array(residual)) + _widen(values), stored)
    array(out)[...] = values
