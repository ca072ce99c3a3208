"""Reading and tidying ONNX protos."""

from collections.abc import Iterator
from typing import Any

import onnx

from .._report import TensorInfo

_STANDARD_DOMAINS = ("", "ai.onnx")  # Two names for the domain of ONNX's own operators.

NARROWED = "narrowed_from_float64"
"""Part of the name of every cast that loses precision because a kernel is missing."""

# A file notes these two options of its export in its metadata, where `verify` finds them.
PRECISION_KEY = "trainrig.precision"
CHANNELS_FIRST_KEY = "trainrig.channels_first"
FINGERPRINT_KEY = "trainrig.weights"

# onnxruntime's quantizers store a weight as up to three tensors, and end their names in these.
LEVELS, SCALES, ZERO_POINTS = "_quantized", "_scale", "_zero_point"


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield a graph and the bodies of its loops and branches, outer ones first."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_graphs(attribute.g)


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Yield the nodes of a model, those inside loops and branches too."""
    for graph in all_graphs(model.graph):
        yield from graph.node


def metadata_of(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def opset_of(model: onnx.ModelProto) -> int:
    """Return the version of the standard operators that a model uses, or 0 if it uses none."""
    versions = [entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS]
    return max(versions, default=0)


def inputs_of(model: onnx.ModelProto) -> tuple[TensorInfo, ...]:
    """Describe the inputs that must be fed, leaving out those that have a default."""
    defaults = {tensor.name for tensor in model.graph.initializer}
    return tuple(_describe(info) for info in model.graph.input if info.name not in defaults)


def outputs_of(model: onnx.ModelProto) -> tuple[TensorInfo, ...]:
    """Describe the outputs of a model."""
    return tuple(map(_describe, model.graph.output))


def external_data_of(model: onnx.ModelProto) -> list[str]:
    """Name the files that hold a model's weights, relative to its own folder."""
    locations = []
    for graph in all_graphs(model.graph):
        constants = [attribute.t for node in graph.node for attribute in node.attribute]
        for tensor in (*graph.initializer, *constants):
            locations += [entry.value for entry in tensor.external_data if entry.key == "location"]
    return list(dict.fromkeys(locations))


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


def remove_unused(graph: onnx.GraphProto) -> None:
    """Remove the nodes and initializers that no output needs. The nodes must be in order."""
    needed = {info.name for info in graph.output}
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            needed.update(filter(None, names_read_by(graph.node[index])))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]


def names_read_by(node: onnx.NodeProto) -> Iterator[str]:
    """Name the inputs of a node, and whatever its bodies read or return."""
    yield from node.input
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield from (info.name for info in attribute.g.output)
            for inner in attribute.g.node:
                yield from names_read_by(inner)


def narrowed_outputs(model: onnx.ModelProto) -> set[str]:
    """Name the outputs that depend on a float64 op which the file runs in float32."""
    narrowed: set[str] = set()
    for node in model.graph.node:
        bodies = [graph for each in node.attribute for graph in all_graphs(each.g)]
        names = [node.name, *(inner.name for body in bodies for inner in body.node)]
        is_narrowed = any(NARROWED in name for name in names)
        if is_narrowed or not narrowed.isdisjoint(names_read_by(node)):
            narrowed.update(node.output)
    return narrowed.intersection(info.name for info in model.graph.output)


def _describe(info: onnx.ValueInfoProto) -> TensorInfo:
    tensor_type = info.type.tensor_type
    shape = None
    if tensor_type.HasField("shape"):
        shape = tuple(map(_axis, tensor_type.shape.dim))
    return TensorInfo(info.name, _dtype_name(tensor_type.elem_type), shape)


def _dtype_name(elem_type: int) -> str:
    if not elem_type:  # A sequence or a map, which other exporters may write.
        return "?"
    if elem_type == onnx.TensorProto.STRING:  # NumPy would call it "object".
        return "string"
    return onnx.helper.tensor_dtype_to_np_dtype(elem_type).name


def _axis(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    # Some exporters write -1 for a dynamic axis.
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    return dim.dim_param or None
