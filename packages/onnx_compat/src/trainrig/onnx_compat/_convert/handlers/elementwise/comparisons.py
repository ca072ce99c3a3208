"""Comparing tensors, and choosing between them."""

import numpy as np

from ..builder import Builder, Op, Value
from ..registry import handles


@handles("Select", "SelectV2")
def select(b: Builder, op: Op) -> Value:
    """tf.where(condition, x, y).

    tf2onnx computes condition x + (1 - condition) y. Since 0 * NaN and 0 * inf are NaN, those leak
    from the branch that was not taken.
    """
    condition, if_true, if_false = op.inputs
    if op.type == "Select" and condition.rank == 1:
        # In the older op a vector picks whole rows, whereas broadcasting would pick columns.
        condition = condition.as_first_axis_of(if_true.rank)
    if if_true.dtype == bool:
        # onnxruntime has no Where for booleans.
        return (condition & if_true) | (~condition & if_false)
    return b.where(condition, if_true, if_false)


@handles("Less", "Greater")
def compare_integers(b: Builder, op: Op) -> Value | None:
    """x < y or x > y. tf2onnx compares integers as float32, where 2**24 + 1 equals 2**24."""
    x, y = op.inputs
    if not x.is_integer:
        return None
    # tf2onnx turns a loop's counter into an int64 later on, so its limit has to be one too.
    wide = np.uint64 if x.dtype == np.uint64 else np.int64
    return b.op(op.type, x.cast(wide), y.cast(wide))


@handles("ApproximateEqual")
def approximately_equal(b: Builder, op: Op) -> Value:
    """|x - y| < tolerance. tf2onnx has no handler."""
    x, y = op.inputs
    return abs(x - y) < float(op.attr("tolerance"))
