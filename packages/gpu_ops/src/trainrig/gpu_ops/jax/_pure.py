"""The kernel in plain JAX, on 32-bit integers, for every platform.

Each value is an elementwise function of its position, so a sharded array needs no communication.

The units are laid out as rows, and each row is cut into *groups* of eight. One run of Philox gives
a byte of keep bits for a group, and the bytes are then unpacked into the mask. A group is one of
the rule's blocks only if it starts on a multiple of 8. Otherwise its bits come from two blocks.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _rule
from .._rule import UNITS_PER_BLOCK

# Philox's counter, or its output.
Words = tuple[jax.Array, jax.Array, jax.Array, jax.Array]

_MULTIPLIER_0, _MULTIPLIER_1 = map(np.uint32, _rule.PHILOX_MULTIPLIERS)
_KEY_STEP_0, _KEY_STEP_1 = map(np.uint32, _rule.PHILOX_KEY_STEPS)

# The last group of a row is drawn in full, so a shorter row than this would waste too much.
_MIN_ROW_UNITS = 32


class _Uint64(NamedTuple):
    """64-bit numbers, as two arrays of uint32."""

    low: jax.Array
    high: jax.Array


def dropout(
    x: jax.Array, key: jax.Array, *, p: float, axes: tuple[int, ...], aligned: bool, unroll: bool
) -> jax.Array:
    """Compute what `_primitive` describes. `unroll` spells Philox's rounds out, with no loop."""
    sizes = tuple(x.shape[axis] for axis in axes)
    keep = _keep_mask(key, sizes, _rule.threshold(p), aligned=aligned, unroll=unroll)
    batch_axes = range(key.ndim - 1)
    keep = lax.broadcast_in_dim(keep, x.shape, (*batch_axes, *axes))

    wide = np.float64 if x.dtype == np.float64 else np.float32
    scaled = (x.astype(wide) * wide(_rule.scale(p))).astype(x.dtype)
    return jnp.where(keep, scaled, 0)


def _keep_mask(
    key: jax.Array, sizes: tuple[int, ...], threshold: int, *, aligned: bool, unroll: bool
) -> jax.Array:
    """Return the mask of row-major units of shape `sizes`, after the key's batch axes."""
    outer_sizes, row_units = _as_rows(sizes)
    seed, first_unit = _group_starts(key, outer_sizes, row_units)
    bits = _keep_byte(seed, first_unit, threshold, unroll=unroll)

    rows_start_on_blocks = not outer_sizes or row_units % UNITS_PER_BLOCK == 0
    if not (aligned and rows_start_on_blocks):
        # A group that starts at unit 3, say, takes bits 3 to 7 of one block and 0 to 2 of the next.
        in_next_block = _advance(first_unit, jnp.uint32(1), UNITS_PER_BLOCK)
        bits |= _keep_byte(seed, in_next_block, threshold, unroll=unroll) << 8
        bits >>= first_unit.low & 7

    # Without the barrier, XLA may fuse Philox into the next step and repeat it for every element.
    packed = lax.optimization_barrier(bits.astype(np.uint8))
    rows = _unpack_bits(packed)[..., :row_units]
    return rows.reshape(key.shape[:-1] + sizes)


def _as_rows(sizes: tuple[int, ...]) -> tuple[tuple[int, ...], int]:
    """Join the last axes into a row. Return the sizes of the other axes, and the row's length.

    As few are joined as will make the row long enough, since joining axes can spoil a sharding.

    >>> _as_rows((4, 64, 7, 7)), _as_rows((4, 64)), _as_rows((2, 3))
    (((4, 64), 49), ((4,), 64), ((), 6))
    """
    first = max(len(sizes) - 1, 0)
    while first > 0 and math.prod(sizes[first:]) < _MIN_ROW_UNITS:
        first -= 1
    return sizes[:first], math.prod(sizes[first:])


