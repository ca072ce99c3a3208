"""Products of two tensors: `einsum` as one matrix product, and the cross product.

The axes of an einsum fall into four groups. In attention's "bqhd,bkhd->bhqk" they are:

    batch   b h   in both inputs and in the result
    left    q     in the first input and in the result
    right   k     in the second input and in the result
    summed  d     in both inputs, and not in the result

Once its inputs are transposed to (batch, left, summed) and (batch, summed, right), the einsum is a
MatMul. Its result, (batch, left, right), is then transposed to the order that was asked for.
"""

from collections.abc import Sequence

import numpy as np

from ..builder import Builder, Op, Value, product
from ..registry import handles

_ELLIPSIS = "..."
# Names for the axes under an ellipsis. They are counted from the right, as such axes broadcast.
_ELLIPSIS_LABELS = "9876543210"


def _labels(term: str, rank: int) -> str:
    """Return one character for each axis of a tensor.

    >>> _labels("...ij", rank=4), _labels("...ij", rank=3), _labels("ij", rank=2)
    ('10ij', '0ij', 'ij')
    """
    hidden_count = rank - (len(term) - len(_ELLIPSIS))
    hidden = _ELLIPSIS_LABELS[len(_ELLIPSIS_LABELS) - hidden_count :]
    return term.replace(_ELLIPSIS, hidden)


def _is_matrix_product(first: str, second: str, result: str) -> bool:
    """Tell whether every axis belongs to one of the four groups.

    >>> _is_matrix_product("ij", "jk", "ik")
    True
    >>> _is_matrix_product("ii", "ik", "k")  # This takes a diagonal.
    False
    >>> _is_matrix_product("ij", "jk", "i")  # This sums k, which only one input has.
    False
    """
    for labels in (first, second, result):
        if len(set(labels)) < len(labels):
            return False
    in_one_input = set(first) ^ set(second)
    return in_one_input <= set(result)


def _transposed(x: Value, labels: Sequence[str], *, to: Sequence[str]) -> Value:
    if list(labels) == list(to):
        return x
    return x.transpose([labels.index(label) for label in to])


@handles("Einsum")
def einsum(b: Builder, op: Op) -> Value | None:
    """tf.einsum of two tensors.

    tf2onnx's own decomposition searches over all orders of the letters, which takes half a minute
    for attention over an image.
    """
    terms = op.attr("equation").replace(" ", "").replace("->", ",").split(",")
    if len(terms) != 3:
        return None
    x, y = op.inputs
    (output,) = op.outputs
    if not (x.has_known_rank and y.has_known_rank and output.has_known_rank):
        return None
    first = _labels(terms[0], x.rank)
    second = _labels(terms[1], y.rank)
    result = _labels(terms[2], output.rank)
    if not _is_matrix_product(first, second, result):
        return None

    batch = [label for label in result if label in first and label in second]
    left = [label for label in result if label not in second]
    right = [label for label in result if label not in first]
    summed = [label for label in first if label not in result]

    is_quantized = False
    x_bytes = _as_bytes(b, x) if summed and x.constant is None else None
    if x_bytes is not None and (y_bytes := _as_bytes(b, y)) is not None:
        x, y, is_quantized = x_bytes, y_bytes, True
    x = _transposed(x, first, to=batch + left + summed)
    y = _transposed(y, second, to=batch + summed + right)
    if summed:
        ranks = {"batch_rank": len(batch), "summed_rank": len(summed)}
        z = _matrix_product(x, y, **ranks, is_quantized=is_quantized)
    else:
        z = _outer_product(x, y, batch_rank=len(batch), right_rank=len(right))
    return _transposed(z, batch + left + right, to=result)


def _as_bytes(b: Builder, x: Value) -> Value | None:
    """Recognise a quantized operand, which Keras casts to float as TensorFlow's einsum needs it."""
    if x.producer.type == "Cast" and x.producer.inputs[0].dtype == np.int8:
        return x.producer.inputs[0]
    if x.constant is not None and np.isin(x.constant, np.arange(-128, 128)).all():
        return b.const(x.constant, np.int8)  # The cast of a small kernel was folded.
    return None


def _outer_product(x: Value, y: Value, *, batch_rank: int, right_rank: int) -> Value:
    """Multiply (batch, left) by (batch, right), each a group of axes, through broadcasting."""
    left_axes = range(batch_rank, x.rank)
    right_axes = range(x.rank, x.rank + right_rank)
    return x.unsqueeze(*right_axes) * y.unsqueeze(*left_axes)


def _matrix_product(
    x: Value, y: Value, *, batch_rank: int, summed_rank: int, is_quantized: bool
) -> Value:
    """Multiply (batch, left, summed) by (batch, summed, right), each a group of axes.

    MatMul wants one axis for each group but the batch. Reshapes are added only where they differ.
    """
    x_sizes, y_sizes = x.sizes(), y.sizes()
    left = x_sizes[batch_rank:-summed_rank]
    right = y_sizes[batch_rank + summed_rank :]
    depth = product(y_sizes[batch_rank : batch_rank + summed_rank])

    # Without batch axes y is a plain matrix, and MatMul takes an x of any rank against that.
    rows = left if left and batch_rank == 0 else [product(left)]
    reshapes_left = len(left) != len(rows)
    reshapes_summed = summed_rank != 1
    reshapes_right = len(right) != 1

    if reshapes_left or reshapes_summed:
        x = x.reshape([*x_sizes[:batch_rank], *rows, depth])
    if reshapes_summed or reshapes_right:
        y = y.reshape([*y_sizes[:batch_rank], depth, product(right)])
    z = x.b.op("MatMulInteger", x, y) if is_quantized else x @ y
    if reshapes_left or reshapes_right:
        # The batch sizes are read from z, since those of x and y may have been broadcast.
        z = z.reshape([*z.sizes()[:batch_rank], *left, *right])
    return z


@handles("Cross")
def cross(b: Builder, op: Op) -> Value:
    """z[i] = x[i + 1] y[i + 2] - x[i + 2] y[i + 1], with indices mod 3. tf2onnx has no handler."""
    x, y = op.inputs
    plus_one, plus_two = np.array([1, 2, 0]), np.array([2, 0, 1])
    forward = x.take(plus_one, axis=-1) * y.take(plus_two, axis=-1)
    backward = x.take(plus_two, axis=-1) * y.take(plus_one, axis=-1)
    return forward - backward
