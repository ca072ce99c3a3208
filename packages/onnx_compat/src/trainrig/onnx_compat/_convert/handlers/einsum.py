"""Einsum of two tensors as one matrix product.

tf2onnx's own decomposition searches over all orders of the letters, which takes half a minute for
attention over an image.
"""

from collections.abc import Sequence

from .builder import Builder, Op, Value, product
from .registry import handles


def _arranged(x: Value, letters: Sequence[str], order: Sequence[str]) -> Value:
    if list(letters) == list(order):
        return x
    return x.transpose([letters.index(letter) for letter in order])


@handles("Einsum")
def einsum(b: Builder, op: Op) -> Value | None:
    terms = op.attr("equation").replace(" ", "").replace("->", ",").split(",")
    tensors = [*op.inputs, *op.outputs]
    if len(terms) != 3 or any(b.graph.get_shape(x.name) is None for x in tensors):
        return None
    # The axes under an ellipsis get digits, counted from the right as they broadcast.
    first, second, result = (
        list(term.replace("...", "9876543210"[10 - (x.rank - len(term) + 3) :]))
        for term, x in zip(terms, tensors, strict=True)
    )
    repeats = any(len(set(term)) < len(term) for term in (first, second, result))
    if repeats or not set(first) ^ set(second) <= set(result):
        return None
    batch = [c for c in result if c in first and c in second]
    summed = [c for c in first if c not in result]
    left = [c for c in result if c not in second]
    right = [c for c in result if c not in first]
    x = _arranged(op.inputs[0], first, batch + left + summed)
    y = _arranged(op.inputs[1], second, batch + summed + right)
    if not summed:
        x = x.unsqueeze(*range(x.rank, x.rank + len(right)))
        z = x * y.unsqueeze(*range(len(batch), len(batch) + len(left)))
    else:
        z = _matrix_product(x, y, len(batch), len(summed))
    return _arranged(z, batch + left + right, result)


def _matrix_product(x: Value, y: Value, batch: int, summed: int) -> Value:
    """Multiply (batch, left, summed) by (batch, summed, right), each a group of axes."""
    x_sizes, y_sizes = x.sizes(), y.sizes()
    left, right = x_sizes[batch:-summed], y_sizes[batch + summed :]
    depth = product(y_sizes[batch : batch + summed])
    rows = left if left and not batch else [product(left)]  # Against a matrix, any rank will do.
    if (len(left), summed) != (len(rows), 1):
        x = x.reshape([*x_sizes[:batch], *rows, depth])
    if (summed, len(right)) != (1, 1):
        y = y.reshape([*y_sizes[:batch], depth, product(right)])
    z = x @ y
    if (len(left), len(right)) == (len(rows), 1):
        return z
    return z.reshape([*z.sizes()[:batch], *left, *right])
