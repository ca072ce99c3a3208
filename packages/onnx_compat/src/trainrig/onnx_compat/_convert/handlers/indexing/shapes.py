"""Ranks and shapes as tensors, and the ops that take sizes which are not known until run time."""

from collections.abc import Sequence

import numpy as np

from ...._core.types import ALLOWZERO_OPSET
from ..builder import Builder, Op, Size, Value
from ..registry import handles


@handles("Rank")
def rank(b: Builder, op: Op) -> Value:
    """The number of axes, which is the length of the shape."""
    (x,) = op.inputs
    return b.op("Size", b.op("Shape", x))


@handles("ShapeN")
def shapes(b: Builder, op: Op) -> Sequence[Value]:
    """The shape of each input."""
    return [b.op("Shape", x) for x in op.inputs]


@handles("BroadcastArgs")
def broadcast_shapes(b: Builder, op: Op) -> Value:
    """The shape that two shapes broadcast to: [2, 1, 4] and [3, 1] give [2, 3, 4]."""
    first, second = op.inputs
    length: Size | None = op.outputs[0].shape[0]
    if length is None:
        length = b.op("Max", b.lift(first.size(0), np.int64), b.lift(second.size(0), np.int64))
    first = _with_leading_ones(b, first, length)
    second = _with_leading_ones(b, second, length)
    # Not the maximum: sizes of 0 and 1 broadcast to 0.
    return b.where(first.eq(1), second, first)


def _with_leading_ones(b: Builder, shape: Value, length: Size) -> Value:
    # `pad` fills in zeros, which the shift by one turns into ones.
    return b.pad(shape - 1, before=[length - shape.size(0)], after=[0]) + 1


@handles("Reshape")
def reshape(b: Builder, op: Op) -> Value | None:
    """A reshape to sizes that may be 0. tf2onnx leaves ONNX to read 0 as "as in the input"."""
    x, sizes = op.inputs
    if b.opset < ALLOWZERO_OPSET or not x.onnx_dtype:
        return None
    if sizes.constant is not None and (sizes.constant.all() or -1 in sizes.constant):
        return None
    return b.op("Reshape", x, sizes.cast(np.int64), allowzero=1)


@handles("SplitV")
def split_with_rest(b: Builder, op: Op) -> Sequence[Value] | None:
    """A split in which a size of -1 stands for the rest. tf2onnx needs all sizes to be static."""
    x, sizes, axis_tensor = op.inputs
    if axis_tensor.constant is None or (sizes.constant is not None and -1 not in sizes.constant):
        return None
    axis = int(axis_tensor.constant.item())
    if sizes.constant is not None and x.has_known_rank and x.shape[axis] is not None:
        return None
    sizes = sizes.cast(np.int64)
    rest = b.op("Shape", x).take(axis) - b.op("Max", sizes, 0).reduce("Sum", axis=0)
    sizes = b.where(sizes < 0, rest, sizes)
    return b.node("Split", [x, sizes], attr={"axis": axis}, output_count=len(op.outputs))


@handles("Range")
def float_range(b: Builder, op: Op) -> Value | None:
    """start, start + delta, ... up to the limit, for floats.

    onnxruntime works out the length in float64, so that from 0 to 0.3 by 0.1 has four values, and
    it adds up the steps, which drifts. TensorFlow divides in the op's own dtype, and multiplies.
    """
    start, limit, delta = op.inputs
    if not start.is_float:
        return None
    count = b.op("Ceil", abs((limit - start) / delta)).cast(np.int64)
    return start + b.arange(count, start.dtype) * delta
