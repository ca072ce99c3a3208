"""Computes the results of an op at export time, where they do not depend on the model's inputs.

TensorFlow itself runs the op, so the result is exactly what the model would compute.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from .._core.tensorflow_private import is_stateful, run_eagerly
from .graph_builder import Item, Known

RESOURCE_READS = frozenset(
    [
        "ReadVariableOp",
        "ResourceGather",
        "ResourceGatherNd",
        "VariableShape",
        "LookupTableFindV2",
        "LookupTableSizeV2",
    ]
)
"""The ops that read a variable or a table. TensorFlow calls them stateful, but they are safe."""

# Runtimes recognise the quantization ops around a weight, so they must stay in the graph.
_NEVER_EVALUATED = ("FakeQuant", "QuantizeAndDequantize", "Placeholder")

# A result goes into the file, so tiling a scalar to a gigabyte is better left to run time. An op
# is evaluated if its results are small, or at most a few times as large as its inputs.
_SMALL_BYTES = 1 << 18
_MOST_GROWTH = 2


def evaluate(op: Any, inputs: Sequence[Item]) -> list[Known] | None:
    """Return the values of all outputs of `op`, or None if it has to run with the model."""
    return _from_static_shape(op) or _from_values(op, inputs) or _from_static_axes(op, inputs)


def _from_static_shape(op: Any) -> list[Known] | None:
    """Answer a question about a shape that is static, whether or not the values are known."""
    if op.type not in ("Shape", "Size", "Rank"):
        return None
    shape = op.inputs[0].shape
    if op.type == "Rank" and shape.rank is not None:
        value = shape.rank
    elif not shape.is_fully_defined():
        return None
    elif op.type == "Size":
        value = shape.num_elements()
    else:
        value = shape.as_list()
    return [Known(tf.constant(value, op.outputs[0].dtype))]


def _from_values(op: Any, inputs: Sequence[Item]) -> list[Known] | None:
    """Run an op whose inputs are all known."""
    values = [item.tensor for item in inputs if isinstance(item, Known)]
    if len(values) < len(inputs) or op.type.startswith(_NEVER_EVALUATED):
        return None
    if _widens_bytes_for_einsum(op):
        return None
    # A file cannot hold a TensorArray or a handle as a constant.
    if any(output.dtype in (tf.variant, tf.resource) for output in op.outputs):
        return None
    if op.type not in RESOURCE_READS:
        most_bytes = max(_SMALL_BYTES, _MOST_GROWTH * _bytes(values))
        if _bytes(op.outputs) > most_bytes or is_stateful(op):
            return None

    try:
        return list(map(Known, run_eagerly(op, values)))
    except (tf.errors.NotFoundError, tf.errors.UnimplementedError, tf.errors.InvalidArgumentError):
        return None  # It has no CPU kernel, or sits in a branch that is never taken.


def _widens_bytes_for_einsum(op: Any) -> bool:
    """Keras casts a quantized kernel, as TensorFlow has no int8 einsum. The handler undoes it."""
    if op.type != "Cast" or op.inputs[0].dtype != tf.int8:
        return False
    return any(reader.type == "Einsum" for reader in op.outputs[0].consumers())


def _from_static_axes(op: Any, inputs: Sequence[Item]) -> list[Known] | None:
    """Answer `tf.shape(x)[i]` where that axis is static though others are not."""
    if op.type != "StridedSlice" or op.inputs[0].op.type != "Shape":
        return None
    shape = op.inputs[0].op.inputs[0].shape
    if shape.rank is None:
        return None

    # Slice the shape with -1 for each dynamic axis, and see whether any of those is picked.
    sizes = [-1 if size is None else size for size in shape]
    picked = _from_values(op, [Known(tf.constant(sizes, op.inputs[0].dtype)), *inputs[1:]])
    if picked and np.all(picked[0].tensor.numpy() >= 0):
        return picked
    return None


def _bytes(tensors: Sequence[Any]) -> int:
    """Add up the sizes of tensors. One whose shape is not static counts as empty."""
    total = 0
    for tensor in tensors:
        total += (tensor.shape.num_elements() or 0) * tensor.dtype.size
    return total
