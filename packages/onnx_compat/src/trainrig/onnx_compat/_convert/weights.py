"""Puts the weights that were held out of the conversion back, and writes the file."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from .._core.protos import all_graphs
from .._core.types import Array
from .graph_builder import WEIGHT
from .handlers.builder import onnx_type

_PROTOBUF_LIMIT = 2**31 - 2**24  # With room for the framing of the tensors.
_ALIGNMENT = 1 << 16  # Lets runtimes map each tensor into memory, on every system.
_CHUNK_BYTES = 1 << 26


def settle_weights(model: onnx.ModelProto, held_out: Sequence[Array]) -> dict[str, Array]:
    """Replace the weight ops, and transposes and reshapes of them, by initializers without data."""
    arrays: dict[str, Array] = {}
    graphs = list(all_graphs(model.graph))
    small = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
    for graph in graphs:
        outputs, settled = {info.name for info in graph.output}, []
        for i, node in enumerate(graph.node):
            name = node.output[0]
            if node.op_type == WEIGHT:
                arrays[name] = held_out[node.attribute[0].i]
            elif name in outputs or not node.input or node.input[0] not in arrays:
                continue
            elif node.op_type == "Transpose" and node.attribute:
                arrays[name] = arrays[node.input[0]].transpose(node.attribute[0].ints)
            elif node.op_type == "Reshape" and node.input[1] in small:
                shape = onnx.numpy_helper.to_array(small[node.input[1]])
                if not shape.all():
                    continue
                arrays[name] = arrays[node.input[0]].reshape(shape)
            else:
                continue
            if name in outputs:  # A graph's output has to come from one of its nodes.
                arrays[f"{name}/value"] = arrays.pop(name)
                node.CopyFrom(onnx.helper.make_node("Identity", [f"{name}/value"], [name]))
            else:
                settled.append(i)
        for i in reversed(settled):
            del graph.node[i]
        del graph.value_info[:]
    graphs = list(all_graphs(model.graph))
    used = {name for graph in graphs for node in graph.node for name in node.input}
    for graph in graphs:
        used.update(info.name for info in graph.output)
        for i in reversed(range(len(graph.initializer))):
            if graph.initializer[i].name not in used:
                del graph.initializer[i]
    weights = {name: array for name, array in arrays.items() if name in used}
    for name, array in weights.items():
        model.graph.initializer.add(name=name, data_type=onnx_type(array.dtype), dims=array.shape)
    return weights


def exceeds_protobuf(model: onnx.ModelProto, weights: Mapping[str, Array]) -> bool:
    return model.ByteSize() + sum(array.nbytes for array in weights.values()) > _PROTOBUF_LIMIT


def write(
    model: onnx.ModelProto, weights: Mapping[str, Array], path: Path, data: Path | None
) -> None:
    """Write the model with its weights inside it, or in the file `data` beside it."""
    full = onnx.ModelProto()
    full.CopyFrom(model)
    tensors = [tensor for tensor in full.graph.initializer if tensor.name in weights]
    if data is None:
        for tensor in tensors:
            tensor.raw_data = weights[tensor.name].tobytes()
    else:
        with data.open("wb") as file:
            for tensor in tensors:
                array = weights[tensor.name]
                file.write(bytes(-file.tell() % _ALIGNMENT))
                tensor.data_location = onnx.TensorProto.EXTERNAL
                place = {"location": data.name, "offset": file.tell(), "length": array.nbytes}
                for key, value in place.items():
                    tensor.external_data.add(key=key, value=str(value))
                for chunk in np.array_split(array, array.nbytes // _CHUNK_BYTES + 1):
                    file.write(chunk.tobytes())
    path.write_bytes(full.SerializeToString())
