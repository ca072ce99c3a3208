"""Reading ONNX protos."""

from collections.abc import Iterator

import onnx

from .._report import TensorInfo

_STANDARD_DOMAINS = ("", "ai.onnx")  # Two names for the domain of ONNX's own operators.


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
