"""Casts around the nodes whose dtype onnxruntime has no CPU kernel for.

ONNX allows more dtypes than onnxruntime implements, so a valid file may fail to load. Such a node
is run in a stand-in dtype. A Conv on float64, for example, becomes::

    Cast to float32 -> Conv -> Cast to float64

ONNX's schemas tie the dtypes of a node together through *type variables*. Those of Where are
`(condition: B, X: T, Y: T) -> T`, so its last two inputs and its output change dtype together.
"""

from typing import Any

import onnx
from onnx import TensorProto

from ..._core.onnxruntime_private import kernel_types
from ..._core.protos import NARROWED
from .builder import Builder, Value

# The stand-ins to try for each dtype, in order. All hold every value of it, except for float64's.
_STAND_INS: dict[int, tuple[int, ...]] = {
    TensorProto.BOOL: (TensorProto.UINT8, TensorProto.INT32),
    TensorProto.INT8: (TensorProto.INT32, TensorProto.FLOAT),
    TensorProto.UINT8: (TensorProto.INT32, TensorProto.FLOAT),
    TensorProto.INT16: (TensorProto.INT32, TensorProto.FLOAT),
    TensorProto.UINT16: (TensorProto.INT32, TensorProto.FLOAT),
    TensorProto.UINT32: (TensorProto.INT64, TensorProto.DOUBLE),
    TensorProto.INT32: (TensorProto.INT64, TensorProto.DOUBLE),
    TensorProto.DOUBLE: (TensorProto.FLOAT,),
}


def cast_for_kernels(graph: Any) -> None:
    """Run each node of a converted graph in a dtype that has a kernel, where there is one."""
    for node in list(graph.get_nodes()):
        is_standard_op = not node.domain and onnx.defs.has(node.type, graph.opset)
        if not is_standard_op or not node.input:
            continue
        schema = onnx.defs.get_schema(node.type, graph.opset)
        if schema.inputs:
            _cast_if_needed(graph, node, schema)


def _cast_if_needed(graph: Any, node: Any, schema: onnx.defs.OpSchema) -> None:
    # The data is the first input, except in Where, which starts with its condition.
    data_position = 1 if node.type == "Where" else 0
    variable = schema.inputs[data_position].type_str
    dtype = graph.get_dtype(node.input[data_position])
    if not isinstance(dtype, int):  # Unknown, or a sequence of tensors.
        return
    stand_in = _stand_in(dtype, kernel_types(node.type, variable, graph.opset))
    if stand_in is None:
        return

    scope = node.name
    if dtype == TensorProto.DOUBLE:
        scope = f"{scope}/{NARROWED}"
    b = Builder(graph, scope)

    inputs = list(node.input)
    for position, name in enumerate(node.input):
        # The last input of a schema may repeat, as in Concat. An omitted input has no name.
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]
        if name and formal.type_str == variable:
            inputs[position] = b.op("Cast", Value(b, name), to=stand_in).name
    graph.replace_inputs(node, inputs)

    for name, formal in zip(node.output, schema.outputs, strict=False):
        if formal.type_str == variable:
            graph.set_dtype(name, stand_in)
            restored = b.op("Cast", Value(b, name), to=dtype)
            graph.insert_node_on_output(graph.get_node_by_output(restored.name), name)


def _stand_in(dtype: int, supported: frozenset[int]) -> int | None:
    """Return the dtype to compute in, or None if `dtype` needs no stand-in or has none."""
    if dtype in supported:
        return None
    for candidate in _STAND_INS.get(dtype, ()):
        if candidate in supported:
            return candidate
    return None
