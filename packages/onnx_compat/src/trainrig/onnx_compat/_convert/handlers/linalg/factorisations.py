"""LU, Cholesky and QR, and the determinants that follow from LU. tf2onnx has only ONNX's Det."""

import math
from collections.abc import Sequence

import numpy as np

from ..builder import Builder, Op, Value
from ..registry import handles
from .elimination import eliminate, float64_operands, identity_like


def _determinant_factors(b: Builder, op: Op) -> tuple[Value, Value]:
    """Return the sign of the row exchanges, and the diagonal of U. Their product is det(A)."""
    (matrix,) = float64_operands(op)
    packed, permutation_sign = eliminate(b, matrix)
    pivots = (packed * identity_like(b, packed)).reduce("Sum", axis=-1)
    return permutation_sign.take(0, axis=-1), pivots


@handles("MatrixDeterminant")
def determinant(b: Builder, op: Op) -> Value | None:
    """det(A). tf2onnx writes a Det, which is kept for float32 and would round a float64."""
    if op.inputs[0].dtype == np.float32:
        return None
    permutation_sign, pivots = _determinant_factors(b, op)
    return permutation_sign * pivots.reduce("Prod", axis=-1)


@handles("LogMatrixDeterminant")
def log_determinant(b: Builder, op: Op) -> Sequence[Value]:
    """The sign of det(A), and log |det(A)| as a sum of logarithms, which cannot overflow."""
    permutation_sign, pivots = _determinant_factors(b, op)
    sign = permutation_sign * b.op("Sign", pivots).reduce("Prod", axis=-1)
    log_magnitude = b.op("Log", abs(pivots)).reduce("Sum", axis=-1)
    return sign, log_magnitude


@handles("Lu")
def lu(b: Builder, op: Op) -> Sequence[Value]:
    """L and U of P A = L U, packed into one matrix, and P as the source of each row."""
    (matrix,) = float64_operands(op)
    size = matrix.size(-1)
    identity = identity_like(b, matrix)
    reduced = eliminate(b, b.concat([matrix, identity], axis=-1)).packed
    packed = reduced.slice(0, size, axis=-1)

    # The appended identity has become inverse(L) P, so multiplying it by L leaves P.
    index = b.arange(size)
    lower = b.where(index.unsqueeze(1) > index, packed, identity)
    permutation = lower @ reduced.slice(size, 2 * size, axis=-1)
    return packed, b.op("ArgMax", permutation, axis=-1, keepdims=0)


@handles("Cholesky")
def cholesky(b: Builder, op: Op) -> Value:
    """The lower triangular L with L L' = A, where L' is the transpose.

    Step j divides column j by the root of its diagonal entry, which makes it a column of L. It then
    subtracts that column's outer product from the columns to its right.
    """
    (matrix,) = float64_operands(op)
    size = matrix.size(-1)
    index = b.arange(size)

    def factor_column(j: Value, m: Value) -> Sequence[Value]:
        column = m.take(j, axis=-1)
        root = b.op("Sqrt", column.take(j, axis=-1).unsqueeze(-1))
        column = b.where(index >= j, column / root, 0)
        outer_product = column.unsqueeze(-1) * column.unsqueeze(-2)
        m = b.where(index > j, m - outer_product, m)
        return [b.where(index.eq(j), column.unsqueeze(-1), m)]

    (factor,) = b.loop(size, [matrix], factor_column)

    # If A is not positive definite, some root is NaN, and that spreads to the last entry.
    # TensorFlow then fills the whole triangle with NaN.
    last_entry = factor.take(-1, axis=-1).take(-1, axis=-1)
    has_failed = b.op("IsNaN", last_entry).unsqueeze(-1, -2)
    is_in_triangle = index.unsqueeze(1) >= index
    return b.where(has_failed & is_in_triangle, math.nan, factor)


@handles("Qr")
def qr(b: Builder, op: Op) -> Sequence[Value]:
    """The orthogonal Q and upper triangular R with Q R = A, by Householder reflections.

    Step j finds the reflection H = I - 2 v v' / (v' v) that zeroes column j of R below the
    diagonal, and replaces Q by Q H and R by H R. The factors are only unique up to signs; these are
    the ones that LAPACK and Eigen choose.
    """
    (matrix,) = float64_operands(op)
    height, width = matrix.size(-2), matrix.size(-1)
    rows = b.arange(height)
    step_count = b.smaller(height, width)

    def reflect(j: Value, q: Value, r: Value) -> Sequence[Value]:
        column = r.take(j, axis=-1)
        diagonal = column.take(j, axis=-1).unsqueeze(-1)
        below = b.where(rows > j, column, 0)
        squares_below = _sum_of_squares(below)
        norm = b.op("Sqrt", diagonal * diagonal + squares_below)

        # The norm takes the sign of the diagonal entry, so that their sum cannot cancel.
        v = b.where(rows.eq(j), diagonal + b.where(diagonal < 0, -norm, norm), below)
        # A column with nothing to zero is not reflected.
        scale = b.where(squares_below.eq(0), 0, 2 / _sum_of_squares(v))

        scaled_column, row = (v * scale).unsqueeze(-1), v.unsqueeze(-2)
        return q - (q @ scaled_column) * row, r - scaled_column * (row @ r)

    q, r = b.loop(step_count, [identity_like(b, matrix), matrix], reflect)
    r = b.where(rows.unsqueeze(1) <= b.arange(width), r, 0)  # Clear what rounding left there.
    if op.attr("full_matrices"):
        return q, r
    return q.slice(0, step_count, axis=-1), r.slice(0, step_count, axis=-2)


def _sum_of_squares(vector: Value) -> Value:
    return (vector * vector).reduce("Sum", axis=-1, keep=True)
