"""Lookup tables, whose keys and values the freezer has read out as constants."""

from typing import Any

import numpy as np
import onnx

from ..._errors import Unsupported
from .builder import Builder, Op, Value
from .registry import handles


def _position(b: Builder, keys: list[Any], queries: Value) -> Value:
    """Return the index of each query among the keys, or their number if it is none of them."""
    is_text = queries.dtype.kind == "O"
    (row,) = b.node(
        "LabelEncoder",
        [queries if is_text else queries.cast(np.int64)],
        domain="ai.onnx.ml",
        attr={
            "keys_strings" if is_text else "keys_int64s": keys,
            "values_int64s": list(range(len(keys))),
            "default_int64": len(keys),
        },
        dtypes=[onnx.TensorProto.INT64],
        shapes=[b.graph.get_shape(queries.name)],
    )
    return row


@handles("FrozenLookup")
def lookup(b: Builder, op: Op) -> Value:
    table_keys, values, queries, default = op.inputs
    keys = table_keys.static("table").tolist()
    if not keys:
        return b.op("Expand", default, b.op("Shape", queries))
    row = _position(b, keys, queries)
    return b.concat([values, default.reshape([1, *values.sizes()[1:]])], 0).take(row)


@handles("Equal", "NotEqual")
def compare_strings(b: Builder, op: Op) -> Value | None:
    """ONNX's Equal takes no strings before opset 19, so compare positions in a table."""
    if b.graph.get_dtype(op.inputs[0].name) != onnx.TensorProto.STRING:
        return None
    known = next((x.constant for x in op.inputs if x.constant is not None), None)
    if known is None:
        raise Unsupported("compares strings, which needs one side to be constant")
    keys = sorted(set(known.ravel().tolist()))
    same = _position(b, keys, op.inputs[0]).eq(_position(b, keys, op.inputs[1]))
    return same if op.type == "Equal" else ~same
