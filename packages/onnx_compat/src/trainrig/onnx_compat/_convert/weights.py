"""Puts the weights that were held out of the conversion back, and writes the file.

A weight stays a NumPy array, often a view of TensorFlow's own memory, until it is written. So
exporting a large model to external data needs little more memory than the model itself.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx

from .._core.protos import all_graphs
from .._core.types import Array
from .graph_builder import WEIGHT

_PROTOBUF_LIMIT = 2**31 - 2**24  # With room for the framing of the tensors.
_ALIGNMENT = 1 << 16  # Lets runtimes map each tensor into memory, on every system.
_CHUNK_BYTES = 1 << 26  # The most of a weight that is copied at once, on its way to the disk.


def settle_weights(model: onnx.ModelProto, held_out: Sequence[Array]) -> dict[str, Array]:
    """Replace the weight ops, and transposes and reshapes of them, by initializers without data.

    Return the data of those initializers by name. A convolution's kernel, say, is held out in
    TensorFlow's layout and followed by a Transpose to ONNX's; the file gets only the result.
    """
    graphs = list(all_graphs(model.graph))
    initializers = {}
    for graph in graphs:
        for tensor in graph.initializer:
            initializers[tensor.name] = tensor

    arrays: dict[str, Array] = {}
    for graph in graphs:
        _remove_weight_nodes(graph, held_out, initializers, arrays)
        del graph.value_info[:]  # Some of it describes tensors that are gone now.

    used = _used_names(model)
    for graph in all_graphs(model.graph):
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in used:
                del graph.initializer[index]

    # A body can read the main graph's initializers, so all weights go there.
    weights = {name: array for name, array in arrays.items() if name in used}
    for name, array in weights.items():
        data_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.initializer.add(name=name, data_type=data_type, dims=array.shape)
    return weights


def _remove_weight_nodes(
    graph: onnx.GraphProto,
    held_out: Sequence[Array],
    initializers: Mapping[str, onnx.TensorProto],
    arrays: dict[str, Array],
) -> None:
    """Remove each node that yields a weight or a view of one, and add its value to `arrays`."""
    graph_outputs = {info.name for info in graph.output}
    removed = []
    for index, node in enumerate(graph.node):
        name = node.output[0]
        if node.op_type == WEIGHT and name in graph_outputs:
            # A graph's output has to come from one of its nodes.
            arrays[f"{name}/value"] = held_out[node.attribute[0].i]
            node.CopyFrom(onnx.helper.make_node("Identity", [f"{name}/value"], [name]))
        elif node.op_type == WEIGHT:
            arrays[name] = held_out[node.attribute[0].i]
            removed.append(index)
        elif name not in graph_outputs:
            view = _view_of_weight(node, arrays, initializers)
            if view is not None:
                arrays[name] = view
                removed.append(index)
    for index in reversed(removed):
        del graph.node[index]


def _view_of_weight(
    node: onnx.NodeProto, arrays: Mapping[str, Array], initializers: Mapping[str, onnx.TensorProto]
) -> Array | None:
    """Return the result of a node that transposes or reshapes one of `arrays`, else None."""
    if not node.input or node.input[0] not in arrays:
        return None
    weight = arrays[node.input[0]]
    if node.op_type == "Transpose" and node.attribute:
        return weight.transpose(node.attribute[0].ints)
    if node.op_type == "Reshape" and node.input[1] in initializers:
        shape = onnx.numpy_helper.to_array(initializers[node.input[1]])
        if shape.all():  # To ONNX a 0 means "as in the input", but not to NumPy.
            return weight.reshape(shape)
    return None


def _used_names(model: onnx.ModelProto) -> set[str]:
    """Name the tensors that a node reads or that a graph returns."""
    used: set[str] = set()
    for graph in all_graphs(model.graph):
        used.update(info.name for info in graph.output)
        for node in graph.node:
            used.update(node.input)
    return used


def exceeds_protobuf(model: onnx.ModelProto, weights: Mapping[str, Array]) -> bool:
    """Tell whether the model with its weights would pass the 2 GB that one proto can hold."""
    weight_bytes = sum(array.nbytes for array in weights.values())
    return model.ByteSize() + weight_bytes > _PROTOBUF_LIMIT


def write(
    model: onnx.ModelProto, weights: Mapping[str, Array], path: Path, data_path: Path | None
) -> None:
    """Write the model with its weights inside it, or in the file `data_path` beside it.

    `model` itself stays without data.
    """
    complete = onnx.ModelProto()
    complete.CopyFrom(model)
    tensors = [tensor for tensor in complete.graph.initializer if tensor.name in weights]
    if data_path is None:
        for tensor in tensors:
            tensor.raw_data = weights[tensor.name].tobytes()
    else:
        with data_path.open("wb") as file:
            for tensor in tensors:
                _append_external(tensor, weights[tensor.name], file, data_path.name)
    path.write_bytes(complete.SerializeToString())


def _append_external(tensor: onnx.TensorProto, array: Array, file: BinaryIO, name: str) -> None:
    """Append `array` to the data file called `name`, and make `tensor` point there."""
    padding = -file.tell() % _ALIGNMENT
    file.write(bytes(padding))

    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=name)
    tensor.external_data.add(key="offset", value=str(file.tell()))
    tensor.external_data.add(key="length", value=str(array.nbytes))
    for chunk in np.array_split(array, array.nbytes // _CHUNK_BYTES + 1):
        file.write(chunk.tobytes())
