"""Sends a value on its way to the host, by the means that fit where the caller is running."""

import sys
from collections.abc import Sequence
from typing import Any

from .._core import arrays, delivery, tree
from .._core.routes import Route, Sink
from .jax import support as jax_support
from .keras_private import probing_a_cell
from .torch import private as torch_private


def send(sink: Sink, value: Any) -> None:
    """Send a nest of tensors to a sink: now if they are concrete, else whenever the code runs.

    Only frameworks that the caller has loaded are asked, and this package's code for each of them
    is imported at first use.
    """
    leaves, spec = tree.flatten(value)
    leaves = [arrays.unwrap(leaf) for leaf in leaves]
    if sink.buffer is not None:
        sink.buffer.spec = spec

    # This comes first because torch.compile traces this very function, and could not trace the
    # search of the stack below.
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_compiling():
        from .torch.enqueue import enqueue_traced

        enqueue_traced(sink, spec, leaves)
        return

    # Recorded quantities never come from a worker or a cell, which spares them these checks.
    if sink.buffer is not None:
        sink.buffer.require_home()
        if probing_a_cell():
            return
    route = Route(sink, spec)

    # A Python number or a NumPy array says nothing of who is running, so ask each framework.
    holds_torch_tensor = any(map(arrays.is_torch, leaves))
    if not holds_torch_tensor and _taken_by_tensorflow_or_jax(route, leaves):
        return
    if torch is not None and torch_private.recomputing():
        return
    delivery.deliver(route, leaves)


def _taken_by_tensorflow_or_jax(route: Route, leaves: Sequence[Any]) -> bool:
    """Offer an entry to the frameworks that may be tracing it, and say whether one took it."""
    if sys.modules.get("tensorflow") is not None:
        from .tensorflow import enqueue as tensorflow_enqueue

        if tensorflow_enqueue.try_enqueue(route, leaves):
            return True
    return sys.modules.get("jax") is not None and jax_support.try_enqueue(route, leaves)
