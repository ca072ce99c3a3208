"""A replacement for tf2onnx's `Node.get_value_attr`, which moves large constants out of a model."""

import math
import re
from typing import Any

import onnx

_LONGEST_STEM = 100  # The names become file names, and those end at 255 bytes.


def get_value_attr(node: Any, external_tensor_storage: Any = None) -> Any:
    attribute, storage = node.attr["value"], external_tensor_storage
    if storage is None or attribute.type != onnx.AttributeProto.TENSOR:
        return attribute
    if node in storage.node_to_modified_value_attr:
        return storage.node_to_modified_value_attr[node]
    tensor = attribute.t
    # ONNX has no external form for strings.
    is_small = math.prod(tensor.dims) <= storage.external_tensor_size_threshold
    if is_small or tensor.data_type == onnx.TensorProto.STRING:
        return attribute
    stem = re.sub(r"[^A-Za-z0-9_-]", "_", node.name)[-_LONGEST_STEM:]
    name = f"{stem}_{storage.name_counter}"
    storage.name_counter += 1
    storage.name_to_tensor_data[name] = (
        tensor.raw_data or onnx.numpy_helper.to_array(tensor).tobytes()
    )
    # A new proto, since a copy would hold on to the data even once that is cleared.
    stub = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
    stub.data_location = onnx.TensorProto.EXTERNAL
    stub.external_data.add(key="location", value=name)
    storage.node_to_modified_value_attr[node] = onnx.helper.make_attribute("value", stub)
    return storage.node_to_modified_value_attr[node]
