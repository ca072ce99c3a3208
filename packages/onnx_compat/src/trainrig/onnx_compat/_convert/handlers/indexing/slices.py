"""Reads and writes a window whose position is known at run time only. tf2onnx lacks these ops."""

from collections.abc import Sequence

import numpy as np

from ..builder import Builder, Op, Size, Value, product
from ..registry import handles


def _clamped_starts(b: Builder, x: Value, starts: Value, window: Sequence[Size]) -> list[Size]:
    """Move a window that sticks out of x back inside, as XLA does.

    On an axis of length 5, a window of length 2 that is asked to start at 4 starts at 3.
    """
    clamped: list[Size] = []
    for axis, length in enumerate(window):
        start = b.lift(starts.entry(axis), np.int64)
        clamped.append(start.clip(0, x.size(axis) - length))
    return clamped


@handles("XlaDynamicSlice")
def dynamic_slice(b: Builder, op: Op) -> Value:
    """x[start : start + size] on every axis."""
    x, starts, sizes = op.inputs
    window = [sizes.entry(axis) for axis in range(x.rank)]
    first = b.vector(_clamped_starts(b, x, starts, window))
    return b.op("Slice", x, first, first + sizes.cast(np.int64))


@handles("XlaDynamicUpdateSlice")
def update_slice(b: Builder, op: Op) -> Value:
    """A copy of `target` with `update` written at `starts`, as in `keras.ops.slice_update`.

    The update is padded to the size of the target. So is a block of ones, which then marks where
    the update lies.
    """
    target, update, starts = op.inputs
    window = update.sizes()
    before = _clamped_starts(b, target, starts, window)
    after = []
    for size, length, start in zip(target.sizes(), window, before, strict=True):
        after.append(size - length - start)
    is_covered = b.pad(b.full(window, 1, np.uint8), before=before, after=after).cast(bool)
    return b.where(is_covered, b.pad(update, before=before, after=after), target)


@handles("TensorStridedSliceUpdate")
def update_strided_slice(b: Builder, op: Op) -> Value:
    """A copy of `target` with `target[begin:end:strides] = update`.

    The op has all the masks of StridedSlice, which tf2onnx can convert. Slicing a tensor of flat
    positions in the same way tells where each element of the update goes.
    """
    target, begin, end, strides, update = op.inputs
    sizes = target.sizes()
    count = product(sizes)
    positions = b.arange(count).reshape(sizes)
    (destinations,) = b.copy(
        op, [positions, begin, end, strides], dtypes=[np.int64], kind="StridedSlice"
    )
    b.graph.set_shape(destinations.name, None)  # The copy came with the shape of the whole target.

    flat_update = update.expand_like(destinations).reshape([-1])
    flat_target = target.reshape([count])
    updated = b.op("ScatterElements", flat_target, destinations.reshape([-1]), flat_update)
    return updated.reshape(sizes)
