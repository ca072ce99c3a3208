"""Enqueuing as a JAX primitive. With `nesting_private`, this is every use of JAX's private API.

The primitive has an effect and no result. Its rules keep it exactly once through each of JAX's
transformations, on the primal values. Compiled, it becomes an ordered host callback.

What every enqueue needs is imported here, and `support` reports a failure of that. What only host
callbacks need is looked up when one is met.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import effects
from jax._src.core import trace_state_clean
from jax._src.dispatch import runtime_tokens
from jax._src.interpreters import ad, batching, mlir, partial_eval
from jax.extend import source_info_util
from jax.extend.core import Primitive, Var, primitives

from ..._core import arrays, delivery, frameworks, stack
from ..._core.frameworks import JAX
from ..._core.routes import Route


class _OutfeedEffect(effects.Effect):
    """Marks an enqueue as something that JAX must neither drop nor reorder."""

    def __str__(self) -> str:
        return "Outfeed"


EFFECT = _OutfeedEffect()

# JAX refuses an effect wherever it has not been declared to be allowed.
for _allowed in (
    effects.ordered_effects,
    effects.shardable_ordered_effects,
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.remat_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.partial_eval_kept_effects,
):
    _allowed.add_type(_OutfeedEffect)

# Its operands are a placeholder and then the entry's leaves, and its one parameter is the route.
# The placeholder is there because JAX's rules assume at least one operand.
outfeed_p = Primitive("outfeed")
outfeed_p.multiple_results = True
PLACEHOLDER = np.False_

_HOST_CALLBACK = "enqueue through a host callback"


def try_enqueue(route: Route, leaves: Sequence[Any]) -> bool:
    """Enqueue through the transformation that is under way; return False if there is none."""
    if trace_state_clean():
        # Compiled calls return before they finish, and their entries belong before this one.
        if route.sink.buffer is not None:
            _wait_for_main_thread()
            route.sink.buffer.pull("jax")
        return False
    outfeed_p.bind(PLACEHOLDER, *map(_as_array, leaves), route=route)
    return True


def _as_array(leaf: Any) -> Any:
    try:
        array = jnp.asarray(leaf)
    except (TypeError, ValueError) as error:
        raise arrays.not_an_array(leaf) from error
    if jnp.issubdtype(array.dtype, jax.dtypes.extended):  # such as a random key
        raise arrays.not_an_array(leaf)
    return array


# The order of host callbacks

# The token of the main thread's latest call that enqueues, for other threads to wait on.
_main_thread_token: Any = None


def wait() -> None:
    """Wait for the host callbacks of everything that this thread has started."""
    # JAX orders the calls that have an effect by passing a token from each one to the next.
    token = runtime_tokens.current_tokens.get(EFFECT)
    if token is None:
        return
    try:
        token.block_until_ready()
    except jax.errors.JaxRuntimeError as error:
        # JAX would chain every later call to the failed one, and fail those too.
        runtime_tokens.clear()
        last_line = str(error).strip().rpartition("\n")[2]
        message = f"a compiled function stopped before its last enqueue: {last_line}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _wait_for_main_thread() -> None:
    """In another thread of the user's, wait for the entries that the main thread has on the way."""
    # XLA's own threads run the user's callbacks, which may be part of the very call in question.
    if threading.current_thread() is threading.main_thread() or stack.in_a_frameworks_thread():
        return
    if _main_thread_token is not None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # the main thread reports that
            _main_thread_token.block_until_ready()


@functools.cache
def _order_across_threads() -> None:
    """Extend JAX's ordering of our effect from one thread to all.

    Each thread has tokens of its own, which no other can wait on. So outside the main thread, a
    call that enqueues starts after the main thread's, and returns only once its entries are in.
    """
    tokens = "jax._src.dispatch:RuntimeTokenSet"
    require = functools.partial(JAX.require, tool=_HOST_CALLBACK)
    before_call = require(f"{tokens}.get_token_input")
    after_call = require(f"{tokens}.set_token_result")

    def get_token_input(self: Any, effect: Any, *args: Any) -> Any:
        if effect is EFFECT:
            _wait_for_main_thread()
        return before_call(self, effect, *args)

    def set_token_result(self: Any, effect: Any, token: Any) -> None:
        global _main_thread_token
        after_call(self, effect, token)
        if effect is not EFFECT:
            return
        if threading.current_thread() is threading.main_thread():
            _main_thread_token = token
        else:
            wait()

    require(tokens).get_token_input = get_token_input
    require(tokens).set_token_result = set_token_result


# Running and compiling


def _run_eagerly(_placeholder: Any, *leaves: Any, route: Route) -> list[Any]:
    """Deliver at once, as under `grad` or `vmap` with no `jit` around them."""
    delivery.deliver(route, [jnp.asarray(leaf) for leaf in leaves])
    return []


def _lower_to_callback(ctx: Any, *operands: Any, route: Route) -> list[Any]:
    """Compile an enqueue that no step returns as a host callback, in order with the others."""
    buffer = route.sink.require_buffer()
    require = functools.partial(JAX.require, tool=_HOST_CALLBACK)
    sharding_context = require("jax._src.sharding_impls:ShardingContext")
    emit_callback = require("jax._src.callback:emit_python_callback")
    callback_sharding = require("jax._src.callback:_callback_op_sharding")
    token_set = require("jax._src.interpreters.mlir:TokenSet")

    axes = ctx.module_context.axis_context
    if not isinstance(axes, sharding_context):
        raise NotImplementedError(  # the devices have no order among them
            "cannot enqueue inside shard_map or pmap; wrap the function in collect, or return the "
            "value from the mapped function and enqueue it outside"
        )
    if _spans_hosts(axes):
        raise NotImplementedError(
            "cannot enqueue in a computation over several hosts, as only one of them would get "
            "the entries; wrap the function in collect, which returns them on every host"
        )
    _order_across_threads()
    buffer.add_source("jax", wait)

    def on_host(_placeholder: Any, *leaves: Any) -> tuple[()]:
        delivery.deliver(route, leaves)
        return ()

    _, token, _ = emit_callback(
        ctx,
        on_host,
        ctx.tokens_in.get(EFFECT),
        list(operands),
        ctx.avals_in,
        [],  # the types of its results
        has_side_effect=True,
        returns_token=True,
        # One device makes the call, with the whole of each sharded array.
        sharding=callback_sharding(axes, None, []),
    )
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(token_set({EFFECT: token})))
    return []


