"""A replacement for tf2onnx's `rewrite_constant_fold` that lets TensorFlow do the arithmetic."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
from tf2onnx import utils

from .._core.tensorflow_private import eager_mode
from .._errors import NodeError, summary


def _dtype(graph: Any, name: str) -> Any:
    return tf.as_dtype(onnx.helper.tensor_dtype_to_np_dtype(graph.get_dtype(name)))


def _cast(node: Any, x: Any) -> Any:
    truncate = bool(node.get_attr_value("Truncate", 0))
    return tf.raw_ops.Cast(x=x, DstT=_dtype(node.graph, node.output[0]), Truncate=truncate)


def _list_diff(node: Any, x: Any, y: Any) -> Any:
    return tf.raw_ops.ListDiff(x=x, y=y, out_idx=_dtype(node.graph, node.output[1]))


_OPS: dict[str, Callable[..., Any]] = {
    "Add": lambda _, x, y: tf.add(x, y),
    "AddV2": lambda _, x, y: tf.add(x, y),
    "Cast": _cast,
    "ConcatV2": lambda _, *xs: tf.concat(xs[:-1], xs[-1]),
    "GreaterEqual": lambda _, x, y: tf.greater_equal(x, y),
    "Less": lambda _, x, y: tf.less(x, y),
    "ListDiff": _list_diff,
    "Mul": lambda _, x, y: tf.multiply(x, y),
    "Pack": lambda node, *xs: tf.stack(xs, node.get_attr_value("axis", 0)),
    "Range": lambda _, *xs: tf.range(*xs),
    "Sqrt": lambda _, x: tf.sqrt(x),
    "Sub": lambda _, x, y: tf.subtract(x, y),
}


def fold_constants(graph: Any, nodes: Iterable[Any]) -> Sequence[Any]:
    """Fold in linear time whatever the order of `nodes`; return the nodes that remain."""
    remaining, outputs = dict.fromkeys(nodes), set(graph.outputs)
    pending = list(remaining)
    while pending:
        node = pending.pop()
        if node.type not in _OPS or node not in remaining or node.need_skip():
            continue
        if outputs.intersection(node.output) or not all(x and x.is_const() for x in node.inputs):
            continue
        for name, value in zip(node.output, _evaluate(node), strict=True):
            constant = graph.make_const(utils.make_name(node.name), value)
            remaining[constant] = None
            pending += graph.find_output_consumers(name)
            graph.replace_all_inputs(name, constant.output[0])
        del remaining[node]
    return list(remaining)


def _evaluate(node: Any) -> list[Any]:
    values = [source.get_tensor_value(as_list=False) for source in node.inputs]
    try:
        with eager_mode(), tf.device("/cpu:0"):
            results = _OPS[node.type](node, *map(tf.constant, values))
            return [np.array(y.numpy(), y.dtype.as_numpy_dtype) for y in tf.nest.flatten(results)]
    except tf.errors.OpError as error:
        reason = f"fails on its constant inputs: {summary(error)}"
        raise NodeError(node.name, node.type, reason) from error
