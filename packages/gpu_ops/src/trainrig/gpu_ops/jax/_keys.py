"""Packs a seed and an offset into the primitive's key: four uint32 words, low halves first.

Numbers that are known stay in NumPy, so that they add no operations to a traced program.

>>> join(seed_halves(2**32 + 7), halves(3, "offset"))
array([7, 1, 3, 0], dtype=uint32)
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _checks

# The low and the high half of a 64-bit number, as a NumPy or JAX array of two uint32.
Halves = Any


def halves(value: Any, name: str) -> Halves:
    """Split an integer. A traced one cannot be checked, and wraps around 2**64 if negative."""
    if not isinstance(value, jax.core.Tracer):
        high, low = divmod(_checks.uint64(value, name), 2**32)
        return np.array([low, high], np.uint32)

    if value.shape or not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{name} must be one integer, got {value.dtype} of shape {value.shape}")
    traced = jnp.asarray(value)
    # A narrower integer has its sign extended, so that -1 is 2**64 - 1 in every dtype.
    is_64_bit = traced.dtype.itemsize == 8
    high_half = traced >> 32 if is_64_bit else -(traced < 0).astype(np.int32)
    return jnp.stack([traced.astype(np.uint32), high_half.astype(np.uint32)])


def seed_halves(seed: Any) -> Halves:
    """Split a seed, which is an integer or one of JAX's random keys.

    `jax.random.key(7)` holds the words [0, 7], high half first. Reversed, they are the seed 7.
    """
    dtype = getattr(seed, "dtype", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return _typed_key_halves(seed)
    if dtype == np.uint32 and seed.shape == (2,):  # from jax.random.PRNGKey
        return seed[::-1]
    if getattr(seed, "ndim", 0) != 0:
        raise TypeError(
            f"seed must be one integer or one key, got {dtype} of shape {seed.shape}; "
            "turn raw key data into a key with jax.random.wrap_key_data"
        )
    return halves(seed, "seed")


def _typed_key_halves(key: jax.Array) -> Halves:
    if key.shape:
        raise ValueError(f"seed must be one key, got shape {key.shape}; vmap over the others")
    words = jax.random.key_data(key)
    if words.shape == (2,):
        return words[::-1]
    # Another generator's key, such as rbg's four words, is no 64-bit number. It draws one.
    return jax.random.bits(key, (2,), np.uint32)


def join(seed: Halves, offset: Halves) -> Any:
    """Return the key for a seed and an offset."""
    if isinstance(seed, np.ndarray) and isinstance(offset, np.ndarray):
        return np.concatenate([seed, offset])
    # Under vmap, JAX 0.10 cannot join a sharded array to a constant. This zero is mapped and
    # sharded wherever either part is, and passes that on to both.
    zero = seed & offset & 0
    return jnp.concatenate([seed | zero, offset | zero])
