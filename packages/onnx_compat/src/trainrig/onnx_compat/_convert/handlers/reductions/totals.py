"""Sums and extremes, in the cases where ONNX's own reductions differ from TensorFlow's."""

import functools
import operator

import numpy as np

from ..builder import Builder, Op, Value
from ..registry import handles


@handles("Max", "Min")
def extreme(b: Builder, op: Op) -> Value | None:
    """tf.reduce_max and tf.reduce_min, which give NaN if any element is NaN.

    onnxruntime's ReduceMax and ReduceMin pass over NaN. A sum of magnitudes finds it: that is NaN
    only if an element is, whereas a plain sum is also NaN for inf - inf.
    """
    x, axes = op.inputs
    if not x.is_float or axes.constant is None or axes.constant.size == 0:
        return None
    (ignoring_nan,) = b.copy(op, op.inputs, dtypes=[x.dtype])
    axis_vector = b.const(axes.constant.ravel(), np.int64)
    total = b.op("ReduceSum", abs(x), axis_vector, keepdims=int(op.attr("keep_dims", 0)))
    return b.where(b.op("IsNaN", total), total, ignoring_nan)


@handles("Sum")
def exact_sum(b: Builder, op: Op) -> Value | None:
    """tf.reduce_sum of int64.

    onnxruntime's ReduceSum adds integers as float64, which drops the low bits past 2**53. Its
    CumSum does not, so the total is taken from the end of that.
    """
    x, axes = op.inputs
    if x.dtype != np.int64 or axes.constant is None or not x.has_known_rank:
        return None
    summed_axes = sorted({int(axis) % x.rank for axis in axes.constant.ravel()})
    for axis in reversed(summed_axes):  # Last first, so that the others keep their numbers.
        x = _last_running_total(b, x, axis)
    if op.attr("keep_dims"):
        return x.unsqueeze(*summed_axes)
    return x


def _last_running_total(b: Builder, x: Value, axis: int) -> Value:
    # A leading zero gives an empty axis a last element too.
    before = [0] * x.rank
    before[axis] = 1
    padded = b.pad(x, before=before, after=[0] * x.rank)
    total = b.op("CumSum", padded, axis).take(-1, axis=axis)
    return total.declare(x.shape[:axis] + x.shape[axis + 1 :])


@handles("AddN")
def add_integers(b: Builder, op: Op) -> Value | None:
    """The sum of several integer tensors. tf2onnx writes a Sum, which takes floats only."""
    first = op.inputs[0]
    if not first.onnx_dtype or not first.is_integer:
        return None
    return functools.reduce(operator.add, op.inputs)


@handles("L2Loss")
def l2_loss(b: Builder, op: Op) -> Value:
    """sum(x^2) / 2, over all axes. tf2onnx has no handler."""
    (x,) = op.inputs
    return b.op("ReduceSum", x * x, keepdims=0) / 2
