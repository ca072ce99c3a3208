"""The eigendecomposition of symmetric matrices, by Jacobi's method. tf2onnx has no handler.

A step picks the largest entry (p, q) off the diagonal of each matrix, and rotates the rows and the
columns p and q so that it becomes 0. The diagonal tends to the eigenvalues, and the product of the
rotations to the eigenvectors.
"""

from collections.abc import Sequence

import numpy as np

from ..builder import Builder, Op, Value
from ..registry import handles
from .elimination import float64_operands, identity_like

# The method converges quadratically. With the largest entry first, float64 is reached in about
# four steps for each entry above the diagonal. This allows eight.
_STEPS_PER_SQUARED_SIZE = 4


@handles("SelfAdjointEigV2")
def symmetric_eigen(b: Builder, op: Op) -> Sequence[Value]:
    """The eigenvalues in rising order, and the eigenvectors as columns.

    Only the lower triangle is read. The sign of each eigenvector is arbitrary, and need not be the
    one that TensorFlow picks; verification refuses a model that depends on it.
    """
    (matrix,) = float64_operands(op)
    size = matrix.size(-1)
    index = b.arange(size)
    is_above = index.unsqueeze(1) < index
    symmetric = b.where(is_above, matrix.swap(), matrix).declare(matrix.shape)
    flat_sizes = [*matrix.sizes()[:-2], size * size]

    def rotate(_step: Value, a: Value, vectors: Value) -> Sequence[Value]:
        largest = b.op("ArgMax", b.where(is_above, abs(a), -1).reshape(flat_sizes), axis=-1)
        # Rows of the identity, of shape (..., 1, size).
        p = index.eq(largest // size).cast(np.float64).unsqueeze(-2)
        q = index.eq(b.op("Mod", largest, size)).cast(np.float64).unsqueeze(-2)
        cos, sin = _rotation(b, p @ a @ p.swap(), q @ a @ q.swap(), p @ a @ q.swap())

        def rotated_columns(x: Value) -> Value:
            column_p, column_q = x @ p.swap(), x @ q.swap()
            new_p, new_q = cos * column_p - sin * column_q, sin * column_p + cos * column_q
            return x * (1 - p - q) + new_p * p + new_q * q

        return rotated_columns(rotated_columns(a).declare(matrix.shape).swap()), rotated_columns(
            vectors
        )

    identity = identity_like(b, matrix)
    steps = size * (size - 1) * _STEPS_PER_SQUARED_SIZE
    diagonal, vectors = b.loop(steps, [symmetric, identity], rotate)

    unsorted = (diagonal * identity).reduce("Sum", axis=-1)
    values, order = b.node(
        "TopK", [unsorted, b.vector([size])], attr={"largest": 0}, output_count=2
    )
    if not op.attr("compute_v"):
        return values, b.const([], np.float64)
    return values, b.op(
        "GatherElements", vectors, order.unsqueeze(-2).expand_like(vectors), axis=-1
    )


def _rotation(b: Builder, app: Value, aqq: Value, apq: Value) -> tuple[Value, Value]:
    """Return the cosine and sine of the smaller of the two angles that zero the entry (p, q)."""
    ratio = (aqq - app) / (2 * apq)
    tangent = b.where(ratio < 0, b.const(-1.0), 1) / (abs(ratio) + b.op("Sqrt", ratio * ratio + 1))
    tangent = b.where(apq.eq(0), 0, tangent)
    cos = 1 / b.op("Sqrt", tangent * tangent + 1)
    return cos, tangent * cos
