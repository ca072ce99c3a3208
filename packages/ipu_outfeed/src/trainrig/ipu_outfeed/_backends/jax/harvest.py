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
from .private import EFFECT, bodies_of, checkpoint_options, find_enqueues, outfeed_p, replay

# Primitives that run their body exactly once, so that the body can be replayed in their place.
# A loop or a branch runs its body a number of times that the enclosing function cannot know.
_CALLS = frozenset(
    [
        primitives.jit_p,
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
    is_pure: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether the function is known to have no side effect left, such as a host callback."""


def harvest(function: Callable[..., Any], *args: Any) -> tuple[Any, Harvest]:
    """Call `function` under `jit`, and return its result with what it enqueued.

    An enqueue inside a loop or a branch stays a host callback.
    """
    traced, result_shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    entries: list[Entry] = []

    def run_equation(eqn: Any, operands: Sequence[Any]) -> Sequence[Any]:
        if eqn.primitive is outfeed_p:
            _placeholder, *leaves = operands
            entries.append(Entry(eqn.params["route"], list(map(jnp.asarray, leaves))))
            return []
        if EFFECT in eqn.effects and _runs_once(eqn):
            return evaluate(body_of(eqn), operands, run_equation)
        return replay(eqn, operands)

    result_leaves = evaluate(traced, jax.tree.leaves(args), run_equation)

    fed_by_callbacks = _sinks_in_control_flow(traced.jaxpr)
    routes = []
    leaves = []
    for entry in entries:
        if entry.route.sink in fed_by_callbacks:
            raise mixed_routes()
        routes.append(entry.route)
        leaves.append(entry.leaves)

    result = jax.tree.unflatten(jax.tree.structure(result_shapes), result_leaves)
    is_pure = not fed_by_callbacks and traced.effects <= {EFFECT}
    return result, Harvest(tuple(routes), leaves, is_pure)


def _runs_once(eqn: Any) -> bool:
    return eqn.primitive in _CALLS or checkpoint_options(eqn) is not None


def _sinks_in_control_flow(jaxpr: Any) -> set[Sink]:
    sinks = set()
    for route, enclosing in find_enqueues(jaxpr.eqns):
        if not all(map(_runs_once, enclosing)):
            sinks.add(route.sink)
    return sinks


def evaluate(
    body: Any, args: Sequence[Any], run_equation: Callable[[Any, Sequence[Any]], Sequence[Any]]
) -> list[Any]:
    """Return a jaxpr's results on `args`, with each equation's from `run_equation`."""
    # A "closed" jaxpr wraps a plain one, together with the values of its constants.
    jaxpr = getattr(body, "jaxpr", body)
    constants = getattr(body, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))

    def read(operand: Any) -> Any:
        if isinstance(operand, Literal):
            return operand.val
        return values[operand]

    for eqn in jaxpr.eqns:
        results = run_equation(eqn, list(map(read, eqn.invars)))
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def body_of(call: Any) -> Any:
    """Return the one jaxpr of a call."""
    (body,) = bodies_of(call)
    return body
