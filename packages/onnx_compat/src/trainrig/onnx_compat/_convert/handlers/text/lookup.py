"""Lookup tables, whose keys and values were read out as constants when the graph was frozen."""

from typing import Any

import numpy as np
import onnx

from ..builder import Builder, Op, Value
from ..registry import handles


def position_among(b: Builder, keys: list[Any], queries: Value) -> Value:
    """Return the index of each query among the keys, or len(keys) if it is none of them."""
    attributes: dict[str, Any] = {
        "values_int64s": list(range(len(keys))),
        "default_int64": len(keys),
    }
    if queries.dtype == object:
        attributes["keys_strings"] = keys
    else:
        attributes["keys_int64s"] = keys
        queries = queries.cast(np.int64)
    # tf2onnx infers no types outside the standard domain, so they are given.
    (positions,) = b.node(
        "LabelEncoder",
        [queries],
        domain="ai.onnx.ml",
        attr=attributes,
        dtypes=[onnx.TensorProto.INT64],
        shapes=[b.graph.get_shape(queries.name)],
    )
    return positions


@handles("FrozenLookup")
def lookup(b: Builder, op: Op) -> Value:
    """table.get(query, default), for each query.

    This is no TensorFlow op: freezing puts it in the place of LookupTableFindV2. The default is
    appended to the values, which is where the position of a missing key points.
    """
    table_keys, values, queries, default = op.inputs
    keys = table_keys.static("table").tolist()
    if not keys:  # LabelEncoder needs at least one.
        return default.expand_like(queries)
    default_row = default.reshape([1, *values.sizes()[1:]])
    return b.concat([values, default_row], axis=0).take(position_among(b, keys, queries))
