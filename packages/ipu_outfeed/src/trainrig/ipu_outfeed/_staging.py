"""Sends a value on its way to the host, by the means that fit where the caller is running."""

import contextlib
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from . import _arrays, _jax, _tree
from ._block import Block, Route
from ._keras_private import probing_a_cell

Entries = list[tuple[Route, Sequence[Any]]]

_thread = threading.local()
# The phases of the Keras executions under way. Host callbacks run on the frameworks' own
# threads, so this cannot be per thread.
_phases: list[str] = []


def send(sink: Any, value: Any) -> None:
    """Send a nest of tensors to a queue, or to the recorders of the quantity named `sink`."""
    leaves, spec = _tree.flatten(value)
    leaves = [_arrays.unwrap(leaf) for leaf in leaves]
    if not isinstance(sink, str):
        sink._expect(spec)
    torch, tf = sys.modules.get("torch"), sys.modules.get("tensorflow")
    if torch is not None and torch.compiler.is_compiling():
        from ._torch import stage as stage_in_torch

        stage_in_torch(sink, spec, leaves)
        return
    if probing_a_cell():
        return
    route = Route(sink, spec)
    if any(map(_arrays.is_torch, leaves)):  # no other framework can be tracing these
        deliver(route, leaves)
        return
    if tf is not None:
        from . import _tensorflow

        if _tensorflow.stage(route, leaves):
            return
    if sys.modules.get("jax") is not None and _jax.stage(route, leaves):
        return
    deliver(route, leaves)


def deliver(route: Route, leaves: Sequence[Any]) -> None:
    """Hand over concrete values: to the step being collected, or else straight to the queue."""
    if any(map(_arrays.is_torch, leaves)):
        from ._torch_private import recomputing

        if recomputing():
            return
    entry = (route, [_arrays.snapshot(leaf) for leaf in leaves])
    if (entries := getattr(_thread, "entries", None)) is not None:
        entries.append(entry)
    elif not isinstance(route.sink, str):
        route.sink._put(Block.of_one_step([entry]))


@contextlib.contextmanager
def collecting() -> Iterator[Entries]:
    """Gather the concrete values that this thread sends, in place of delivering them."""
    outer = getattr(_thread, "entries", None)
    _thread.entries = []
    try:
        yield _thread.entries
    finally:
        _thread.entries = outer


@contextlib.contextmanager
def running(phase: str) -> Iterator[None]:
    _phases.append(phase)
    try:
        yield
    finally:
        _phases.remove(phase)


def current_phase() -> str | None:
    phases = set(_phases)
    return phases.pop() if len(phases) == 1 else None


def in_control_flow(name: str) -> RuntimeError:
    return RuntimeError(
        f"cannot record {name!r}: the step computes it inside a compiled loop, branch or nested "
        "function, which a step cannot return values from. Use a Python loop there, or send the "
        "value to an OutfeedQueue"
    )


def two_routes() -> RuntimeError:
    return RuntimeError(
        "one step enqueues on the same queue both inside and outside a compiled loop, branch or "
        "nested function, and those entries would arrive out of order; use a queue for each"
    )
