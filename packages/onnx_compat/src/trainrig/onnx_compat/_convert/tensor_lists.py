"""Tells whether tf2onnx converts a graph's TensorArrays correctly.

It turns every write into an output of the loop, whatever the index and however the loop ends. That
is right for recurrent layers and tf.map_fn, and it is the fast way, so it is kept for those.
"""

from typing import Any

import tensorflow as tf

from .._core.tensorflow_private import called_graph
from .._model.graph_queries import IDENTITIES, LOOPS, called_graphs, origin

_COUNTING = frozenset(["Less", "LogicalAnd", "Const", "Identity", "Placeholder"])


def lists_are_sequential(graph: Any) -> bool:
    for op in graph.get_operations():
        if op.type in LOOPS and not _loop_is_sequential(op):
            return False
        if op.type in ("TensorListReserve", "TensorListFromTensor") and any(
            reader.type not in LOOPS for reader in _readers(op.outputs[0])
        ):
            return False
        if not all(map(lists_are_sequential, called_graphs(op))):
            return False
    return True


def _readers(tensor: Any) -> list[Any]:
    return [
        reader
        for op in tensor.consumers()
        for reader in (_readers(op.outputs[0]) if op.type in IDENTITIES else [op])
    ]


def _loop_is_sequential(op: Any) -> bool:
    condition, body = (called_graph(op, op.get_attr(key)) for key in ("cond", "body"))
    counters = [
        before
        for start, before, after in zip(op.inputs, body.inputs, body.outputs, strict=True)
        if _is(start, 0) and (step := origin(after).op).type == "AddV2"
        if step.inputs[0] is before and _is(step.inputs[1], 1)
    ]
    counts = all(each.type in _COUNTING for each in condition.get_operations())
    for start, before, after, end in zip(
        op.inputs, body.inputs, body.outputs, op.outputs, strict=True
    ):
        if start.dtype != tf.variant:
            continue
        source, write = origin(start).op, origin(after).op
        uses = [reader.type for reader in _readers(before)]
        if source.type == "TensorListFromTensor" and set(uses) <= {"TensorListGetItem"}:
            continue
        if source.type != "TensorListReserve" or uses != [write.type] or not counts:
            return False
        if write.type != "TensorListSetItem" or any(
            r.type != "TensorListStack" for r in _readers(end)
        ):
            return False
        # Keras keeps an RNN's last output in a list of one, and takes the last item of the stack.
        keeps_last = _is(source.inputs[1], 1) and _is(write.inputs[1], 0)
        if not keeps_last and not any(origin(write.inputs[1]) is counter for counter in counters):
            return False
    return True


def _is(tensor: Any, number: int) -> bool:
    if tensor.dtype != tf.int32 or tensor.shape.rank != 0:
        return False
    return bool(tf.get_static_value(tensor) == number)
