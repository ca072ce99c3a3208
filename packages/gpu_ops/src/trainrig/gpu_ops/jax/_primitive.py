"""The dropout primitive: the C kernel on one CPU device, and plain JAX elsewhere.

Its operands are `x` and a uint32 `key`, whose last axis holds the seed and the offset, low halves
first. Any other axes of the key are x's leading ones. The units are row-major over `axes`, and
`aligned` promises an offset that is a multiple of 8.
"""

import struct
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _cpu, _rule
from . import _private, _pure

_TARGET = "trainrig_dropout_v1"
_MAX_RANK = 64


def bind(x: jax.Array, key: jax.Array, **params: Any) -> jax.Array:
    out: jax.Array = _primitive.bind(_private.vary_like(x, key), key, **params)
    return out


_compiled = jax.jit(bind, static_argnames=("p", "axes", "aligned"))


def _eager(x: jax.Array, key: jax.Array, **params: Any) -> Any:
    # Under jax.disable_jit, the compiled function would only call this one again.
    with jax.disable_jit(False):
        return _compiled(x, key, **params)


def kernel(x: jax.Array) -> str:
    if isinstance(x, jax.core.Tracer):
        raise TypeError("a traced array has no device yet; call kernel outside jit")
    devices = x.devices()
    native = _cpu.name != "numpy" and [device.platform for device in devices] == ["cpu"]
    return _cpu.name if native else "jax"


def _batch(
    x: jax.Array,
    key: jax.Array,
    x_axis: int | None,
    key_axis: int | None,
    *,
    axes: tuple[int, ...],
    **params: Any,
) -> tuple[jax.Array, int]:
    # With one key for all examples, the new axis goes after the key's and does not move the unit.
    place = key.ndim - 1 if key_axis is None else 0
    if key_axis is not None:
        key = jnp.moveaxis(key, key_axis, 0)
    if x_axis is None:
        x = jnp.broadcast_to(x, (key.shape[0], *x.shape))
    else:
        x = jnp.moveaxis(x, x_axis, place)
    return bind(x, key, axes=tuple(axis + 1 for axis in axes), **params), place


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
    on_cpu = platform == "cpu"
    if on_cpu:
        _cpu.warn_if_fallback()
    # XLA cannot split a foreign call, and would gather a sharded array onto every device for it.
    if not on_cpu or partitioned or _cpu.name == "numpy" or x.ndim > _MAX_RANK:
        return _pure.dropout(x, key, p=p, axes=axes, aligned=aligned, unroll=not on_cpu)
    settings = struct.pack(
        f"qqd{x.ndim}q",
        _rule.DTYPES.index(x.dtype.name),
        _rule.threshold(p),
        _rule.scale(p),
        *_rule.unit_strides(x.shape, axes),
    )
    call = jax.ffi.ffi_call(_TARGET, x)
    out: jax.Array = call(x, key, np.frombuffer(settings, np.uint8))
    return out


_primitive = _private.linear_primitive(
    "seeded_dropout",
    eager=_eager,
    batch=_batch,
    lower=_lower,
)

if _cpu.name != "numpy":
    from .. import _native

    _handler = _native.xla_handler(_cpu.native_kernels.index(_cpu.name), _cpu.threads())
    jax.ffi.register_ffi_target(_TARGET, _handler, platform="cpu")
