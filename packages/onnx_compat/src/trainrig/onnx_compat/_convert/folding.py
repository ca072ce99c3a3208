"""A replacement for tf2onnx's `rewrite_constant_fold` that lets TensorFlow do the arithmetic.

Up to 1.17.0, tf2onnx folds with NumPy and gets other results: its ListDiff sorts, its Cast ignores
`Truncate`, and its Range drifts. It also never folds AddV2, and swallows its own errors.

This works on tf2onnx's graph, so it serves the entry points of tf2onnx that do not go through
`freeze`. After `freeze`, it finds only what was left unevaluated there.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
from tf2onnx import utils

from .._core.tensorflow_private import eager_mode
from .._errors import NodeError, summary


def _output_dtype(node: Any, position: int) -> Any:
    onnx_dtype = node.graph.get_dtype(node.output[position])
    return tf.as_dtype(onnx.helper.tensor_dtype_to_np_dtype(onnx_dtype))


def _cast(node: Any, x: Any) -> Any:
    truncate = bool(node.get_attr_value("Truncate", 0))
    return tf.raw_ops.Cast(x=x, DstT=_output_dtype(node, 0), Truncate=truncate)


def _list_diff(node: Any, x: Any, y: Any) -> Any:
    return tf.raw_ops.ListDiff(x=x, y=y, out_idx=_output_dtype(node, 1))


# The ops that tf2onnx means to fold. Each function takes the node, and then its input values.
_OPS: dict[str, Callable[..., Any]] = {
    "Add": lambda _, x, y: tf.add(x, y),
    "AddV2": lambda _, x, y: tf.add(x, y),
    "Cast": _cast,
    "ConcatV2": lambda _, *inputs: tf.concat(inputs[:-1], axis=inputs[-1]),
    "GreaterEqual": lambda _, x, y: tf.greater_equal(x, y),
    "Less": lambda _, x, y: tf.less(x, y),
    "ListDiff": _list_diff,
    "Mul": lambda _, x, y: tf.multiply(x, y),
    "Pack": lambda node, *inputs: tf.stack(inputs, axis=node.get_attr_value("axis", 0)),
    "Range": lambda _, start, limit, delta: tf.range(start, limit, delta),
    "Sqrt": lambda _, x: tf.sqrt(x),
    "Sub": lambda _, x, y: tf.subtract(x, y),
}


def fold_constants(graph: Any, nodes: Iterable[Any]) -> Sequence[Any]:
    """Fold in linear time whatever the order of `nodes`; return the nodes that remain."""
    remaining = dict.fromkeys(nodes)  # A set that keeps its order.
    graph_outputs = set(graph.outputs)
    pending = list(remaining)
    while pending:
        node = pending.pop()
        if node not in remaining or not _can_fold(node, graph_outputs):
            continue
        for name, value in zip(node.output, _evaluate(node), strict=True):
            constant = graph.make_const(utils.make_name(node.name), value)
            remaining[constant] = None
            # Only its readers can have become foldable, so only they need another look.
            pending += graph.find_output_consumers(name)
            graph.replace_all_inputs(name, constant.output[0])
        del remaining[node]
    return list(remaining)


def _can_fold(node: Any, graph_outputs: set[str]) -> bool:
    if node.type not in _OPS or node.need_skip():
        return False
    if graph_outputs.intersection(node.output):  # The constant would have another name.
        return False
    return all(source and source.is_const() for source in node.inputs)


def _evaluate(node: Any) -> list[Any]:
    values = [source.get_tensor_value(as_list=False) for source in node.inputs]
    try:
        with eager_mode(), tf.device("/cpu:0"):
            results = tf.nest.flatten(_OPS[node.type](node, *map(tf.constant, values)))
            return [np.array(result.numpy(), result.dtype.as_numpy_dtype) for result in results]
    except tf.errors.OpError as error:
        reason = f"fails on its constant inputs: {summary(error)}"
        raise NodeError(node.name, node.type, reason) from error
