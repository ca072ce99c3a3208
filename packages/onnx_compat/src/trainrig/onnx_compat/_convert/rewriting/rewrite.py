"""Runs the rules over a model."""

from collections.abc import Mapping

import onnx

from ..._core.protos import names_read_by, remove_unused
from ..._core.types import Array
from . import attention, layout
from .graph import Graph, Rule
from .inference import Shapes

_RULES: dict[str, Rule] = {
    "Add": layout.add_bias,
    "MatMul": attention.attention,
    "Reshape": layout.reshape,
    "Transpose": layout.transpose,
}


def rewrite(model: onnx.ModelProto, weights: Mapping[str, Array]) -> Shapes:
    """Rewrite a model in place, and return its shapes. Its inputs must have their axis names."""
    old_nodes = list(model.graph.node)
    # These are read by name, from outside the graph or from the body of a loop or a branch.
    outputs = [info.name for info in model.graph.output]
    read_in_bodies = {name for node in old_nodes for name in _read_in_bodies(node)}

    graph = Graph(model, weights, _RULES)
    replacements: dict[str, str] = {}
    for node in old_nodes:
        node.input[:] = [replacements.get(name, name) for name in node.input]
        graph.scope = node.name
        name, result = node.output[0], graph.take(node)
        if result == name:
            continue
        replacements[name] = result
        if name in outputs or name in read_in_bodies:
            graph.nodes.append(onnx.helper.make_node("Identity", [result], [name], node.name))

    nodes = list(graph.nodes)
    for name in outputs:
        result = replacements.get(name, "")
        if result in graph.known.shapes:
            graph.known.shapes[name] = graph.known.shapes[result]
        if result and result not in {*outputs, *read_in_bodies}:
            _rename(nodes, result, name)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    remove_unused(model.graph)
    return graph.known


def _read_in_bodies(node: onnx.NodeProto) -> list[str]:
    return list(names_read_by(node))[len(node.input) :]


def _rename(nodes: list[onnx.NodeProto], old: str, new: str) -> None:
    """Let the node that computes `old` write to `new` itself, in place of an Identity."""
    if not any(old in node.output for node in nodes):  # It is an input or a constant.
        return
    nodes[:] = [node for node in nodes if new not in node.output]
    for node in nodes:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]
