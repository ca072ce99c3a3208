"""Enqueuing as a JAX primitive, which is every use of JAX's private API.

The primitive has an effect and no result. Its rules keep it exactly once through each of JAX's
transformations, on the primal values. Compiled, it becomes an ordered host callback.

What every enqueue needs is imported here, and `support` reports a failure of that. What only host
callbacks or differentiated scans need is looked up when one of those is met.
"""

import functools
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import effects
from jax._src.core import trace_state_clean
from jax._src.dispatch import runtime_tokens
from jax._src.interpreters import ad, batching, mlir, partial_eval
from jax.extend import source_info_util
from jax.extend.core import Primitive, Var, jaxprs_in_params
from jax.extend.core.primitives import scan_p

from ..._core import arrays, delivery, frameworks, stack
from ..._core.frameworks import JAX
from ..._core.routes import Route
from ..._core.stack import Functions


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
_PLACEHOLDER = np.False_


def try_enqueue(route: Route, leaves: Sequence[Any]) -> bool:
    """Enqueue through the transformation that is under way; return False if there is none."""
    if trace_state_clean():
        # Compiled calls return before they finish, and their entries belong before this one.
        if route.sink.buffer is not None:
            route.sink.buffer.pull("jax")
        return False
    outfeed_p.bind(_PLACEHOLDER, *map(_as_array, leaves), route=route)
    return True


def _as_array(leaf: Any) -> Any:
    try:
        array = jnp.asarray(leaf)
    except (TypeError, ValueError) as error:
        raise arrays.not_an_array(leaf) from error
    if jnp.issubdtype(array.dtype, jax.dtypes.extended):  # such as a random key
        raise arrays.not_an_array(leaf)
    return array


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


# Running and compiling


def _run_eagerly(_placeholder: Any, *leaves: Any, route: Route) -> list[Any]:
    """Deliver at once, as under `grad` or `vmap` with no `jit` around them."""
    delivery.deliver(route, [jnp.asarray(leaf) for leaf in leaves])
    return []


def _lower_to_callback(ctx: Any, *operands: Any, route: Route) -> list[Any]:
    """Compile an enqueue that no step returns as a host callback, in order with the others."""
    buffer = route.sink.require_buffer()
    require = functools.partial(JAX.require, tool="enqueue through a host callback")
    sharding_context = require("jax._src.sharding_impls:ShardingContext")
    emit_callback = require("jax._src.callback:emit_python_callback")
    callback_sharding = require("jax._src.callback:_callback_op_sharding")
    token_set = require("jax._src.interpreters.mlir:TokenSet")

    axes = ctx.module_context.axis_context
    if not isinstance(axes, sharding_context):
        raise arrays.in_a_map("shard_map or pmap")  # the devices have no order among them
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


# Partial evaluation splits a program into a "known" part, which runs first, and an "unknown" rest.
# Differentiation uses it to part the forward pass from the backward one, and there an enqueue
# belongs in the known part. A scan also uses it to hoist, and there an enqueue must stay behind.


def _split(trace: Any, *tracers: Any, route: Route) -> Any:
    """Place an enqueue as JAX would place any operation, unless that hoists it."""
    if _hoisting(route):
        tracers = tuple(map(trace.instantiate_const, tracers))  # makes them count as unknown
    return trace.default_process_primitive(outfeed_p, tracers, {"route": route})


def _split_under_remat(_saveable: Any, unknown: Any, instantiated: Any, eqn: Any) -> Any:
    """Place an enqueue in one part only, where `jax.checkpoint` would repeat it in both.

    The result is the equation for the known part and that for the unknown part, two lists about
    results (there are none), and the variables that the unknown part needs to be handed.
    """
    if not any(unknown) and not _hoisting(eqn.params["route"]):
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
partial_eval.custom_partial_eval_rules[outfeed_p] = _split
partial_eval.partial_eval_jaxpr_custom_rules[outfeed_p] = _split_under_remat


# Hoisting

# The route of the enqueues that `_scans_keep_enqueues` traces. They are never run.
_SELF_CHECK = cast(Route, "self-check")


def _hoisting(route: Route) -> bool:
    """Whether a scan is looking for work to move out of its loop.

    Under `grad`, JAX 0.10 moves whatever does not depend on the loop out of it, effects included
    (jax-ml/jax#16637): `enqueue(7)` in a scan of 5 steps would give one entry. JAX 0.12 does not.

    So the functions that hoist may be absent because JAX has no need of them, or because they have
    moved. A self-check tells which, the first time that a scan with an enqueue is differentiated.
    """
    linearizations = JAX.require(
        "jax._src.interpreters.ad:primitive_linearizations", tool="enqueue under differentiation"
    )
    remat_rule = partial_eval.partial_eval_jaxpr_custom_rules.get(scan_p)
    scan_rules = Functions.of(
        remat_rule,
        partial_eval.custom_partial_eval_rules.get(scan_p),
        linearizations.get(scan_p),
    )
    if route is not _SELF_CHECK and scan_rules.running() and not _scans_keep_enqueues():
        reason = "differentiating a scan moves an enqueue out of the loop"
        raise JAX.unsupported(reason, tool="enqueue in a differentiated scan")

    hoist = Functions.of(frameworks.lookup("jax._src.lax.control_flow.loops:_scan_known_hoisting"))
    remat = Functions.of(remat_rule)
    split = Functions.of(getattr(partial_eval, "partial_eval_jaxpr_nounits", None))
    self_check = Functions.of(_scans_keep_enqueues)
    for callee, caller in itertools.pairwise(stack.frames()):
        if caller in self_check:  # the frames beyond it are busy with the user's scan
            break
        if caller in hoist:
            return True
        # The rule for `jax.checkpoint` splits twice, and only its direct call of `split` hoists.
        if caller in remat and callee in split:
            return True
    return False


@functools.cache
def _scans_keep_enqueues() -> bool:
    """Trace the gradients of a scan that enqueues a constant, and see where the enqueue ends up."""

    # The constant is an argument, since `jax.ensure_compile_time_eval` would run a literal's
    # enqueue at once.
    def loop(start: Any, constant: Any) -> Any:
        def body(carry: Any, _: None) -> tuple[Any, None]:
            outfeed_p.bind(constant, route=_SELF_CHECK)
            return jax.lax.sin(carry), None

        return jax.lax.scan(body, start, length=2)[0]

    for function in (loop, jax.checkpoint(loop)):
        # With jit disabled, the scan would be unrolled. The leak checker objects to a constant.
        with jax.disable_jit(disable=False), jax.check_tracer_leaks(new_val=False):
            traced = jax.make_jaxpr(jax.grad(function))(1.0, _PLACEHOLDER)
        in_the_loop = [scan_p in enclosing for _, enclosing in find_enqueues(traced.jaxpr)]
        if not in_the_loop or not all(in_the_loop):
            return False
    return True


# Reading and replaying a jaxpr


def find_enqueues(
    jaxpr: Any, enclosing: tuple[Any, ...] = ()
) -> Iterator[tuple[Route, tuple[Any, ...]]]:
    """Yield the route of each enqueue at any depth, with the primitives that enclose it."""
    for eqn in jaxpr.eqns:
        if eqn.primitive is outfeed_p:
            yield eqn.params["route"], enclosing
        elif EFFECT in eqn.effects:
            for inner in jaxprs_in_params(eqn.params):
                yield from find_enqueues(inner, (*enclosing, eqn.primitive))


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
