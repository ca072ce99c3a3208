"""Tells whether tf2onnx converts a graph's TensorArrays correctly.

It turns every write into an output of the loop, whatever the index and however the loop ends. That
is right for recurrent layers and tf.map_fn, and it is the fast way, so it is kept for those. In any
other graph, each TensorArray becomes a dense tensor that is updated whole.

In a graph, a TensorArray is a tensor of dtype variant, and its ops are named TensorList-something.
"""

from typing import Any, NamedTuple

import tensorflow as tf

from .._model.graph_queries import IDENTITIES, LOOPS, called_graphs, loop_graphs, origin

_MAKES_LIST = ("TensorListReserve", "TensorListFromTensor")

# A condition made of these alone compares counters with limits, so it cannot stop on the data.
_COUNTING = frozenset(["Less", "LogicalAnd", "Const", "Identity", "Placeholder"])


class _LoopVariable(NamedTuple):
    """The four tensors that hold one variable of a loop."""

    initial: Any
    before_step: Any
    after_step: Any
    final: Any


def lists_are_sequential(graph: Any) -> bool:
    """Tell whether each TensorArray goes into a loop that only reads it, or fills it in order."""
    for op in graph.get_operations():
        if op.type in LOOPS and not _loop_is_sequential(op):
            return False
        if op.type in _MAKES_LIST and not LOOPS.issuperset(_reader_types(op.outputs[0])):
            return False
        if not all(map(lists_are_sequential, called_graphs(op))):
            return False
    return True


def _reader_types(tensor: Any) -> list[str]:
    """Return the type of each op that reads a tensor, looking through identities."""
    types = []
    for op in tensor.consumers():
        if op.type in IDENTITIES:
            types += _reader_types(op.outputs[0])
        else:
            types.append(op.type)
    return types


def _loop_is_sequential(op: Any) -> bool:
    condition, body = loop_graphs(op)
    variables = list(map(_LoopVariable, op.inputs, body.inputs, body.outputs, op.outputs))
    counters = [variable.before_step for variable in variables if _is_counter(variable)]
    runs_to_the_end = all(each.type in _COUNTING for each in condition.get_operations())

    for variable in variables:
        if variable.initial.dtype != tf.variant or _is_only_read(variable):
            continue
        if not runs_to_the_end or not _is_filled_in_order(variable, counters):
            return False
    return True


def _is_counter(variable: _LoopVariable) -> bool:
    """Recognise a variable that goes 0, 1, 2 and so on."""
    step = origin(variable.after_step).op
    return (
        _is_constant(variable.initial, 0)
        and step.type == "AddV2"
        and step.inputs[0] is variable.before_step
        and _is_constant(step.inputs[1], 1)
    )


def _is_only_read(array: _LoopVariable) -> bool:
    """Recognise a TensorArray that hands the loop its inputs, one slice at a time."""
    is_unstacked = origin(array.initial).op.type == "TensorListFromTensor"
    return is_unstacked and set(_reader_types(array.before_step)) <= {"TensorListGetItem"}


def _is_filled_in_order(array: _LoopVariable, counters: list[Any]) -> bool:
    """Recognise a TensorArray that starts empty, gets item `i` in step `i`, and is then stacked."""
    creation = origin(array.initial).op
    write = origin(array.after_step).op
    if creation.type != "TensorListReserve" or write.type != "TensorListSetItem":
        return False
    if _reader_types(array.before_step) != ["TensorListSetItem"]:
        return False
    if not set(_reader_types(array.final)) <= {"TensorListStack"}:
        return False

    length, index = creation.inputs[1], write.inputs[1]
    # Keras keeps an RNN's last output in a list of one, and takes the last item of the stack.
    if _is_constant(length, 1) and _is_constant(index, 0):
        return True
    return any(origin(index) is counter for counter in counters)


def _is_constant(tensor: Any, number: int) -> bool:
    if tensor.dtype != tf.int32 or tensor.shape.rank != 0:
        return False
    return bool(tf.get_static_value(tensor) == number)
