"""The dropout primitive: the C kernel on one CPU device, and plain JAX elsewhere.

Its operands are `x` and a uint32 `key`, whose last axis holds the seed and the offset, low halves
first. Any other axes of the key are x's leading ones: `vmap` over seeds adds them, and each index
along them has a mask of its own. The parameters are:

- `p`, the probability of dropping;
- `axes`, over which the units are row-major;
- `aligned`, a promise that the offset is a multiple of 8.
"""

import functools
import struct
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _cpu, _rule
from . import _private, _pure

# The name under which XLA knows the C kernel. Compiled programs store it, so a change in what
# `_call_c_kernel` passes needs a new one.
_TARGET = "trainrig_dropout_v1"

# MAX_RANK in csrc/job.h.
_MAX_C_RANK = 64


def bind(x: jax.Array, key: jax.Array, **params: Any) -> jax.Array:
    """Apply the primitive."""
    out: jax.Array = _primitive().bind(_private.vary_like(x, key), key, **params)
    return out


@functools.cache
def _primitive() -> Any:
    """Define the primitive at its first use, so that a change in JAX cannot break the import."""
    return _private.linear_primitive("seeded_dropout", eager=_eager, batch=_batch, lower=_lower)


_compiled = jax.jit(bind, static_argnames=("p", "axes", "aligned"))


def _eager(x: jax.Array, key: jax.Array, **params: Any) -> Any:
    """Run the primitive outside `jit`, by compiling it alone."""
    # Under jax.disable_jit, the compiled function would only call this one again.
    with jax.disable_jit(disable=False):
        return _compiled(x, key, **params)


def _batch(
    x: jax.Array,
    key: jax.Array,
    x_axis: int | None,
    key_axis: int | None,
    *,
    axes: tuple[int, ...],
    **params: Any,
) -> tuple[jax.Array, int]:
    """Apply the primitive under `vmap`, and return the result with its batch axis.

    `x_axis` and `key_axis` are the operands' batch axes. One of them may be None.
    """
    if key_axis is None:
        # All examples share a mask. Their axis goes after those that x has in common with the key,
        # and as it is not among `axes`, a step along it does not move the unit.
        batch_axis = key.ndim - 1
    else:
        batch_axis = 0
        key = jnp.moveaxis(key, key_axis, 0)

    if x_axis is None:
        x = jnp.broadcast_to(x, (key.shape[0], *x.shape))
    else:
        x = jnp.moveaxis(x, x_axis, batch_axis)
    shifted_axes = tuple(axis + 1 for axis in axes)
    return bind(x, key, axes=shifted_axes, **params), batch_axis


def _lower(
    x: jax.Array,
    key: jax.Array,
    *,
    platform: str | None,
    partitioned: bool,
    p: float,
    axes: tuple[int, ...],
    aligned: bool,
) -> jax.Array:
    """Choose a kernel, once the compiler knows the platform and the devices."""
    if platform != "cpu":
        return _pure.dropout(x, key, p=p, axes=axes, aligned=aligned, unroll=True)

    _cpu.warn_if_fallback()
    # XLA cannot split a foreign call, and would gather a sharded array onto every device for it.
    if _cpu.is_native() and not partitioned and x.ndim <= _MAX_C_RANK:
        return _call_c_kernel(x, key, p=p, axes=axes)
    # XLA's CPU compiler is far slower with Philox's rounds unrolled.
    return _pure.dropout(x, key, p=p, axes=axes, aligned=aligned, unroll=False)


def _call_c_kernel(x: jax.Array, key: jax.Array, *, p: float, axes: tuple[int, ...]) -> jax.Array:
    # csrc/xla.c reads this third operand as its `Settings`, followed by the unit strides.
    settings = struct.pack(
        f"qqd{x.ndim}q",
        _rule.DTYPES.index(x.dtype.name),
        _rule.threshold(p),
        _rule.scale(p),
        *_rule.unit_strides(x.shape, axes),
    )
    call = jax.ffi.ffi_call(_TARGET, result_shape_dtypes=x)
    out: jax.Array = call(x, key, np.frombuffer(settings, np.uint8))
    return out


if _cpu.is_native():
    jax.ffi.register_ffi_target(_TARGET, _cpu.xla_handler(), platform="cpu")
