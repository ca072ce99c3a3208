"""The CPU kernel in plain NumPy, for installs without a C compiler.

It gives the C kernel's results bit for bit. NumPy has no bfloat16, so here those values are stored
as uint16: the top half of a float32.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _memory, _rule
from ._job import Job, Operand, Operands
from ._rule import UNITS_PER_BLOCK

# Few enough for Philox's temporary arrays to stay in the cache.
_BLOCKS_AT_ONCE = 8192

_BFLOAT16_STORAGE = "uint16"


def run(
    job: Job,
    seed: int,
    offset: int,
    operands: Operands,
    *,
    threads: int,
    is_torch: bool,
    new_output: bool,
) -> None:
    """Do what `_native.run` does, on one thread. `threads` and `new_output` are ignored."""
    if 0 in job.shape:
        return
    out, x, bias, residual = operands
    stride_bytes = _rule.ITEM_SIZES[job.dtype] if is_torch else 1
    stored = _rule.DTYPES[job.dtype]
    if stored == "bfloat16":
        stored = _BFLOAT16_STORAGE

    def array(operand: Operand) -> NDArray[Any]:
        address, strides = operand
        byte_strides = tuple(stride * stride_bytes for stride in strides)
        # Arithmetic on an array with no axes would give scalars.
        return np.atleast_1d(_memory.view((address, byte_strides), job.shape, stored))

    # torch's operator passes both numbers as int64, in which the large ones are negative.
    keep = _keep_elements(job, seed % _rule.LIMIT, offset % _rule.LIMIT)

    # Each step rounds to the stored dtype, as three separate operations would.
    with np.errstate(all="ignore"):
        values = _widen(array(x))
        if bias is not None:
            values = _widen(_narrow(values + _widen(array(bias)), stored))
        scaled = values * values.dtype.type(job.scale)
        values = _narrow(np.where(keep, scaled, 0), stored)
        if residual is not None:
            values = _narrow(_widen(array(residual)) + _widen(values), stored)
    array(out)[...] = values


def _keep_elements(job: Job, seed: int, offset: int) -> NDArray[np.bool_]:
    """Return an array of the job's shape that is True for the elements of kept units."""
    last_unit = 0
    for size, stride in zip(job.shape, job.unit_strides, strict=True):
        last_unit += (size - 1) * stride
    keep = _keep_units(seed, offset, last_unit + 1, job.threshold)
    # A bool takes one byte, so the unit strides serve as strides in bytes.
    return np.lib.stride_tricks.as_strided(keep, job.shape, job.unit_strides)


def _keep_units(seed: int, offset: int, count: int, threshold: int) -> NDArray[np.bool_]:
    """Return whether each of `count` units from `offset` on is kept, and perhaps a few more."""
    first_block, skipped = divmod(offset, UNITS_PER_BLOCK)
    block_count = _rule.ceil_div(skipped + count, UNITS_PER_BLOCK)
    keep = np.empty((block_count, UNITS_PER_BLOCK), bool)

    for start in range(0, block_count, _BLOCKS_AT_ONCE):
        part = keep[start : start + _BLOCKS_AT_ONCE]
        blocks = np.arange(len(part), dtype=np.uint64) + np.uint64(first_block + start)
        for i, word in enumerate(_philox(seed, blocks)):
            part[:, 2 * i] = (word & 0xFFFF) >= threshold
            part[:, 2 * i + 1] = (word >> 16) >= threshold
    return keep.reshape(-1)[skipped:]


def _philox(seed: int, blocks: NDArray[np.uint64]) -> list[NDArray[np.uint32]]:
    """Return the four random words of each block."""
    zero = np.zeros(len(blocks), np.uint32)
    words = [_low_half(blocks), _high_half(blocks), zero, zero]
    key1, key0 = divmod(seed, 2**32)
    for _ in range(_rule.PHILOX_ROUNDS):
        product0 = np.multiply(words[0], _rule.PHILOX_MULTIPLIERS[0], dtype=np.uint64)
        product1 = np.multiply(words[2], _rule.PHILOX_MULTIPLIERS[1], dtype=np.uint64)
        words = [
            _high_half(product1) ^ words[1] ^ np.uint32(key0),
            _low_half(product1),
            _high_half(product0) ^ words[3] ^ np.uint32(key1),
            _low_half(product0),
        ]
        key0 = (key0 + _rule.PHILOX_KEY_STEPS[0]) % 2**32
        key1 = (key1 + _rule.PHILOX_KEY_STEPS[1]) % 2**32
    return words


def _low_half(values: NDArray[np.uint64]) -> NDArray[np.uint32]:
    return values.astype(np.uint32)


def _high_half(values: NDArray[np.uint64]) -> NDArray[np.uint32]:
    return (values >> 32).astype(np.uint32)


def _widen(stored: NDArray[Any]) -> NDArray[Any]:
    """Return the values in the dtype of the arithmetic: float64 for itself, else float32."""
    if stored.dtype == _BFLOAT16_STORAGE:
        return (stored.astype(np.uint32) << 16).view(np.float32)
    if stored.dtype == np.float16:
        return stored.astype(np.float32)
    return stored


def _narrow(values: NDArray[Any], stored: str) -> NDArray[Any]:
    """Round to the stored dtype: to the nearest value, and in a tie to the even one."""
    if stored != _BFLOAT16_STORAGE:
        return values.astype(stored, copy=False)
    bits = values.view(np.uint32)
    # Adding 0x7FFF carries into the top half if the bottom half is above 0x8000, the tie. Adding
    # one more to an odd top half makes the tie carry too.
    is_odd = (bits >> 16) & 1
    return ((bits + 0x7FFF + is_odd) >> 16).astype(np.uint16)
