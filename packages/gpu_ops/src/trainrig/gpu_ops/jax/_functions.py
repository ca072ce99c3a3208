"""The functions on JAX arrays.

Each says which axes number its units, and `_drop` does the rest. Pickles name these functions by
this module's path, so they stay here.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .. import _checks, _rule
from . import _keys, _primitive

# A seed or an offset, which may be traced. A seed may also be one of JAX's random keys.
Integer = int | jax.Array


def dropout(x: ArrayLike, p: float, *, seed: Integer, offset: Integer = 0) -> jax.Array:
    """Zero each element with probability `p`, and multiply the others by 1 / (1 - p).

    `seed` and `offset` may be traced, and a traced negative integer wraps around 2**64. Without
    `jax_enable_x64`, JAX keeps only 32 bits of an integer that goes through `jit` or
    `jax.random.key`. Give a larger one as a Python integer that is not traced. A seed may also come
    from `jax.random.wrap_key_data`, given its high and its low half as uint32.

    Args:
        x: An array of float16, bfloat16, float32 or float64.
        p: The probability of dropping, from 0 to 1. It cannot be traced.
        seed: An integer from 0 to 2**64 - 1, or one JAX key. `jax.random.key(7)` is the seed 7.
        offset: The number of the first element. For a shard, the count of elements before it.

    Returns:
        An array with x's shape and dtype.

    Raises:
        TypeError: An argument has another type or dtype, or `p` is traced.
        ValueError: A number is out of range, or `seed` holds several keys.

    Examples:
        >>> dropout(jnp.ones(8), 0.5, seed=jax.random.key(0))
        Array([2., 0., 2., 2., 2., 2., 2., 2.], dtype=float32)
    """
    x = _floats(x)
    return _drop(x, tuple(range(x.ndim)), p, seed, offset)


def dropout1d(
    x: ArrayLike, p: float, *, seed: Integer, offset: Integer = 0, channel_axis: int = 1
) -> jax.Array:
    """As `dropout2d`, for (N, C, L), or for (N, L, C) with `channel_axis=-1`."""
    x = _floats(x)
    return _drop(x, _channel_axes(x, channel_axis, spatial=1), p, seed, offset)


def dropout2d(
    x: ArrayLike, p: float, *, seed: Integer, offset: Integer = 0, channel_axis: int = 1
) -> jax.Array:
    """As `dropout`, for whole channels of NCHW, or of NHWC with `channel_axis=-1`.

    Both layouts drop the same channels, and `offset` counts channels. Any other rank, or a
    `channel_axis` that is the batch's or no axis of `x`, raises `ValueError`.

    Examples:
        >>> dropout2d(jnp.ones((1, 5, 5, 4)), 0.5, seed=0, channel_axis=-1).max(axis=(1, 2))
        Array([[2., 0., 2., 2.]], dtype=float32)
    """
    x = _floats(x)
    return _drop(x, _channel_axes(x, channel_axis, spatial=2), p, seed, offset)


def dropout3d(
    x: ArrayLike, p: float, *, seed: Integer, offset: Integer = 0, channel_axis: int = 1
) -> jax.Array:
    """As `dropout2d`, for NCDHW, or for NDHWC with `channel_axis=-1`."""
    x = _floats(x)
    return _drop(x, _channel_axes(x, channel_axis, spatial=3), p, seed, offset)


def drop_path(x: ArrayLike, p: float, *, seed: Integer, offset: Integer = 0) -> jax.Array:
    """As `dropout`, for whole samples of (N, ...); `offset` counts samples."""
    x = _floats(x)
    _checks.has_samples(x.shape)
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
    """Return `residual + dropout(x + bias)`. Fusing the additions is left to XLA.

    Args:
        x: As in `dropout`.
        residual: An array of floats that broadcasts to x's shape. Mixed dtypes promote as usual.
        p: As in `dropout`.
        seed: As in `dropout`.
        bias: An array like `residual`, or None for no bias.
        offset: As in `dropout`.

    Raises:
        TypeError: As in `dropout`.
        ValueError: As in `dropout`, or `residual` or `bias` does not broadcast.
    """
    x, residual = _floats(x), _floats(residual)
    _checks.broadcasts("residual", residual.shape, x.shape)
    # Ranks are raised explicitly, for programs that set jax_numpy_rank_promotion to "raise".
    if bias is not None:
        bias = _floats(bias)
        _checks.broadcasts("bias", bias.shape, x.shape)
        x = x + jax.lax.broadcast_to_rank(bias, x.ndim)
    residual = jax.lax.broadcast_to_rank(residual, x.ndim)
    return residual + dropout(x, p, seed=seed, offset=offset)


def _floats(x: ArrayLike) -> jax.Array:
    """Return `x` as a JAX array, if it has a dtype that the kernels take."""
    array = jnp.asarray(x)
    if array.dtype.name not in _rule.DTYPES:
        raise _checks.dtype_error(array.dtype)
    return array


def _channel_axes(x: jax.Array, channel_axis: int, *, spatial: int) -> tuple[int, int]:
    """Return the batch axis and the channel axis, which together number the channels of `x`."""
    _checks.channel_rank(x.shape, spatial=spatial)
    if not isinstance(channel_axis, int | np.integer) or not 0 < abs(channel_axis) < x.ndim:
        raise ValueError(
            f"channel_axis must be an axis of shape {x.shape} other than the batch's, got "
            f"{channel_axis}; pass 1 for channels first or -1 for channels last"
        )
    return 0, channel_axis % x.ndim


def _drop(
    x: jax.Array, axes: tuple[int, ...], p: float, seed: Integer, offset: Integer
) -> jax.Array:
    """Check the arguments, and drop units that are row-major over `axes`."""
    if isinstance(p, jax.core.Tracer):
        raise TypeError("p is traced, but must be known when compiling; list it in static_argnames")
    p = _checks.probability(p)

    # An offset that is known to start a block spares the pure kernel half of its draws.
    aligned = False
    if not isinstance(offset, jax.core.Tracer):
        offset = _checks.offset(offset, x.shape, axes)
        aligned = offset % _rule.UNITS_PER_BLOCK == 0

    # These also check, so they come before the return for p = 0.
    seed_halves = _keys.seed_halves(seed)
    offset_halves = _keys.halves(offset, "offset")
    if p == 0:
        return x
    key = _keys.join(seed_halves, offset_halves)
    return _primitive.bind(x, key, p=p, axes=axes, aligned=aligned)
