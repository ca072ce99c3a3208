"""The kernel in plain JAX, on 32-bit integers, for every platform.

Each value is an elementwise function of its position, so a sharded array needs no communication.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _rule

Words = tuple[jax.Array, jax.Array, jax.Array, jax.Array]
Wide = tuple[jax.Array, jax.Array]  # the low and high halves of a 64-bit number

_MULTIPLIERS = np.uint32(0xD2511F53), np.uint32(0xCD9E8D57)
_KEY_STEPS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)


def _high_product(value: jax.Array, factor: np.uint32) -> jax.Array:
    """Return the high 32 bits of a product. JAX 0.10's lax.mulhi fails to compile when sharded."""
    low, high = value & 0xFFFF, value >> 16
    factor_high, factor_low = map(np.uint32, divmod(int(factor), 65536))
    middle = high * factor_low + (low * factor_low >> 16)
    carried = low * factor_high + (middle & 0xFFFF)
    product: jax.Array = high * factor_high + (middle >> 16) + (carried >> 16)
    return product


def _advance(number: Wide, steps: jax.Array, stride: int) -> Wide:
    """Return number + steps * stride."""
    low, high = np.uint32(stride % 2**32), np.uint32(stride >> 32)
    total = number[0] + steps * low
    carry = (total < number[0]).astype(np.uint32)
    return total, number[1] + _high_product(steps, low) + steps * high + carry


def _keep_byte(seed: Wide, unit: Wide, threshold: int, unroll: bool) -> jax.Array:
    """Return the eight keep bits of the block that holds each unit."""

    def one_round(i: jax.Array, words: Words) -> Words:
        count = jnp.asarray(i).astype(np.uint32)
        return (
            _high_product(words[2], _MULTIPLIERS[1]) ^ words[1] ^ (seed[0] + count * _KEY_STEPS[0]),
            words[2] * _MULTIPLIERS[1],
            _high_product(words[0], _MULTIPLIERS[0]) ^ words[3] ^ (seed[1] + count * _KEY_STEPS[1]),
            words[0] * _MULTIPLIERS[0],
        )

    low, high = unit[0] >> 3 | unit[1] << 29, unit[1] >> 3
    keep = zero = jnp.zeros_like(low)
    words = lax.fori_loop(0, 10, one_round, (low, high, zero, zero), unroll=unroll)
    for i, word in enumerate(words):
        keep |= ((word & 0xFFFF) >= threshold).astype(np.uint32) << 2 * i
        keep |= ((word >> 16) >= threshold).astype(np.uint32) << 2 * i + 1
    return keep


def _keep(
    key: jax.Array, sizes: tuple[int, ...], threshold: int, aligned: bool, unroll: bool
) -> jax.Array:
    """Return the mask of row-major units of shape `sizes`, after the key's batch axes."""
    # Each row is drawn in groups of eight units. Short rows are joined so that little goes unused.
    outer = len(sizes)
    while outer and (outer == len(sizes) or math.prod(sizes[outer:]) < 32):
        outer -= 1
    width = math.prod(sizes[outer:])
    grid = (*sizes[:outer], -(-width // 8))
    strides = (*(math.prod(sizes[axis + 1 :]) for axis in range(outer)), 8)

    batch = key.shape[:-1]
    words = [key[..., i].reshape(batch + (1,) * len(grid)) for i in range(4)]
    seed, unit = (words[0], words[1]), (words[2], words[3])
    for axis, stride in enumerate(strides):
        unit = _advance(
            unit, lax.broadcasted_iota(np.uint32, batch + grid, len(batch) + axis), stride
        )
    bits = _keep_byte(seed, unit, threshold, unroll)
    if not aligned or (outer and width % 8):  # a group may span two blocks
        bits |= _keep_byte(seed, _advance(unit, jnp.uint32(1), 8), threshold, unroll) << 8
        bits >>= unit[0] & 7
    # Without the barrier, XLA may fuse Philox into the next step and repeat it for every element.
    packed = lax.optimization_barrier(bits.astype(np.uint8))
    keep = (
        packed[..., None] >> np.arange(8, dtype=np.uint8).reshape(*[1] * packed.ndim, 8) & 1
    ) != 0
    rows: jax.Array = keep.reshape(*packed.shape[:-1], 8 * grid[-1])
    return rows[..., :width].reshape(batch + sizes)


def dropout(
    x: jax.Array, key: jax.Array, *, p: float, axes: tuple[int, ...], aligned: bool, unroll: bool
) -> jax.Array:
    """Compute the primitive. XLA's CPU compiler is far slower with the rounds unrolled."""
    keep = _keep(key, tuple(x.shape[axis] for axis in axes), _rule.threshold(p), aligned, unroll)
    keep = lax.broadcast_in_dim(keep, x.shape, (*range(key.ndim - 1), *axes))
    wide = np.float64 if x.dtype == np.float64 else np.float32
    return jnp.where(keep, (x.astype(wide) * wide(_rule.scale(p))).astype(x.dtype), 0)
