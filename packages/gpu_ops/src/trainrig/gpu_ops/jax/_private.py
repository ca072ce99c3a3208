"""Everything that relies on JAX's unstable API. tests/test_jax.py runs each use of it."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Rule = Callable[..., Any]


def linear_primitive(name: str, *, eager: Rule, batch: Rule, lower: Rule) -> Primitive:
    """Define a primitive of (x, key) that is linear in x and is its own transpose.

    `batch(x, key, x_axis, key_axis, **params)` returns the result and its batch axis.
    `lower(x, key, *, platform, partitioned, **params)` computes the result in JAX; `partitioned`
    says that the compiler may split the arrays over devices.
    """
    primitive = Primitive(name)
    primitive.def_impl(eager)
    primitive.def_abstract_eval(lambda x, key, **params: x)
    ad.defjvp(primitive, lambda tangent, x, key, **p: primitive.bind(tangent, key, **p), None)

    def transpose(cotangent: Any, x: Any, key: jax.Array, **params: Any) -> tuple[Any, None]:
        is_zero = isinstance(cotangent, ad.Zero)
        return cotangent if is_zero else primitive.bind(cotangent, key, **params), None

    def batcher(_: Any, arrays: Any, mapped: Any, /, **params: Any) -> Any:
        if all(axis is None for axis in mapped):
            return primitive.bind(*arrays, **params), None
        return batch(*arrays, *mapped, **params)

    def lowering_for(platform: str | None) -> Rule:
        def lowering(context: Any, *arrays: Any, **params: Any) -> Any:
            where = {"platform": platform, "partitioned": _is_partitioned(context)}
            return mlir.lower_fun(lower, multiple_results=False)(
                context, *arrays, **where, **params
            )

        return lowering

    ad.primitive_transposes[primitive] = transpose
    batching.fancy_primitive_batchers[primitive] = batcher
    mlir.register_lowering(primitive, lowering_for(None))
    mlir.register_lowering(primitive, lowering_for("cpu"), platform="cpu")
    return primitive


def _is_partitioned(context: Any) -> bool:
    axes = context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):  # inside shard_map
        return any(n > 1 and name not in axes.manual_axes for name, n in axes.mesh.shape.items())
    return bool(axes.num_devices > 1)


def vary_like(x: jax.Array, other: jax.Array) -> jax.Array:
    """Inside shard_map, mark `x` as differing between devices wherever `other` does."""
    missing = jax.typeof(other).manual_axis_type.varying - jax.typeof(x).manual_axis_type.varying
    return jax.lax.pcast(x, tuple(missing), to="varying") if missing else x
