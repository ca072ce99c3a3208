"""Turns a function's enqueues into extra results, which cost much less than host callbacks.

The function is traced to a jaxpr, after any differentiation inside it. That jaxpr is then replayed
equation by equation, and each enqueue is set aside in place of being bound again.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, primitives

from ..._core.routes import Entry, Route, Sink, mixed_routes
from .private import EFFECT, find_enqueues, outfeed_p, replay

# Primitives that run their body exactly once, so that the body can be replayed in their place.
# A loop or a branch runs its body a number of times that the enclosing function cannot know.
_CALLS = frozenset(
    [
        primitives.jit_p,
        primitives.remat_p,
        primitives.closed_call_p,
        primitives.custom_jvp_call_p,
        primitives.custom_vjp_call_p,
    ]
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class Harvest:
    """What a function enqueued, in a form that `jit` and `scan` can return."""

    routes: tuple[Route, ...] = dataclasses.field(metadata={"static": True})
    leaves: list[Sequence[Any]]
    """The arrays of each entry, in the order of `routes`."""


def harvest(function: Callable[..., Any], *args: Any) -> tuple[Any, Harvest]:
    """Call `function` under `jit`, and return its result with what it enqueued.

    An enqueue inside a loop or a branch stays a host callback.
    """
    traced, result_shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    entries: list[Entry] = []
    result_leaves = _evaluate(traced, jax.tree.leaves(args), entries)

    fed_by_callbacks = _sinks_in_control_flow(traced.jaxpr)
    routes = []
    leaves = []
    for entry in entries:
        if entry.route.sink in fed_by_callbacks:
            raise mixed_routes()
        routes.append(entry.route)
        leaves.append(entry.leaves)

    result = jax.tree.unflatten(jax.tree.structure(result_shapes), result_leaves)
    return result, Harvest(tuple(routes), leaves)


def _sinks_in_control_flow(jaxpr: Any) -> set[Sink]:
    sinks = set()
    for route, enclosing in find_enqueues(jaxpr):
        if not _CALLS.issuperset(enclosing):
            sinks.add(route.sink)
    return sinks


def _evaluate(body: Any, args: Sequence[Any], entries: list[Entry]) -> list[Any]:
    """Replay a jaxpr on `args` and return its results. Its enqueues are appended to `entries`."""
    # A "closed" jaxpr wraps a plain one, together with the values of its constants.
    jaxpr = getattr(body, "jaxpr", body)
    constants = getattr(body, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))

    def read(operand: Any) -> Any:
        if isinstance(operand, Literal):
            return operand.val
        return values[operand]

    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        results: Sequence[Any]
        if eqn.primitive is outfeed_p:
            _placeholder, *leaves = operands
            entries.append(Entry(eqn.params["route"], list(map(jnp.asarray, leaves))))
            results = []
        elif EFFECT in eqn.effects and eqn.primitive in _CALLS:
            results = _evaluate(_body_of(eqn), operands, entries)
        else:
            results = replay(eqn, operands)
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _body_of(call: Any) -> Any:
    """Return the one jaxpr among a call's parameters, whose name differs between primitives."""
    (body,) = [value for value in call.params.values() if hasattr(value, "eqns")]
    return body