def _spans_hosts(axes: Any) -> bool:
    if jax.process_count() == 1 or axes.num_devices == 1:
        return False
    devices = axes.device_assignment  # None where JAX has not settled on them yet
    return devices is None or len({device.process_index for device in devices}) > 1


# Transformations


def _differentiate(primals: Any, _tangents: Any, *, route: Route) -> tuple[list[Any], list[Any]]:
    """Enqueue the primal values, and ignore their tangents."""
    outfeed_p.bind(*primals, route=route)
    return [], []


def _batch(operands: Any, mapped_axes: Any, *, route: Route) -> tuple[list[Any], list[Any]]:
    """Under `vmap`, enqueue once, with the mapped axis first on the arrays that have one."""
    moved = []
    for operand, axis in zip(operands, mapped_axes, strict=True):
        if axis is None:
            moved.append(operand)
        else:
            moved.append(jnp.moveaxis(operand, axis, 0))
    outfeed_p.bind(*moved, route=route)
    return [], []


def _split_under_remat(_saveable: Any, unknown: Any, instantiated: Any, eqn: Any) -> Any:
    """Place an enqueue in one pass only, where `jax.checkpoint` would repeat it in both.

    JAX parts a program into what is "known", the forward pass, and the "unknown" rest. The result
    is the equation for the known part and that for the unknown part, two lists about results
    (there are none), and the variables that the unknown part needs to be handed.
    """
    if not any(unknown):
        return eqn, None, [], [], []
    needed = []
    for operand, is_available in zip(eqn.invars, instantiated, strict=True):
        if isinstance(operand, Var) and not is_available:
            needed.append(operand)
    return None, eqn, [], [], needed


outfeed_p.def_impl(_run_eagerly)
outfeed_p.def_effectful_abstract_eval(lambda *_, route: ([], {EFFECT}))
mlir.register_lowering(outfeed_p, _lower_to_callback, cacheable=False)
ad.primitive_jvps[outfeed_p] = _differentiate
batching.primitive_batchers[outfeed_p] = _batch
partial_eval.partial_eval_jaxpr_custom_rules[outfeed_p] = _split_under_remat


# Reading and replaying a jaxpr


# What `jax.checkpoint` keeps its code in under the flag `jax_remat3`; None if this JAX has no such.
Remat3: Any = frameworks.lookup("jax._src.ad_checkpoint:RematTraced")


def _remat3_of(eqn: Any) -> Any:
    operation = eqn.params.get("_prim")
    if Remat3 is not None and isinstance(operation, Remat3):
        return operation
    return None


def checkpoint_options(eqn: Any) -> dict[str, Any] | None:
    """Return the arguments of `jax.checkpoint` that gave this equation, or None if it did not."""
    if eqn.primitive is primitives.remat_p:
        return {name: eqn.params[name] for name in ("policy", "prevent_cse")}
    if (operation := _remat3_of(eqn)) is not None:
        return {"policy": operation.policy}
    return None


def scan_operand_counts(eqn: Any) -> tuple[int, int]:
    """Return how many of a scan's operands are constants, and how many after those are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    if "ft_in" not in eqn.params:  # which JAX 0.12 has in their place
        raise JAX.lacks("num_consts or ft_in in a scan", tool="collect")
    constants, carry, _ = eqn.params["ft_in"].unpack()
    return len(constants), len(carry)


def mapped_axes(eqn: Any) -> Any:
    """Return the names of the mesh axes that a shard_map maps over."""
    for name in ("newly_manual_axes", "manual_axes"):  # JAX 0.10.0 has the second
        if name in eqn.params:
            return eqn.params[name]
    raise JAX.lacks("newly_manual_axes or manual_axes in a shard_map", tool="collect")


def bodies_of(eqn: Any) -> list[Any]:
    """Return the jaxprs, plain or closed, that an equation runs."""
    if (operation := _remat3_of(eqn)) is not None:
        return [operation.jaxpr]
    bodies = []
    for value in eqn.params.values():
        candidates = value if isinstance(value, (tuple, list)) else [value]
        bodies += [candidate for candidate in candidates if hasattr(candidate, "eqns")]
    return bodies


def find_enqueues(
    eqns: Sequence[Any], enclosing: tuple[Any, ...] = ()
) -> Iterator[tuple[Route, tuple[Any, ...]]]:
    """Yield the route of each enqueue at any depth, with the equations that enclose it."""
    for eqn in eqns:
        if eqn.primitive is outfeed_p:
            yield eqn.params["route"], enclosing
        elif EFFECT in eqn.effects:
            for body in bodies_of(eqn):
                yield from find_enqueues(body.eqns, (*enclosing, eqn))


def replay(eqn: Any, operands: Sequence[Any]) -> Sequence[Any]:
    """Trace one equation again on new operands, and return its results.

    It keeps its source line and its name scopes, which error messages and profiles show.
    """
    primitive = eqn.primitive
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    source = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
    with source, eqn.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(eqn.params))
    if primitive.multiple_results:
        return list(results)
    return [results]
