"""Keeps the rows of a batch apart in an 8-bit layer.

onnxruntime rounds a layer's input by the range of the whole batch, so one extreme row leaves no
levels for the others. Here each row is divided by its own peak before the layer, and the result
is multiplied by it. That takes time, so it is for the layers that an extreme value can reach.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .._core.protos import inputs_of, names_read_by, opset_of
from .._core.types import Array

# Whatever these ops get, the size of their results has a limit that the weights set.
_BOUNDED = frozenset(
    """
    And Equal GRU Greater GreaterOrEqual HardSigmoid InstanceNormalization LSTM LayerNormalization
    Less LessOrEqual Not Or RMSNormalization Shape Sigmoid Softmax Tanh
    """.split()  # noqa: SIM905
)
_VALUES_OF_ATTENTION = 2  # The position of the input that it averages.
_OUTLYING_ROW = 8  # A table's row with this many times the median peak is an extreme value too.

_UNIT = "/within_one"  # Ends the name of a tensor whose rows are divided by their peaks.
_SMALLEST_PEAK = np.float32(1e-30)  # Spares a row of zeros the division by 0.
_AXES_AS_INPUT = 18  # From this opset on, ReduceMax takes its axes as an input.


def unbounded_tensors(model: onnx.ModelProto) -> set[str]:
    """Name the tensors in which one row can be far larger than the others."""
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    unbounded = {tensor.name for tensor in inputs_of(model) if tensor.dtype != "bool"}
    for node in model.graph.node:
        if node.op_type == "Gather" and node.input[0] in weights:
            is_unbounded = _has_outlying_row(weights[node.input[0]])
        elif node.op_type == "Attention":
            is_unbounded = node.input[_VALUES_OF_ATTENTION] in unbounded
        else:
            is_reached = not unbounded.isdisjoint(names_read_by(node))
            is_unbounded = is_reached and node.op_type not in _BOUNDED
        if is_unbounded:
            unbounded.update(filter(None, node.output))
    return unbounded


def _has_outlying_row(table: onnx.TensorProto) -> bool:
    if table.data_type != onnx.TensorProto.FLOAT:
        return True
    peaks = np.abs(numpy_helper.to_array(table)).reshape(table.dims[0], -1).max(axis=1)
    return bool(peaks.max() > _OUTLYING_ROW * np.median(peaks))


def scale_by_row(model: onnx.ModelProto, chosen: Collection[str]) -> None:
    """Put the division before each chosen MatMul or Conv, and the product after it."""
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    nodes: list[onnx.NodeProto] = []
    stems: dict[tuple[str, str], str] = {}
    for node in graph.node:
        if node.name not in chosen:
            nodes.append(node)
            continue
        rank = len(weights[node.input[1]].dims)
        axes = list(range(1, rank)) if node.op_type == "Conv" else [-1]
        source, result = node.input[0], node.output[0]
        key = (source, node.op_type)
        if key not in stems:  # The query, key and value of an attention layer share one.
            stems[key] = f"rows.{len(stems)}"
            nodes += _division(model, source, stems[key], axes)
        stem = stems[key]

        node.input[0], node.output[0] = stem + _UNIT, f"{node.name}/by_peak"
        product = helper.make_node("Mul", [node.output[0], f"{stem}/peak"], [result])
        product.name = f"{node.name}/times_peak"
        nodes += [node, product]
        if len(node.input) > 2:  # A convolution's bias must not be multiplied.
            product.output[0] = product.name
            nodes += _bias(graph, node.input.pop(), product.name, result, rank)
    del graph.node[:]
    graph.node.extend(nodes)


def _division(
    model: onnx.ModelProto, source: str, stem: str, axes: list[int]
) -> list[onnx.NodeProto]:
    nodes = []

    def add(kind: str, step: str, *inputs: str, **attributes: Any) -> str:
        name = stem + step
        nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    axes_name = _constant(model.graph, f"{stem}/axes", np.array(axes, np.int64))
    sizes = add("Abs", "/sizes", source)
    if opset_of(model) >= _AXES_AS_INPUT:
        largest = add("ReduceMax", "/largest", sizes, axes_name)
    else:
        largest = add("ReduceMax", "/largest", sizes, axes=axes)
    # Integers have no NaN, and ReduceMax passes over it. This is NaN for a row with one, else 0.
    total = add("ReduceSum", "/total", sizes, axes_name)
    nan_or_zero = add("Sub", "/nan_or_zero", total, total)
    smallest = _constant(model.graph, f"{stem}/smallest", _SMALLEST_PEAK)
    peak = add("Sum", "/peak", largest, nan_or_zero, smallest)
    add("Div", _UNIT, source, peak)
    return nodes


def _bias(
    graph: onnx.GraphProto, bias: str, source: str, result: str, rank: int
) -> list[onnx.NodeProto]:
    axes = _constant(graph, f"{source}/spatial_axes", np.arange(1, rank - 1, dtype=np.int64))
    by_channel = f"{source}/bias"
    return [
        helper.make_node("Unsqueeze", [bias, axes], [by_channel], by_channel),
        helper.make_node("Add", [source, by_channel], [result], f"{source}/Add"),
    ]


def fix_ranges(graph: onnx.GraphProto) -> None:
    """After the quantizer, round the divided tensors by their known range, from -1 to 1.

    Measuring it again would take time, and let a row of NaN reach the others.
    """
    for node in graph.node:
        if node.op_type == "DynamicQuantizeLinear" and node.input[0].endswith(_UNIT):
            levels, scale, zero_point = node.output
            _constant(graph, scale, np.float32(1 / 127))
            _constant(graph, zero_point, np.uint8(128))
            inputs = [node.input[0], scale, zero_point]
            node.CopyFrom(helper.make_node("QuantizeLinear", inputs, [levels], node.name))


def _constant(graph: onnx.GraphProto, name: str, value: np.generic | Array) -> str:
    graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return name
