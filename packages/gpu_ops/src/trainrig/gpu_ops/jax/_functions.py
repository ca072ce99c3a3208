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
    x = _floats(x)
    return _drop(x, _channel_axes(x, channel_axis, spatial=1), p, seed, offset)


def dropout2d(
    x: ArrayLike, p: float, *, seed: Integer, offset: Integer = 0, channel_axis: int = 1
) -> jax.Array:
    """As `dropout`, for whole channels of NCHW, or of NHWC with `channel_axis=-1`.

    Both layouts drop the same channels, and `offset` counts channels.

    >>> dropout2d(jnp.ones((1, 5, 5, 4)), 0.5, seed=0, channel_axis=-1).max(axis=(1, 2))
    Array([[2., 0., 2., 2.]], dtype=float32)
    """
    x = _floats(x)
    return _drop(x, _channel_axes(x, channel_axis, spatial=2), p, seed, offset)


def dropout3d(
    x: ArrayLike, p: float, *, seed: Integer, offset: Integer = 0, channel_axis: int = 1
) -> jax.Array:
    """As `dropout`, for whole channels of NCDHW, or of NDHWC with `channel_axis=-1`."""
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
    """Return `residual + dropout(x + bias)`. Fusing the additions is left to XLA."""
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
