"""Scatters, in which repeated indices combine as they do in TensorFlow.

tf2onnx writes them as ScatterND. onnxruntime runs that on several threads, which race on a repeated
index. So every scatter here is flattened to the rows of a matrix, and uses ScatterElements.
"""

from typing import Literal, TypeAlias

import numpy as np

from ...._errors import Unsupported
from ..builder import Builder, Op, Value, product
from ..registry import handles

Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min"]
"""How an update combines with what is there, in ONNX's words. With "none" it overwrites."""

_FIRST_OPSET: dict[Reduction, int] = {"none": 13, "add": 16, "mul": 16, "max": 18, "min": 18}

_REDUCTION_OF_OP: dict[str, Reduction] = {
    "TensorScatterUpdate": "none",
    "TensorScatterAdd": "add",
    "TensorScatterSub": "add",  # Of the negated updates.
    "TensorScatterMin": "min",
    "TensorScatterMax": "max",
}


def scatter_rows(
    b: Builder, table: Value, rows: Value, updates: Value, reduction: Reduction
) -> Value:
    """Combine `updates[i]` into `table[rows[i]]`. A row outside the table is dropped.

    Args:
        table: A matrix of shape (height, width).
        rows: An int64 vector of shape (count,).
        updates: A matrix of shape (count, width).
    """
    b.require(_FIRST_OPSET[reduction])
    height = table.size(0)
    # onnxruntime has no reductions for float16.
    working_dtype = np.float32 if table.dtype == np.float16 else table.dtype

    # Whatever is to be dropped goes to a spare row at the bottom, which is cut off afterward.
    with_spare_row = b.pad(table.cast(working_dtype), before=[0, 0], after=[1, 0])
    rows = b.where((rows >= 0) & (rows < height), rows, height)
    row_of_each_element = rows.unsqueeze(1).expand(updates.sizes())

    attributes = {}
    if reduction != "none":  # Before opset 16, even the default must not be spelled out.
        attributes["reduction"] = reduction
    result = b.op(
        "ScatterElements",
        with_spare_row,
        row_of_each_element,
        updates.cast(working_dtype),
        **attributes,
    )
    return result.slice(0, height, axis=0).declare(table.shape).cast(table.dtype)


def _scatter_nd(
    b: Builder, target: Value, indices: Value, updates: Value, reduction: Reduction
) -> Value:
    """Scatter at indices whose last axis, of length `depth`, addresses the target's first axes.

    Those axes become the rows of a table, and the others its columns. For a target of shape
    (2, 3, 4) and a depth of 2 the table is (6, 4), and the index (1, 2) is row 1 * 3 + 2.
    """
    indices = indices.cast(np.int64)
    if indices.rank == 1:  # TensorFlow reads a vector as indices of depth 1.
        indices = indices.unsqueeze(1)
    depth = indices.shape[-1]
    if depth is None:
        raise Unsupported("needs indices whose last axis is static")

    sizes = target.sizes()
    height, width = product(sizes[:depth]), product(sizes[depth:])
    count = product(indices.sizes()[:-1])
    strides = b.vector([product(sizes[axis + 1 : depth]) for axis in range(depth)])
    rows = (indices.reshape([count, depth]) * strides).reduce("Sum", axis=1)

    table = target.reshape([height, width])
    return scatter_rows(b, table, rows, updates.reshape([count, width]), reduction).reshape(sizes)


@handles(*_REDUCTION_OF_OP)
def tensor_scatter(b: Builder, op: Op) -> Value | None:
    """tf.tensor_scatter_nd_*: a copy of `target` with the updates combined into it."""
    target, indices, updates = op.inputs
    if target.dtype == object:  # Strings cannot be padded with a spare row.
        return None
    if op.type == "TensorScatterUpdate" and target.producer.type == "DequantizeLinear":
        return None  # tf2onnx can run its own ScatterND on the quantized values.
    if op.type == "TensorScatterSub":
        updates = -updates
    return _scatter_nd(b, target, indices, updates, _REDUCTION_OF_OP[op.type])


@handles("ScatterNd")
def scatter_into_zeros(b: Builder, op: Op) -> Value:
    """tf.scatter_nd, which adds up the updates of a repeated index. tf2onnx keeps just one."""
    indices, updates, shape = op.inputs
    if updates.dtype == bool:  # The sum, cast back, is their logical or.
        updates = updates.cast(np.int32)
    sizes = [shape.entry(axis) for axis in range(op.outputs[0].rank)]
    return _scatter_nd(b, b.full(sizes, 0, updates.dtype), indices, updates, "add")
