"""Reading ONNX protos."""

from collections.abc import Iterable, Iterator

import onnx

from .._report import TensorInfo


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield a graph and the bodies of its loops and branches, outer ones first."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_graphs(attribute.g)


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    for graph in all_graphs(model.graph):
        yield from graph.node


def opset_of(model: onnx.ModelProto) -> int:
    return max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)


def inputs_of(model: onnx.ModelProto) -> tuple[TensorInfo, ...]:
    """Describe the inputs that must be fed, leaving out those that have a default."""
    defaults = {tensor.name for tensor in model.graph.initializer}
    return _describe(info for info in model.graph.input if info.name not in defaults)


def outputs_of(model: onnx.ModelProto) -> tuple[TensorInfo, ...]:
    return _describe(model.graph.output)


def _describe(infos: Iterable[onnx.ValueInfoProto]) -> tuple[TensorInfo, ...]:
    tensors = []
    for info in infos:
        kind = info.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name if kind.elem_type else "?"
        shape = tuple(
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else dim.dim_param or None
            for dim in kind.shape.dim
        )
        dtype = "string" if dtype == "object" else dtype
        tensors.append(TensorInfo(info.name, dtype, shape if kind.HasField("shape") else None))
    return tuple(tensors)
