"""Enqueuing in TensorFlow: as a result of the step, through a ring in XLA, or by a host call."""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from . import _arrays, _staging
from ._block import Block, Column, Route
from ._packing import as_tensor
from ._ring import Ring
from ._tensorflow_private import in_xla, recomputing, vectorizing

_thread = threading.local()
# A queue keeps its ring alive through its sources.
_rings: "weakref.WeakValueDictionary[str, Ring]" = weakref.WeakValueDictionary()


@dataclass
class _Trace:
    graph: Any
    entries: _staging.Entries = field(default_factory=list)
    nested: set[Any] = field(default_factory=set)  # sinks that were fed from inner graphs


def _graph() -> Any:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


@contextlib.contextmanager
def harvesting() -> Iterator[_staging.Entries]:
    """Gather the tensors that this thread enqueues in the current graph, or eagerly."""
    outer = getattr(_thread, "trace", None)
    trace = _thread.trace = _Trace(_graph())
    try:
        yield trace.entries
    finally:
        _thread.trace = outer
    if any(route.sink in trace.nested for route, _ in trace.entries):
        raise _staging.two_routes()


def stage(route: Route, leaves: Sequence[Any]) -> bool:
    """Enqueue in the graph or step under way; return False if the caller should deliver now."""
    trace: _Trace | None = getattr(_thread, "trace", None)
    context = tf.distribute.get_replica_context()
    replicated = context is not None and context.num_replicas_in_sync > 1
    if trace is None and not replicated and tf.executing_eagerly():
        return any(map(tf.is_tensor, leaves)) and recomputing()
    if recomputing():
        return True
    tensors = [as_tensor(leaf) for leaf in leaves]
    if trace is not None and trace.graph is _graph():
        trace.entries.append((route, tensors))
        return True
    if isinstance(route.sink, str):
        if trace is not None:
            raise _staging.in_control_flow(route.sink)
        return True
    if vectorizing():
        raise _arrays.in_a_map("tf.vectorized_map")
    if trace is not None:
        trace.nested.add(route.sink)
    if not in_xla():
        if replicated:
            context.merge_call(lambda s, x: _call_host(route, _per_replica(s, x)), args=(tensors,))
        else:
            _call_host(route, [tensors])
    elif replicated:
        raise NotImplementedError(
            "cannot enqueue from XLA code on several replicas. For a Keras model, call "
            "attach(model) after compile; otherwise enqueue outside the XLA function"
        )
    else:
        _ring_of(route.sink).write(route, tensors)
    return True


def _per_replica(strategy: Any, tensors: list[Any]) -> list[list[Any]]:
    # A tensor that all replicas share comes back once.
    count = len(strategy.extended.worker_devices)
    leaves = [strategy.experimental_local_results(tensor) for tensor in tensors]
    return [[values[replica % len(values)] for values in leaves] for replica in range(count)]


def _call_host(route: Route, replicas: list[list[Any]]) -> None:
    width = len(replicas[0])

    def put(*arrays: Any) -> None:
        steps = [np.array(array)[None] for array in arrays]
        shards = [steps[i * width : (i + 1) * width] for i in range(len(replicas))]
        route.sink._put(Block(1, [Column(route, shards)]))

    tensors = [tensor for leaves in replicas for tensor in leaves]
    if tf.executing_eagerly():
        put(*tensors)
    else:
        tf.numpy_function(put, tensors, [], stateful=True)


def _ring_of(queue: Any) -> Ring:
    ring = _rings.get(queue._key)
    if ring is None:
        ring = _rings[queue._key] = Ring(queue)
        queue._sources["tensorflow"] = ring.read
    return ring


def read_rings() -> None:
    for ring in list(_rings.values()):
        ring.read()
