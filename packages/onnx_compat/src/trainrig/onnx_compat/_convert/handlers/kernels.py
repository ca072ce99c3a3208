"""Casts around the nodes whose dtype onnxruntime has no CPU kernel for, such as Where on bool."""

from typing import Any

import onnx
from onnx import TensorProto as Type

from ..._core.onnxruntime_private import kernel_types
from .builder import Builder, Value

NARROWED = "narrowed_from_float64"
"""Part of the name of every cast that loses precision."""

_STAND_INS: dict[int, tuple[int, ...]] = {
    Type.BOOL: (Type.UINT8, Type.INT32),
    Type.INT8: (Type.INT32, Type.FLOAT),
    Type.UINT8: (Type.INT32, Type.FLOAT),
    Type.INT16: (Type.INT32, Type.FLOAT),
    Type.UINT16: (Type.INT32, Type.FLOAT),
    Type.UINT32: (Type.INT64, Type.DOUBLE),
    Type.INT32: (Type.INT64, Type.DOUBLE),
    Type.DOUBLE: (Type.FLOAT,),
}


def widen_for_kernels(graph: Any) -> None:
    for node in list(graph.get_nodes()):
        if node.domain or not node.input or not onnx.defs.has(node.type, graph.opset):
            continue
        schema = onnx.defs.get_schema(node.type, graph.opset)
        if not schema.inputs:
            continue
        lead = 1 if node.type == "Where" else 0
        variable, dtype = schema.inputs[lead].type_str, graph.get_dtype(node.input[lead])
        supported = kernel_types(node.type, variable, graph.opset)
        if not isinstance(dtype, int) or dtype in supported:
            continue
        stand_in = next((t for t in _STAND_INS.get(dtype, ()) if t in supported), None)
        if stand_in is None:
            continue
        b = Builder(graph, f"{node.name}/{NARROWED}" if dtype == Type.DOUBLE else node.name)
        graph.replace_inputs(
            node,
            [
                b.op("Cast", Value(b, name), to=stand_in).name
                if name and schema.inputs[min(i, len(schema.inputs) - 1)].type_str == variable
                else name
                for i, name in enumerate(node.input)
            ],
        )
        for name, formal in zip(node.output, schema.outputs, strict=False):
            if formal.type_str == variable:
                graph.set_dtype(name, stand_in)
                back = b.op("Cast", Value(b, name), to=dtype)
                graph.insert_node_on_output(graph.get_node_by_output(back.name), name)
