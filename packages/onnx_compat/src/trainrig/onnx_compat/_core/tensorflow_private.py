"""The private parts of TensorFlow that we rely on."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, execute

from .._errors import NodeError

eager_mode = context.eager_mode


def is_stateful(op: Any) -> bool:
    return bool(op.op_def.is_stateful)


def called_graph(op: Any, function: Any) -> Any:
    """Return the graph of a function that one of the op's attributes names."""
    found = op.graph._get_function(function.name)
    if not hasattr(found, "graph"):
        raise NodeError(op.name, op.type, "calls a TensorFlow 1 function, which has no ONNX form")
    return found.graph


def run_eagerly(op: Any, inputs: Sequence[Any]) -> list[Any]:
    """Run a graph op on eager tensors."""
    attributes: list[Any] = []
    for attribute in op.op_def.attr:
        attributes += [attribute.name, _plain(op.get_attr(attribute.name))]
    return list(
        execute.quick_execute(
            op.type.encode(), len(op.outputs), list(inputs), tuple(attributes), context.context()
        )
    )


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, tf.DType):
        return value.as_datatype_enum
    return tf.TensorShape(value) if hasattr(value, "unknown_rank") else value