def _group_starts(
    key: jax.Array, outer_sizes: tuple[int, ...], row_units: int
) -> tuple[_Uint64, _Uint64]:
    """Return the seed, and the number of each group's first unit.

    The second has the shape (*the key's batch axes, *outer_sizes, the groups in a row).
    """
    batch = key.shape[:-1]
    grid = (*outer_sizes, _rule.ceil_div(row_units, UNITS_PER_BLOCK))
    words = [key[..., i].reshape(batch + (1,) * len(grid)) for i in range(4)]
    seed, unit = _Uint64(*words[:2]), _Uint64(*words[2:])

    for axis in range(len(grid)):
        if axis < len(outer_sizes):
            units_per_step = math.prod(outer_sizes[axis + 1 :]) * row_units
        else:
            units_per_step = UNITS_PER_BLOCK
        index = lax.broadcasted_iota(np.uint32, batch + grid, len(batch) + axis)
        unit = _advance(unit, index, units_per_step)
    return seed, unit


def _keep_byte(seed: _Uint64, unit: _Uint64, threshold: int, *, unroll: bool) -> jax.Array:
    """Return the eight keep bits of the block that holds each unit, the first unit's lowest."""

    def one_round(index: jax.Array, words: Words) -> Words:
        rounds_done = jnp.asarray(index).astype(np.uint32)
        key0 = seed.low + rounds_done * _KEY_STEP_0
        key1 = seed.high + rounds_done * _KEY_STEP_1
        return (
            _high_product(words[2], _MULTIPLIER_1) ^ words[1] ^ key0,
            words[2] * _MULTIPLIER_1,
            _high_product(words[0], _MULTIPLIER_0) ^ words[3] ^ key1,
            words[0] * _MULTIPLIER_0,
        )

    # The block's number is the unit's divided by 8: a shift by 3 across both halves.
    block = _Uint64(low=(unit.low >> 3) | (unit.high << 29), high=unit.high >> 3)
    zero = jnp.zeros_like(block.low)
    counter = (block.low, block.high, zero, zero)
    words = lax.fori_loop(0, _rule.PHILOX_ROUNDS, one_round, counter, unroll=unroll)

    keep = zero
    for i, word in enumerate(words):
        keep |= ((word & 0xFFFF) >= threshold).astype(np.uint32) << (2 * i)
        keep |= ((word >> 16) >= threshold).astype(np.uint32) << (2 * i + 1)
    return keep


def _unpack_bits(packed: jax.Array) -> jax.Array:
    """Turn each byte along the last axis into eight booleans, lowest bit first."""
    # Of full rank, for programs that set jax_numpy_rank_promotion to "raise".
    positions = np.arange(8, dtype=np.uint8).reshape((1,) * packed.ndim + (8,))
    bits: jax.Array = ((packed[..., None] >> positions) & 1) != 0
    return bits.reshape(*packed.shape[:-1], 8 * packed.shape[-1])


def _advance(number: _Uint64, steps: jax.Array, stride: int) -> _Uint64:
    """Return number + steps * stride, where `steps` has 32 bits and `stride` up to 64."""
    stride_high, stride_low = map(np.uint32, divmod(stride, 2**32))
    low = number.low + steps * stride_low
    carry = (low < number.low).astype(np.uint32)  # the sum wrapped around
    high = number.high + _high_product(steps, stride_low) + steps * stride_high + carry
    return _Uint64(low, high)


def _high_product(value: jax.Array, factor: np.uint32) -> jax.Array:
    """Return the high 32 bits of a product. JAX 0.10's lax.mulhi fails to compile when sharded."""
    # Long multiplication, in digits of 16 bits so that no partial sum overflows.
    low, high = value & 0xFFFF, value >> 16
    factor_high, factor_low = map(np.uint32, divmod(int(factor), 2**16))
    middle = high * factor_low + ((low * factor_low) >> 16)
    carried = low * factor_high + (middle & 0xFFFF)
    product: jax.Array = high * factor_high + (middle >> 16) + (carried >> 16)
    return product
