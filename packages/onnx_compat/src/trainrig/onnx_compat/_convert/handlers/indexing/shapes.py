"""Ranks and shapes as tensors, where they are not known until run time. tf2onnx lacks these ops."""

from collections.abc import Sequence

import numpy as np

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
