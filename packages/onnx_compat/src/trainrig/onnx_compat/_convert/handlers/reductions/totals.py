"""Sums and extremes, in the cases where ONNX's own reductions differ from TensorFlow's."""

import functools
import operator

import numpy as np

from ..builder import Builder, Op, Value, product
from ..registry import handles
from .scans import scan_rows

_SEQUENCE_RANK = 3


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


@handles("Sum", "Prod")
def exact_total(b: Builder, op: Op) -> Value | None:
    """tf.reduce_sum and tf.reduce_prod of integers, which wrap round when they overflow.

    onnxruntime's ReduceSum and ReduceProd compute integers as float64, which drops the low bits
    past 2**53, and they stop at the largest value of the dtype. So the total is taken from the end
    of a running one.
    """
    x, axes = op.inputs
    if not x.is_integer or axes.constant is None or not x.has_known_rank or _holds_sizes(x):
        return None
    total_along = _last_running_total if op.type == "Sum" else _last_running_product
    x = x.cast(np.int64)  # Its low bits are those that a narrower type would have.
    reduced_axes = sorted({int(axis) % x.rank for axis in axes.constant.ravel()})
    for axis in reversed(reduced_axes):  # Last first, so that the others keep their numbers.
        x = total_along(b, x, axis)
    if op.attr("keep_dims"):
        return x.unsqueeze(*reduced_axes)
    return x


def _holds_sizes(x: Value) -> bool:
    """Recognise sizes of tensors, whose totals do not overflow."""
    op = x.producer
    if op.type in ("Pack", "ConcatV2"):
        return all(map(_holds_sizes, op.inputs))
    if op.type in ("GatherV2", "StridedSlice", "Slice", "Cast", "Identity"):
        return _holds_sizes(op.inputs[0])
    return op.type == "Shape" or x.constant is not None


def _last_running_product(b: Builder, x: Value, axis: int) -> Value:
    # A leading one gives an empty axis a last element too.
    rows = x.transpose([axis, *range(axis), *range(axis + 1, x.rank)])
    rows = b.concat([b.full([1, *rows.sizes()[1:]], 1, x.dtype), rows], axis=0)
    products = scan_rows(b, rows, combine=operator.mul, neutral=1)
    return products.take(-1).declare(x.shape[:axis] + x.shape[axis + 1 :])


def _last_running_total(b: Builder, x: Value, axis: int) -> Value:
    # A leading zero gives an empty axis a last element too.
    before = [0] * x.rank
    before[axis] = 1
    padded = b.pad(x, before=before, after=[0] * x.rank)
    total = b.op("CumSum", padded, axis).take(-1, axis=axis)
    return total.declare(x.shape[:axis] + x.shape[axis + 1 :])


@handles("Mean")
def mean(b: Builder, op: Op) -> Value | None:
    """tf.reduce_mean along a dynamic axis. The mean of nothing is NaN, and onnxruntime gives 0.

    Images are left as they are. They are never empty, and their pooling is fused.
    """
    x, axes = op.inputs
    if not x.is_float or axes.constant is None or not x.has_known_rank or x.rank > _SEQUENCE_RANK:
        return None
    dynamic = [axis for axis in axes.constant.ravel().tolist() if x.shape[axis] is None]
    if not dynamic:
        return None
    (plain,) = b.copy(op, op.inputs, dtypes=[x.dtype])
    is_filled = (b.lift(product([x.size(axis) for axis in dynamic]), np.int64) > 0).cast(x.dtype)
    return plain / is_filled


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
