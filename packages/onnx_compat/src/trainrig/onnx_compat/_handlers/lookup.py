"""Lookup tables, whose keys and values the freezer has read out as constants."""

import numpy as np
import onnx

from .builder import Builder, Op, Value
from .registry import handles


@handles("FrozenLookup")
def lookup(b: Builder, op: Op) -> Value:
    table_keys, values, queries, default = op.inputs
    keys = table_keys.static("table").tolist()
    if not keys:
        return b.op("Expand", default, b.op("Shape", queries))
    is_text = table_keys.dtype.kind == "O"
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
    return b.concat([values, default.reshape([1, *values.sizes()[1:]])], 0).take(row)
