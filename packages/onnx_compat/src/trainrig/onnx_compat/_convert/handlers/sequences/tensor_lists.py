"""TensorArrays as dense tensors, for the uses that tf2onnx cannot turn into a loop's outputs.

tf2onnx appends each write to the list, whatever its index. Where that would be wrong, freezing
renames the graph's TensorList ops to DenseTensorList ops, which are handled here.

A list of n items of shape S is a tensor of shape (*S, n + 1):

- The items lie along the last axis. A new list does not know S yet and has shape (n + 1,), so it
  broadcasts to the first item that is written.
- The one spare item at the end is all zeros. It fills the gaps when the list grows.

Each write copies the list, so a loop over n items takes time in n squared.
"""

from collections.abc import Sequence

import numpy as np

from ..builder import Builder, Op, Value
from ..registry import handles


def _length(b: Builder, items: Value) -> Value:
    # The rank of a list is not known at conversion time, so `Value.size` cannot be used.
    last_size = b.op("Shape", items).take(-1).declare([])
    return last_size - 1


def _resized(b: Builder, items: Value, new_length: Value) -> Value:
    """Keep the items that fit, and copy the spare one into every place after them."""
    old_length = _length(b, items)
    index = b.arange(new_length + 1)
    is_kept = index < b.op("Min", new_length, old_length)
    return items.take(b.where(is_kept, index, old_length), axis=-1)


def _broadcast(b: Builder, x: Value, shape: Sequence[int | None]) -> Value:
    """Give what was read from a list its static sizes, which it lacks if nothing was written."""
    # Expand leaves an axis as it is if the size given for it is 1.
    return b.op("Expand", x, b.vector([size or 1 for size in shape]))


@handles("DenseTensorListReserve")
def reserve(b: Builder, op: Op) -> Value:
    """A list of `count` zeros."""
    _item_shape, count = op.inputs
    return b.full([count.scalar() + 1], 0, op.outputs[0].dtype)


@handles("DenseTensorListFromTensor")
def from_tensor(b: Builder, op: Op) -> Value:
    """The list of x[0], x[1], ..."""
    x, _item_shape = op.inputs
    items = x.transpose([*range(1, x.rank), 0])
    spare_item = [0] * (x.rank - 1) + [1]
    return b.pad(items, before=[0] * x.rank, after=spare_item)


@handles("DenseTensorListLength")
def length(b: Builder, op: Op) -> Value:
    """len(items)."""
    (items,) = op.inputs
    return _length(b, items)


@handles("DenseTensorListResize")
def resize(b: Builder, op: Op) -> Value:
    """The list cut to a new length, or extended to it with zeros."""
    items, new_length = op.inputs
    return _resized(b, items, new_length.cast(np.int64))


@handles("DenseTensorListGetItem")
def get_item(b: Builder, op: Op) -> Value:
    """items[index]."""
    items, index, _item_shape = op.inputs
    return _broadcast(b, items.take(index, axis=-1), op.outputs[0].shape)


@handles("DenseTensorListSetItem")
def set_item(b: Builder, op: Op) -> Value:
    """A copy of the list with items[index] = item. A TensorArray of dynamic size grows first."""
    items, index, item = op.inputs
    index = index.cast(np.int64)
    count = _length(b, items)
    if op.attr("resize_if_index_out_of_bounds"):
        count = b.op("Max", count, index + 1)
        items = _resized(b, items, count)
    is_written = b.arange(count + 1).eq(index)
    return b.where(is_written, item.unsqueeze(-1), items)


@handles("DenseTensorListStack")
def stack(b: Builder, op: Op) -> Value:
    """The items, without the spare one, along the first axis of a tensor."""
    items, _item_shape = op.inputs
    count, *item_shape = op.outputs[0].shape
    items = items.take(b.arange(_length(b, items)), axis=-1)
    items = _broadcast(b, items, [*item_shape, None]).declare([*item_shape, count])
    item_rank = len(item_shape)
    return items.transpose([item_rank, *range(item_rank)])
