"""Stores weights in 8 bits, with a scale for each row, for ops that go on computing in float."""

from collections.abc import Collection

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .._core.protos import LEVELS, SCALES, remove_unused

_LEVEL_COUNT = 127  # On each side of zero.
_SMALLEST_SCALE = np.float32(1e-30)  # That of a row of zeros.


def compress_tables(graph: onnx.GraphProto, chosen: Collection[str]) -> None:
    """Have the chosen Gather nodes look up a row's levels and its scale.

    onnxruntime's quantizer has one scale for a whole table. The few large values of a trained one
    then leave a handful of levels for all the others.
    """
    weights = {tensor.name: tensor for tensor in graph.initializer}
    nodes = []
    for node in graph.node:
        if node.op_type != "Gather" or node.name not in chosen:
            nodes.append(node)
            continue
        table, ids = node.input
        levels, scales = _store(graph, weights, table, row_axes=1)
        rows, factors = f"{node.name}/rows", f"{node.name}/factors"
        nodes.append(helper.make_node("Gather", [levels, ids], [rows], rows))
        nodes.append(helper.make_node("Gather", [scales, ids], [factors], factors))
        nodes += _product(node.name, rows, factors, node.output[0])
    _replace_nodes(graph, nodes)


def compress_lstms(graph: onnx.GraphProto, chosen: Collection[str]) -> None:
    """Have the chosen LSTM nodes read kernels that a runtime expands once, as it loads the file."""
    weights = {tensor.name: tensor for tensor in graph.initializer}
    nodes = []
    for node in graph.node:
        for position in (1, 2) if node.name in chosen else ():
            kernel, expanded = node.input[position], f"{node.name}/kernel_{position}"
            levels, scales = _store(graph, weights, kernel, row_axes=2)  # Direction and unit.
            nodes += _product(expanded, levels, scales, expanded)
            node.input[position] = expanded
        nodes.append(node)
    _replace_nodes(graph, nodes)


def _store(
    graph: onnx.GraphProto, weights: dict[str, onnx.TensorProto], name: str, *, row_axes: int
) -> tuple[str, str]:
    """Name a weight's levels and scales. The first time, add them and take it from `weights`."""
    # A table may be a kernel too, which onnxruntime's quantizer stores under the plain name.
    names = f"{name}/by_row{LEVELS}", f"{name}/by_row{SCALES}"
    if name not in weights:
        return names
    values = numpy_helper.to_array(weights.pop(name))
    peaks = np.abs(values).max(axis=tuple(range(row_axes, values.ndim)), keepdims=True)
    scales = np.maximum(peaks / _LEVEL_COUNT, _SMALLEST_SCALE)
    levels = np.round(values / scales).astype(np.int8)
    graph.initializer.extend(map(numpy_helper.from_array, (levels, scales), names))
    return names


def _product(name: str, levels: str, scales: str, result: str) -> list[onnx.NodeProto]:
    floats = f"{name}/floats"
    return [
        helper.make_node("Cast", [levels], [floats], floats, to=onnx.TensorProto.FLOAT),
        helper.make_node("Mul", [floats, scales], [result], name),
    ]


def _replace_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    del graph.node[:]
    graph.node.extend(nodes)
    remove_unused(graph)
