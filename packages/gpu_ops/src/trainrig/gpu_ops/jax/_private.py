"""Everything that relies on JAX's unstable API.

No name is looked up at import. One that has moved stops only what uses it, with an error that
names JAX's version.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from .._frameworks import moved_error

Rule = Callable[..., Any]


@contextlib.contextmanager
def _needed_for(tool: str) -> Iterator[None]:
    """Explain a name that the block cannot find. `tool` says what then cannot run."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise moved_error(jax, tool, error) from error


def linear_primitive(name: str, *, eager: Rule, batch: Rule, lower: Rule) -> Any:
    """Define a primitive of (x, key) that is linear in x and is its own transpose.

    Args:
        eager: `eager(x, key, **params)` computes the result outside `jit`.
        batch: `batch(x, key, x_axis, key_axis, **params)` returns the result and its batch axis.
        lower: `lower(x, key, *, platform, partitioned, **params)` computes the result in JAX
            operations. `platform` is "cpu" or None, for any other. `partitioned` says that the
            compiler may split the arrays over devices.
    """
    with _needed_for("dropout"):
        from jax.extend.core import Primitive

        primitive = Primitive(name)
        primitive.def_impl(eager)
        # The result has x's shape, dtype and sharding.
        primitive.def_abstract_eval(lambda x, key, **params: x)
        _define_derivatives(primitive)
        _define_batching(primitive, batch)
        _define_lowering(primitive, lower, platform=None)
        _define_lowering(primitive, lower, platform="cpu")
    return primitive


def _define_derivatives(primitive: Any) -> None:
    from jax.interpreters import ad

    def jvp(tangent: jax.Array, x: jax.Array, key: jax.Array, **params: Any) -> Any:
        return primitive.bind(tangent, key, **params)

    def transpose(cotangent: Any, x: Any, key: jax.Array, **params: Any) -> tuple[Any, None]:
        with _needed_for("the gradient of dropout"):
            is_symbolic_zero = isinstance(cotangent, ad.Zero)
        if is_symbolic_zero:
            return cotangent, None
        return primitive.bind(cotangent, key, **params), None

    # In both rules, None stands for the key, which has no derivative.
    ad.defjvp(primitive, jvp, None)
    ad.primitive_transposes[primitive] = transpose


def _define_batching(primitive: Any, batch: Rule) -> None:
    from jax.interpreters import batching

    def batcher(_axis_data: Any, arrays: Any, batch_axes: Any, /, **params: Any) -> Any:
        # JAX calls this kind of rule even where no operand is mapped.
        if all(axis is None for axis in batch_axes):
            return primitive.bind(*arrays, **params), None
        return batch(*arrays, *batch_axes, **params)

    batching.fancy_primitive_batchers[primitive] = batcher


def _define_lowering(primitive: Any, lower: Rule, *, platform: str | None) -> None:
    from jax.interpreters import mlir

    lower_to_mlir = mlir.lower_fun(lower, multiple_results=False)

    def lowering(context: Any, *arrays: Any, **params: Any) -> Any:
        partitioned = _is_partitioned(context)
        return lower_to_mlir(context, *arrays, platform=platform, partitioned=partitioned, **params)

    mlir.register_lowering(primitive, lowering, platform=platform)


def _is_partitioned(context: Any) -> bool:
    """Return whether the compiler may split the arrays of the operation being lowered.

    Inside `shard_map` over all of a mesh's axes it may not, however many devices there are: each
    shard is an array of its own.
    """
    from jax.interpreters import mlir

    with _needed_for("dropout"):
        axes = context.module_context.axis_context
        inside_shard_map = isinstance(axes, mlir.SPMDAxisContext)
        if not inside_shard_map:
            return bool(axes.num_devices > 1)
        for name, size in axes.mesh.shape.items():
            if size > 1 and name not in axes.manual_axes:
                return True
        return False


def vary_like(x: jax.Array, other: jax.Array) -> jax.Array:
    """Inside shard_map, mark `x` as differing between devices wherever `other` does.

    Say every device has the same `x` and an offset of its own. The results differ, and since the
    primitive gives its result x's type, that type has to say so.
    """
    # Every eager call comes this way, and unlike `_needed_for`, a `try` block costs it nothing.
    try:
        own_axes = jax.typeof(x).manual_axis_type.varying
        missing_axes = jax.typeof(other).manual_axis_type.varying - own_axes
    except AttributeError as error:
        raise moved_error(jax, "dropout", error) from error
    if not missing_axes:
        return x
    with _needed_for("dropout inside shard_map"):
        varying: jax.Array = jax.lax.pcast(x, tuple(missing_axes), to="varying")
    return varying
