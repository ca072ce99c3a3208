"""TensorArrays as dense tensors, for the uses that tf2onnx cannot turn into a loop's outputs.

The items lie along the last axis, so that a list whose item shape is not known yet can broadcast
to it. One spare item of zeros at the end fills the gaps when a list grows. Each write copies the
list, so a loop over n items takes time in n squared.
"""

import numpy as np

from .builder import Builder, Op, Value
from .registry import handles


def _length(b: Builder, items: Value) -> Value:
    return b.op("Shape", items).take(-1).declare([]) - 1


def _resized(b: Builder, items: Value, length: Value) -> Value:
    index, old = b.arange(length + 1), _length(b, items)
    return items.take(b.where(index < b.op("Min", length, old), index, old), -1)


@handles("DenseTensorListReserve")
def reserve(b: Builder, op: Op) -> Value:
    return b.const(0, op.outputs[0].dtype).expand([op.inputs[1].scalar() + 1])


@handles("DenseTensorListFromTensor")
def from_tensor(b: Builder, op: Op) -> Value:
    x = op.inputs[0]
    return b.pad(x.transpose([*range(1, x.rank), 0]), [0] * x.rank, [*[0] * (x.rank - 1), 1])


@handles("DenseTensorListLength")
def length(b: Builder, op: Op) -> Value:
    return _length(b, op.inputs[0])


@handles("DenseTensorListResize")
def resize(b: Builder, op: Op) -> Value:
    return _resized(b, op.inputs[0], op.inputs[1].cast(np.int64))


@handles("DenseTensorListGetItem")
def get_item(b: Builder, op: Op) -> Value:
    item, shape = op.inputs[0].take(op.inputs[1], -1), op.outputs[0].shape
    return b.op("Expand", item, b.vector([size or 1 for size in shape]))


@handles("DenseTensorListSetItem")
def set_item(b: Builder, op: Op) -> Value:
    items, index, item = op.inputs
    index, size = index.cast(np.int64), _length(b, items)
    if op.attr("resize_if_index_out_of_bounds"):
        size = b.op("Max", size, index + 1)
        items = _resized(b, items, size)
    return b.where(b.arange(size + 1).eq(index), item.unsqueeze(-1), items)


@handles("DenseTensorListStack")
def stack(b: Builder, op: Op) -> Value:
    items, (count, *shape) = op.inputs[0], op.outputs[0].shape
    items = items.take(b.arange(_length(b, items)), -1)
    items = b.op("Expand", items, b.vector([*(size or 1 for size in shape), 1]))
    return items.declare([*shape, count]).transpose([len(shape), *range(len(shape))])
