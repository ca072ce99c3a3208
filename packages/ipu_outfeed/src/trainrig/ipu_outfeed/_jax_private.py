"""Enqueuing as a JAX primitive, which is every use of JAX's private API.

The primitive has an effect and no result, so differentiation keeps it exactly once, on the primal
values. Compiled as it is, it becomes an ordered host callback. `harvest` instead turns it into
an extra result of the function, which is much cheaper.
"""

import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import callback, core, dispatch, effects, sharding_impls, source_info_util
from jax._src.interpreters import ad, batching, mlir, partial_eval

from . import _arrays, _stack, _staging
from ._block import Route


class _OutfeedEffect(effects.Effect):
    def __str__(self) -> str:
        return "Outfeed"


_EFFECT = _OutfeedEffect()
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

# The first operand is a dummy, since JAX's rules assume that there is at least one.
_outfeed = core.Primitive("outfeed")
_outfeed.multiple_results = True


def stage(route: Route, leaves: Sequence[Any]) -> bool:
    """Enqueue through the transformation that is under way; return False if there is none."""
    if core.trace_state_clean():
        if not isinstance(route.sink, str):
            route.sink._pull("jax")  # earlier calls may still be running
        return False
    arrays = []
    for leaf in leaves:
        try:
            arrays.append(jnp.asarray(leaf))
        except (TypeError, ValueError) as error:
            raise _arrays.not_an_array(leaf) from error
        if jnp.issubdtype(arrays[-1].dtype, jax.dtypes.extended):
            raise _arrays.not_an_array(leaf)
    _outfeed.bind(np.bool_(False), *arrays, route=route)
    return True


def wait() -> None:
    """Wait for the host callbacks of everything that this thread has started."""
    tokens = dispatch.runtime_tokens
    if (token := tokens.current_tokens.get(_EFFECT)) is None:
        return
    try:
        token.block_until_ready()
    except jax.errors.JaxRuntimeError as error:
        # JAX would chain every later call to the failed one, and fail those too.
        tokens.clear()
        reason = str(error).strip().rpartition("\n")[2]
        message = f"a compiled function stopped before its last enqueue: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _run(_: Any, *leaves: Any, route: Route) -> list[Any]:
    _staging.deliver(route, [jnp.asarray(leaf) for leaf in leaves])
    return []


def _lower(ctx: Any, *operands: Any, route: Route) -> list[Any]:
    if isinstance(route.sink, str):
        raise _staging.in_control_flow(route.sink)
    axes = ctx.module_context.axis_context
    if not isinstance(axes, sharding_impls.ShardingContext):
        raise _arrays.in_a_map("shard_map or pmap")  # the devices have no order among them
    route.sink._sources["jax"] = wait

    def on_host(_: Any, *arrays: Any) -> tuple[()]:
        _staging.deliver(route, arrays)
        return ()

    _, token, _ = callback.emit_python_callback(
        ctx,
        on_host,
        ctx.tokens_in.get(_EFFECT),
        list(operands),
        ctx.avals_in,
        [],
        has_side_effect=True,
        returns_token=True,
        sharding=callback._callback_op_sharding(axes, None, []),
    )
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({_EFFECT: token})))
    return []


def _differentiate(primals: Any, _: Any, *, route: Route) -> tuple[list[Any], list[Any]]:
    _outfeed.bind(*primals, route=route)
    return [], []


def _batch(operands: Any, axes: Any, *, route: Route) -> tuple[list[Any], list[Any]]:
    moved = [
        x if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]
    _outfeed.bind(*moved, route=route)
    return [], []


def _hoisting() -> bool:
    # Under grad, scan moves whatever does not depend on the loop out of it, effects included
    # (jax 0.10, jax-ml/jax#16637). The two rules below keep an enqueue in the loop.
    stack = [function for _, function in _stack.callers()]
    under_remat = ("partial_eval_jaxpr_nounits", "_scan_partial_eval_custom")
    return "_scan_known_hoisting" in stack or under_remat in itertools.pairwise(stack)


def _split(trace: Any, *tracers: Any, route: Route) -> Any:
    if _hoisting():
        tracers = tuple(map(trace.instantiate_const, tracers))
    return trace.default_process_primitive(_outfeed, tracers, {"route": route})


def _split_remat(saveable: Any, unknown: Any, instantiated: Any, eqn: Any) -> Any:
    if not (any(unknown) or _hoisting()):
        return eqn, None, [], [], []
    pairs = zip(eqn.invars, instantiated, strict=True)
    return None, eqn, [], [], [x for x, there in pairs if not there and isinstance(x, core.Var)]


_outfeed.def_impl(_run)
_outfeed.def_effectful_abstract_eval(lambda *_, route: ([], {_EFFECT}))
mlir.register_lowering(_outfeed, _lower, cacheable=False)
ad.primitive_jvps[_outfeed] = _differentiate
batching.primitive_batchers[_outfeed] = _batch
partial_eval.custom_partial_eval_rules[_outfeed] = _split
partial_eval.partial_eval_jaxpr_custom_rules[_outfeed] = _split_remat

# Primitives that run their body exactly once, and the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


@functools.partial(jax.tree_util.register_dataclass, data_fields=["leaves"], meta_fields=["routes"])
class Harvest:
    """What a function enqueued, in a form that `jit` and `scan` can return."""

    def __init__(self, routes: tuple[Route, ...], leaves: list[Sequence[Any]]) -> None:
        self.routes, self.leaves = routes, leaves


def harvest(function: Callable[..., Any], *args: Any) -> tuple[Any, Harvest]:
    """Call `function` under `jit`, and return its result with what it enqueued.

    An enqueue inside a loop or a branch stays a host callback.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    entries: _staging.Entries = []
    results = _evaluate(traced, jax.tree.leaves(args), entries)
    if {route.sink for route, _ in entries} & _nested_sinks(traced.jaxpr):
        raise _staging.two_routes()
    taken = Harvest(tuple(route for route, _ in entries), [leaves for _, leaves in entries])
    return jax.tree.unflatten(jax.tree.structure(shapes), results), taken


def _nested_sinks(jaxpr: Any, nested: bool = False) -> set[Any]:
    sinks = set()
    for eqn in jaxpr.eqns:
        if eqn.primitive is _outfeed and nested:
            sinks.add(eqn.params["route"].sink)
        elif _EFFECT in eqn.effects:
            for inner in core.jaxprs_in_params(eqn.params):
                sinks |= _nested_sinks(inner, nested or eqn.primitive.name not in _CALLS)
    return sinks


def _evaluate(body: Any, args: Sequence[Any], entries: _staging.Entries) -> list[Any]:
    jaxpr, consts = getattr(body, "jaxpr", body), getattr(body, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for eqn in jaxpr.eqns:
        primitive, operands = eqn.primitive, [read(atom) for atom in eqn.invars]
        if primitive is _outfeed:
            entries.append((eqn.params["route"], [jnp.asarray(x) for x in operands[1:]]))
            continue
        if _EFFECT in eqn.effects and primitive.name in _CALLS:
            results = _evaluate(eqn.params[_CALLS[primitive.name]], operands, entries)
        else:
            names = source_info_util.current_name_stack() + eqn.source_info.name_stack
            source = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
            with source, eqn.ctx.manager:
                results = primitive.bind(*operands, **primitive.get_bind_params(eqn.params))
            results = results if primitive.multiple_results else [results]
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]
