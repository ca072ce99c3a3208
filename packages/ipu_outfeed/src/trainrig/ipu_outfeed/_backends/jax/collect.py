"""Rewrites a function so that it returns its entries, from inside scans and `shard_map` too.

The function is traced to a jaxpr and replayed. Each construct that holds enqueues is built again
around a body that returns them as well. Entries are always *stacked*: a body that enqueues twice
returns arrays of `[2, ...]`, and a scan of 5 steps around it `[10, ...]`, in the order they ran.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import primitives
from jax.sharding import PartitionSpec

from ..._core import tree
from ..._core.routes import Entry, Route, Sink
from .harvest import Harvest, body_of, evaluate
from .private import (
    EFFECT,
    checkpoint_options,
    find_enqueues,
    mapped_axes,
    outfeed_p,
    replay,
    scan_operand_counts,
)

# The queues whose entries are wanted. Others keep their host callbacks.
Sinks = frozenset[Sink]
# What a piece of code returns, and the stacked entries of each queue that it feeds.
Outcome = tuple[Sequence[Any], Harvest]

# How many jitted functions keep their rewritten twin, and so its compiled code.
_CACHED_FUNCTIONS = 256


def run(function: Callable[[], Any], wanted: Sequence[Sink]) -> tuple[Any, dict[Sink, Any]]:
    """Return the result of `function`, and the entries of the `wanted` queues or else of all."""
    traced, result_shapes = jax.make_jaxpr(function, return_shape=True)()
    sinks = frozenset(wanted or _fed_queues(traced.jaxpr))
    results, taken = _run_body(traced, sinks)

    entries = {}
    for route, leaves in zip(taken.routes, taken.leaves, strict=True):
        entries[route.sink] = tree.unflatten(route.spec, leaves)
    return jax.tree.unflatten(jax.tree.structure(result_shapes), results), entries


def _fed_queues(jaxpr: Any) -> list[Sink]:
    return [route.sink for route, _ in find_enqueues(jaxpr.eqns) if route.sink.buffer is not None]


def _run_body(body: Any, sinks: Sinks, *args: Any) -> Outcome:
    """Replay a jaxpr, and join the entries of its equations."""
    parts: dict[Sink, list[Entry]] = {}

    def run_equation(eqn: Any, operands: Sequence[Any]) -> Sequence[Any]:
        if EFFECT not in eqn.effects or sinks.isdisjoint(_sinks_of(eqn)):
            return replay(eqn, operands)
        results, taken = _rewriter(eqn)(eqn, sinks, *operands)
        for route, leaves in zip(taken.routes, taken.leaves, strict=True):
            parts.setdefault(route.sink, []).append(Entry(route, leaves))
        return results

    results = evaluate(body, args, run_equation)
    # In a fixed order, so that the branches of a cond agree.
    joined = [_join(parts[sink]) for sink in sorted(parts, key=lambda sink: sink.key)]
    routes = tuple(entry.route for entry in joined)
    return results, Harvest(routes, [entry.leaves for entry in joined])


def _sinks_of(eqn: Any) -> set[Sink]:
    return {route.sink for route, _ in find_enqueues([eqn])}


def _join(parts: Sequence[Entry]) -> Entry:
    """Concatenate the stacked entries that different places gave to one queue."""
    first = parts[0]
    leaves_by_part = []
    for part in parts:
        leaves = tree.rearrange(part.leaves, part.route.spec, like=first.route.spec)
        if leaves is None or _types(leaves) != _types(first.leaves):
            raise ValueError(
                f"collect cannot stack the entries {_describe(first)} and {_describe(part)}; "
                "give each kind a queue of its own, and pass those queues to collect"
            )
        leaves_by_part.append(leaves)
    return Entry(first.route, list(map(jnp.concatenate, zip(*leaves_by_part, strict=True))))


def _types(stacked: Sequence[Any]) -> list[str]:
    return [f"{leaf.dtype}{list(leaf.shape[1:])}" for leaf in stacked]


def _describe(entry: Entry) -> str:
    return repr(tree.unflatten(entry.route.spec, _types(entry.leaves)))


# One function for each construct. It takes the equation, the queues and the operands.


def _rewriter(eqn: Any) -> Callable[..., Outcome]:
    if checkpoint_options(eqn) is not None:
        return _checkpoint
    if eqn.primitive.name == "shard_map":  # JAX does not export this primitive
        return _shard_map
    rewriters: dict[Any, Callable[..., Outcome]] = {
        outfeed_p: _enqueue,
        primitives.scan_p: _scan,
        primitives.cond_p: _cond,
        primitives.jit_p: _jit,
        primitives.closed_call_p: _call,
        primitives.custom_jvp_call_p: _custom_derivative,
        primitives.custom_vjp_call_p: _custom_derivative,
    }
    if eqn.primitive not in rewriters:
        raise _uncountable(f"inside {eqn.primitive.name}")
    return rewriters[eqn.primitive]


def _uncountable(where: str) -> NotImplementedError:
    return NotImplementedError(
        f"collect must know the number of entries beforehand, and cannot for an enqueue {where}; "
        "use scan, enqueue in every step with a flag beside the value, or do without collect"
    )


def _enqueue(eqn: Any, _sinks: Sinks, _placeholder: Any, *leaves: Any) -> Outcome:
    route: Route = eqn.params["route"]
    stacked = [jax.lax.stop_gradient(jnp.asarray(leaf))[None] for leaf in leaves]
    return [], Harvest((route,), [stacked])


def _scan(eqn: Any, sinks: Sinks, *operands: Any) -> Outcome:
    params = eqn.params
    carry_start, carry_count = scan_operand_counts(eqn)
    constants = operands[:carry_start]
    start = list(operands[carry_start : carry_start + carry_count])
    inputs = operands[carry_start + carry_count :]

    def step(carry: Any, of_step: Any) -> Any:
        results, taken = _run_body(params["jaxpr"], sinks, *constants, *carry, *of_step)
        return list(results[:carry_count]), (results[carry_count:], taken)

    def in_order_of_running(by_step: Any) -> Any:
        if params["reverse"]:
            by_step = by_step[::-1]
        return jax.lax.collapse(by_step, 0, 2)

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, (outputs, taken) = jax.lax.scan(step, start, inputs, **options)
    return [*carry, *outputs], jax.tree.map(in_order_of_running, taken)


def _cond(eqn: Any, sinks: Sinks, index: Any, *operands: Any) -> Outcome:
    branches = [functools.partial(_run_body, body, sinks) for body in eqn.params["branches"]]
    layouts = set()
    for branch in branches:
        _, taken = jax.eval_shape(branch, *operands)
        leaves, structure = jax.tree.flatten(taken)
        layouts.add((structure, *[(leaf.shape, leaf.dtype) for leaf in leaves]))
    if len(layouts) > 1:
        raise _uncountable("that the branches of a cond do not all make alike")
    outcome: Outcome = jax.lax.switch(index, branches, *operands)
    return outcome


def _call(eqn: Any, sinks: Sinks, *operands: Any) -> Outcome:
    return _run_body(body_of(eqn), sinks, *operands)


def _jit(eqn: Any, sinks: Sinks, *operands: Any) -> Outcome:
    shardings = eqn.params["in_shardings"], eqn.params["out_shardings"]
    outcome: Outcome = _jitted(body_of(eqn), sinks, *shardings)(*operands)
    return outcome


@functools.lru_cache(_CACHED_FUNCTIONS)
def _jitted(body: Any, sinks: Sinks, in_shardings: Any, out_shardings: Any) -> Any:
    def given(shardings: Any) -> list[Any]:
        return [each if isinstance(each, jax.sharding.Sharding) else None for each in shardings]

    return jax.jit(
        functools.partial(_run_body, body, sinks),
        in_shardings=tuple(given(in_shardings)),
        out_shardings=(given(out_shardings), None),
    )


def _checkpoint(eqn: Any, sinks: Sinks, *operands: Any) -> Outcome:
    function = functools.partial(_run_body, body_of(eqn), sinks)
    options = checkpoint_options(eqn) or {}
    outcome: Outcome = jax.checkpoint(function, **options)(*operands)
    return outcome


def _custom_derivative(eqn: Any, sinks: Sinks, *operands: Any) -> Outcome:
    """Run the function itself. Its rule cannot return entries, so refuse what would need it."""
    function = jax.custom_jvp(functools.partial(_run_body, body_of(eqn), sinks))

    @function.defjvp
    def refuse(*_: Any) -> NoReturn:
        raise NotImplementedError(
            "cannot differentiate collect around an enqueue in a function with a custom "
            "derivative; differentiate first, as in collect(jax.grad(function))"
        )

    outcome: Outcome = function(*operands)
    return outcome


def _shard_map(eqn: Any, sinks: Sinks, *operands: Any) -> Outcome:
    """Give each entry a second axis, with an item for each device of the mapped mesh axes."""
    mesh = eqn.params["mesh"]
    mapped = mapped_axes(eqn)

    def on_one_device(*shards: Any) -> Outcome:
        results, taken = _run_body(eqn.params["jaxpr"], sinks, *shards)
        return tuple(results), jax.tree.map(lambda stacked: stacked[:, None], taken)

    by_device = PartitionSpec(None, tuple(name for name in mesh.axis_names if name in mapped))
    outcome: Outcome = jax.shard_map(
        on_one_device,
        mesh=mesh,
        in_specs=tuple(eqn.params["in_specs"]),
        out_specs=(tuple(eqn.params["out_specs"]), by_device),
        axis_names=mapped,
        check_vma=eqn.params["check_vma"],
    )(*operands)
    return outcome
