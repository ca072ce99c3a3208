"""Enqueuing in TensorFlow: as a result of the step, by a host call, or through a ring in XLA."""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from ..._core import arrays, delivery
from ..._core.buffer import Buffer
from ..._core.entries import Chunk
from ..._core.routes import Entry, Route, Sink, mixed_routes
from . import private
from .packing import as_tensor
from .ring import Ring

# `_thread.step` is the `_CapturedStep` of this thread's innermost `capturing` block, if any.
_thread = threading.local()
# By the key of their sink. A queue's buffer keeps its ring alive, as one of its sources.
_rings: "weakref.WeakValueDictionary[str, Ring]" = weakref.WeakValueDictionary()


@dataclass
class _CapturedStep:
    """What a step has enqueued so far, while it is traced or run eagerly."""

    graph: Any
    """The step's own graph, or None if it runs eagerly."""
    entries: list[Entry] = field(default_factory=list)
    """Those made in that graph, which the step can return."""
    fed_from_inner_graphs: set[Sink] = field(default_factory=set)
    """The sinks of those made in a loop, branch or nested function, which it cannot."""


def _current_graph() -> Any:
    if tf.executing_eagerly():
        return None
    return tf.compat.v1.get_default_graph()


@contextlib.contextmanager
def capturing() -> Iterator[list[Entry]]:
    """Gather the tensors that this thread enqueues in the current graph, or eagerly."""
    outer = getattr(_thread, "step", None)
    step = _thread.step = _CapturedStep(_current_graph())
    try:
        yield step.entries
    finally:
        _thread.step = outer
    for entry in step.entries:
        if entry.route.sink in step.fed_from_inner_graphs:
            raise mixed_routes()


def try_enqueue(route: Route, leaves: Sequence[Any]) -> bool:
    """Enqueue in the graph or step under way; return False if the caller should deliver now.

    The result is also True for an entry that must be ignored, such as a recomputed one.
    """
    step: _CapturedStep | None = getattr(_thread, "step", None)
    context = tf.distribute.get_replica_context()
    replicated = context is not None and context.num_replicas_in_sync > 1
    if step is None and not replicated and tf.executing_eagerly():
        return private.recomputing()

    private.check_autograph_mark()
    if private.recomputing():
        return True
    tensors = [as_tensor(leaf) for leaf in leaves]
    if step is None:
        if route.sink.buffer is None:  # for recorders, which take values from captured steps only
            return True
    elif step.graph is _current_graph():
        step.entries.append(Entry(route, tensors))
        return True
    else:
        step.fed_from_inner_graphs.add(route.sink)
    _enqueue_as_side_effect(route, tensors, replicated=replicated)
    return True


def _enqueue_as_side_effect(route: Route, tensors: list[Any], *, replicated: bool) -> None:
    """Add operations to the current graph that bring the entry to its queue when they run."""
    buffer = route.sink.require_buffer()
    if private.vectorizing():
        raise arrays.in_a_map("tf.vectorized_map")

    if private.in_xla():
        if replicated:
            raise NotImplementedError(
                "cannot enqueue from XLA code on several replicas. For a Keras model, call "
                "attach(model) after compile; otherwise enqueue outside the XLA function"
            )
        _ring_of(route.sink.key, buffer).write(Entry(route, tensors))
    elif replicated:
        # One call for all replicas, so that their shards arrive together and in order.
        def call_host_once(strategy: Any, merged: list[Any]) -> None:
            _call_host(route, _per_replica(strategy, merged))

        tf.distribute.get_replica_context().merge_call(call_host_once, args=(tensors,))
    else:
        _call_host(route, [tensors])


def _per_replica(strategy: Any, merged: list[Any]) -> list[list[Any]]:
    """Split distributed values into plain tensors, indexed [replica][leaf]."""
    shards_by_leaf = [strategy.experimental_local_results(value) for value in merged]
    replicas = []
    for replica in range(len(strategy.extended.worker_devices)):
        # A tensor that all replicas share comes back once, and then stands for each of them.
        replicas.append([shards[replica % len(shards)] for shards in shards_by_leaf])
    return replicas


def _call_host(route: Route, replicas: list[list[Any]]) -> None:
    """Put one entry in its queue: now if eager, or else each time that the graph runs."""
    buffer = route.sink.require_buffer()
    replica_count = len(replicas)
    leaf_count = len(replicas[0])

    # A host call takes a flat list of tensors, so they are grouped by replica again inside it.
    def put(*values: Any) -> None:
        copies = arrays.one_step([np.array(value) for value in values])
        grouped = []
        for replica in range(replica_count):
            start = replica * leaf_count
            grouped.append(copies[start : start + leaf_count])
        delivery.put(buffer, Chunk(route.spec, grouped, steps=1))

    flat = []
    for leaves in replicas:
        flat += leaves
    if tf.executing_eagerly():
        put(*flat)
    else:
        tf.numpy_function(put, flat, [], stateful=True)


def _ring_of(key: str, buffer: Buffer) -> Ring:
    """Return a queue's ring buffer, which is allocated only once XLA code needs it."""
    ring = _rings.get(key)
    if ring is None:
        ring = _rings[key] = Ring(buffer)
        buffer.add_source("tensorflow", ring.read)
    return ring


def read_rings() -> None:
    """Move what is new in every ring buffer to its queue, with the phase that is under way."""
    for ring in list(_rings.values()):
        ring.read()
