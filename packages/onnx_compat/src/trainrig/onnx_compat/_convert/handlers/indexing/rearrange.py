"""Ops that reorder or repeat the elements of a tensor, or that spell out an index."""

import numpy as np

from ..builder import Builder, Op, Value
from ..registry import handles


@handles("OneHot")
def one_hot(b: Builder, op: Op) -> Value:
    """`on` where the position along a new axis equals the index, and `off` elsewhere.

    ONNX's OneHot counts a negative index from the end. TensorFlow gives it a row of `off`, as a
    plain comparison does.
    """
    indices, depth, on, off = op.inputs
    axis = op.attr("axis", -1)
    classes = b.arange(depth.scalar())
    if axis != -1:
        axes_from_new_one = indices.rank + 1 - axis
        classes = classes.as_first_axis_of(axes_from_new_one)
    is_hot = indices.cast(np.int64).unsqueeze(axis).eq(classes)
    return b.where(is_hot, on, off)


@handles("Roll")
def roll(b: Builder, op: Op) -> Value:
    """Shift with wrap-around along each given axis: y[i] = x[(i - shift) mod size].

    tf2onnx takes the shift of a single axis for a scalar, and writes an invalid file if it is a
    vector of one.
    """
    x, shifts, axes = op.inputs
    shifts = shifts.cast(np.int64).reshape([-1])
    for i, axis in enumerate(axes.static("axis").ravel().tolist()):
        size = x.size(axis)
        source = b.op("Mod", b.arange(size) - shifts.take(i), b.larger(size, 1))
        x = x.take(source, axis=axis)
    return x


@handles("MirrorPad")
def symmetric_pad(b: Builder, op: Op) -> Value | None:
    """Pad with a mirror image that repeats the edge: 1 2 3 becomes 2 1 | 1 2 3 | 3 2.

    ONNX's Pad has only the mode REFLECT, which does not repeat it. tf2onnx inserts a dummy edge,
    reflects, and filters the dummy out again. This takes one gather for each padded axis.
    """
    if op.attr("mode") == "REFLECT":
        return None
    x, paddings = op.inputs
    for axis in range(x.rank):
        if paddings.constant is not None and not paddings.constant[axis].any():
            continue
        amounts = paddings.take(axis)
        before, after = amounts.entry(0), amounts.entry(1)
        size = x.size(axis)

        # For the example above, the positions are -2 -1 0 1 2 3 4.
        position = b.arange(size + before + after) - before
        source = b.op("Max", position, -1 - position)  # 1 0 0 1 2 3 4
        source = b.op("Min", source, 2 * size - 1 - position)  # 1 0 0 1 2 2 1
        x = x.take(source, axis=axis)
    return x


@handles("UnravelIndex")
def unravel_index(b: Builder, op: Op) -> Value:
    """Turn flat indices into coordinates: 7 in shape (3, 4) is (1, 3). tf2onnx has no handler."""
    flat, sizes = op.inputs
    rank = sizes.shape[0] or 0
    coordinates: list[Value] = []
    for axis in reversed(range(rank)):
        size = sizes.take(axis)
        coordinates.insert(0, b.op("Mod", flat, size))
        flat = flat // size
    return b.stack(coordinates, axis=0)
