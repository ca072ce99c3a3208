"""The functions on JAX arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .. import _rule
from . import _primitive

Integer = int | jax.Array


def dropout(x: ArrayLike, p: float, *, seed: Integer, offset: Integer = 0) -> jax.Array:
    """Zero each element with probability `p`, and multiply the others by 1 / (1 - p).

    `seed` is an integer below 2**64 or a JAX key; `jax.random.key(7)` means the seed 7. `offset` is
    the number of the first element. Both may be traced, but `p` may not. Under `vmap`, examples
    share a mask unless the seed or the offset is mapped too.

    >>> dropout(jnp.ones(8), 0.5, seed=jax.random.key(0))
    Array([2., 0., 2., 2., 2., 2., 2., 2.], dtype=float32)
    """
    x = _floats(x)
    return _drop(x, tuple(range(x.ndim)), p, seed, offset)


def dropout1d(
    x: ArrayLike, p: float, *, seed: Integer, offset: Integer = 0, channel_axis: int = 1
) -> jax.Array:
    """As `dropout`, for whole channels of (N, C, L), or of (N, L, C) with `channel_axis=-1`."""
    return _drop_channels(_floats(x), 1, channel_axis, p, seed, offset)


def dropout2d(
    x: ArrayLike, p: float, *, seed: Integer, offset: Integer = 0, channel_axis: int = 1
) -> jax.Array:
    """As `dropout`, for whole channels of NCHW, or of NHWC with `channel_axis=-1`.

    Both layouts drop the same channels, and `offset` counts channels.

    >>> dropout2d(jnp.ones((1, 5, 5, 4)), 0.5, seed=0, channel_axis=-1).max(axis=(1, 2))
    Array([[2., 0., 2., 2.]], dtype=float32)
    """
    return _drop_channels(_floats(x), 2, channel_axis, p, seed, offset)


def dropout3d(
    x: ArrayLike, p: float, *, seed: Integer, offset: Integer = 0, channel_axis: int = 1
) -> jax.Array:
    """As `dropout`, for whole channels of NCDHW, or of NDHWC with `channel_axis=-1`."""
    return _drop_channels(_floats(x), 3, channel_axis, p, seed, offset)


def drop_path(x: ArrayLike, p: float, *, seed: Integer, offset: Integer = 0) -> jax.Array:
    """As `dropout`, for whole samples of (N, ...); `offset` counts samples."""
    x = _floats(x)
    _rule.check_has_samples(x.shape)
    return _drop(x, (0,), p, seed, offset)


def dropout_add(
    x: ArrayLike,
    residual: ArrayLike,
    p: float,
    *,
    seed: Integer,
    bias: ArrayLike | None = None,
    offset: Integer = 0,
) -> jax.Array:
    """Return `residual + dropout(x + bias)`. Fusing the additions is left to XLA."""
    x, residual = _floats(x), _floats(residual)
    _rule.check_broadcasts("residual", residual.shape, x.shape)
    if bias is not None:
        bias = _floats(bias)
        _rule.check_broadcasts("bias", bias.shape, x.shape)
        x = x + jax.lax.broadcast_to_rank(bias, x.ndim)
    residual = jax.lax.broadcast_to_rank(residual, x.ndim)
    return residual + dropout(x, p, seed=seed, offset=offset)


def _floats(x: ArrayLike) -> jax.Array:
    array = jnp.asarray(x)
    if array.dtype.name not in _rule.DTYPES:
        raise _rule.dtype_error(array.dtype)
    return array


def _drop_channels(
    x: jax.Array, spatial: int, channel_axis: int, p: float, seed: Integer, offset: Integer
) -> jax.Array:
    _rule.check_channel_rank(x.shape, spatial)
    if not isinstance(channel_axis, int | np.integer) or not 0 < abs(channel_axis) < x.ndim:
        raise ValueError(
            f"channel_axis must be an axis of shape {x.shape} other than the batch's, got "
            f"{channel_axis}; pass 1 for channels first or -1 for channels last"
        )
    return _drop(x, (0, channel_axis % x.ndim), p, seed, offset)


def _drop(x: jax.Array, axes: tuple[int, ...], p: Any, seed: Any, offset: Any) -> jax.Array:
    if isinstance(p, jax.core.Tracer):
        raise TypeError("p is traced, but must be known when compiling; list it in static_argnames")
    p = _rule.check_probability(p)
    aligned = False
    if not isinstance(offset, jax.core.Tracer):
        offset = _rule.check_offset(offset, x.shape, axes)
        aligned = offset % 8 == 0
    parts = _seed_halves(seed), _halves(offset, "offset")
    if not p:
        return x
    key: Any
    if all(isinstance(part, np.ndarray) for part in parts):
        key = np.concatenate(parts)
    else:
        # Mapped alike first: under vmap, JAX 0.10 cannot join a sharded array to a constant.
        zero = parts[0] & parts[1] & 0
        key = jnp.concatenate([part | zero for part in parts])
    return _primitive.bind(x, key, p=p, axes=axes, aligned=aligned)


def _halves(value: Any, name: str) -> Any:
    """Return a 64-bit integer as two uint32, low half first. A traced negative one wraps around."""
    if not isinstance(value, jax.core.Tracer):
        return np.array(divmod(_rule.check_uint64(value, name), 2**32)[::-1], np.uint32)
    if value.shape or not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{name} must be one integer, got {value.dtype} of shape {value.shape}")
    value = jnp.asarray(value)
    high = value >> 32 if value.dtype.itemsize == 8 else -(value < 0).astype(np.int32)
    return jnp.stack([value.astype(np.uint32), high.astype(np.uint32)])


def _seed_halves(seed: Any) -> Any:
    dtype = getattr(seed, "dtype", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key):
        if seed.shape:
            raise ValueError(f"seed must be one key, got shape {seed.shape}; vmap over the others")
        data = jax.random.key_data(seed)
        return data[::-1] if data.shape == (2,) else jax.random.bits(seed, (2,), np.uint32)
    if dtype == np.uint32 and seed.shape == (2,):  # from jax.random.PRNGKey
        return seed[::-1]
    if getattr(seed, "ndim", 0):
        raise TypeError(
            f"seed must be one integer or one key, got {dtype} of shape {seed.shape}; "
            "turn raw key data into a key with jax.random.wrap_key_data"
        )
    return _halves(seed, "seed")
