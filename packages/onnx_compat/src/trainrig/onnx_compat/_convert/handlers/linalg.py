"""Factorisations and solves, as one ONNX Loop over the columns, in float64.

Where TensorFlow raises for a singular matrix, these give infinity or NaN.
"""

import math
from collections.abc import Sequence

import numpy as np

from ..._errors import Unsupported
from .builder import Builder, Op, Value
from .registry import handles


def _identity(b: Builder, like: Value) -> Value:
    """One identity matrix for each matrix of `like`, with as many rows."""
    *batch, size, _ = like.sizes()
    rows = b.arange(size)
    return rows.unsqueeze(1).eq(rows).cast(like.dtype).expand([*batch, size, size])


def _eliminate(b: Builder, matrix: Value) -> list[Value]:
    """LU with partial pivoting, in place. Columns past the square are carried along.

    Also returns the sign of the permutation.
    """
    rows, columns = b.arange(matrix.size(-2)), b.arange(matrix.size(-1))

    def step(j: Value, m: Value, sign: Value) -> Sequence[Value]:
        best = b.op("ArgMax", b.where(rows >= j, abs(m.take(j, -1)), -1), axis=-1)
        order = b.where(rows.eq(j), best, b.where(rows.eq(best), j, rows))
        m = b.op("GatherElements", m, order.unsqueeze(-1).expand(m.sizes()), axis=-2)
        row = m.take(j, -2).unsqueeze(-2)
        pivot = row.take(j, -1)
        factor = (m.take(j, -1) / b.where(pivot.eq(0), 1, pivot)).unsqueeze(-1)
        below = b.where(columns.eq(j), factor, b.where(columns > j, m - factor * row, m))
        return b.where(rows.unsqueeze(1) > j, below, m), b.where(best.eq(j), sign, -sign)

    ones = b.const(1, matrix.dtype).expand([*matrix.sizes()[:-2], 1])
    return b.loop(matrix.size(-2), [matrix, ones], step)


def _substitute(b: Builder, triangle: Value, rhs: Value, *, lower: bool) -> Value:
    size = triangle.size(-2)
    rows = b.arange(size).unsqueeze(1)

    def step(done: Value, x: Value) -> Sequence[Value]:
        j = done if lower else size - 1 - done
        column = triangle.take(j, -1).unsqueeze(-1)
        solved = (x.take(j, -2) / column.take(j, -2)).unsqueeze(-2)
        pending = rows > j if lower else rows < j
        return [b.where(rows.eq(j), solved, b.where(pending, x - column * solved, x))]

    return b.loop(size, [rhs], step)[0]


def _solve(b: Builder, matrix: Value, rhs: Value) -> Value:
    size, count = matrix.size(-1), rhs.size(-1)
    reduced, _ = _eliminate(b, b.concat([matrix, rhs], -1))
    return _substitute(b, reduced, reduced.slice(size, size + count, -1), lower=False)


def _operands(op: Op) -> list[Value]:
    matrix, *rest = (value.cast(np.float64) for value in op.inputs)
    return [matrix.swap() if op.attr("adjoint") else matrix, *rest]


@handles("MatrixInverse")
def inverse(b: Builder, op: Op) -> Value:
    (matrix,) = _operands(op)
    return _solve(b, matrix, _identity(b, matrix))


@handles("MatrixSolve")
def solve(b: Builder, op: Op) -> Value:
    return _solve(b, *_operands(op))


@handles("MatrixTriangularSolve")
def triangular_solve(b: Builder, op: Op) -> Value:
    matrix, rhs = _operands(op)
    rhs = rhs + b.const(0.0).expand([*matrix.sizes()[:-1], 1])  # Batch axes broadcast.
    return _substitute(b, matrix, rhs, lower=op.attr("lower") != op.attr("adjoint"))


@handles("MatrixSolveLs")
def least_squares(b: Builder, op: Op) -> Value:
    matrix, rhs, ridge = _operands(op)
    rows, columns = matrix.shape[-2:]
    if not op.attr("fast") or rows is None or columns is None:
        raise Unsupported("needs fast=True and a matrix of static size")
    flipped = matrix.swap()
    gram = flipped @ matrix if rows >= columns else matrix @ flipped
    gram = gram + ridge * _identity(b, gram)
    return _solve(b, gram, flipped @ rhs) if rows >= columns else flipped @ _solve(b, gram, rhs)


@handles("TridiagonalSolve")
def tridiagonal_solve(b: Builder, op: Op) -> Value:
    diagonals, rhs = _operands(op)
    columns = b.arange(rhs.size(-2))
    offset = columns - columns.unsqueeze(1)
    matrix = b.const(0.0)
    for band in range(3):
        matrix = b.where(offset.eq(1 - band), diagonals.take(band, -2).unsqueeze(-1), matrix)
    return _solve(b, matrix, rhs)


@handles("MatrixDeterminant", "LogMatrixDeterminant")
def determinant(b: Builder, op: Op) -> Value | Sequence[Value] | None:
    if op.type == "MatrixDeterminant" and op.inputs[0].dtype == np.float32:
        return None
    reduced, sign = _eliminate(b, *_operands(op))
    diagonal = (reduced * _identity(b, reduced)).reduce("Sum", -1)
    if op.type == "MatrixDeterminant":
        return sign.take(0, -1) * diagonal.reduce("Prod", -1)
    sign = sign.take(0, -1) * b.op("Sign", diagonal).reduce("Prod", -1)
    return sign, b.op("Log", abs(diagonal)).reduce("Sum", -1)


@handles("Lu")
def lu(b: Builder, op: Op) -> Sequence[Value]:
    (matrix,) = _operands(op)
    size = matrix.size(-1)
    reduced, _ = _eliminate(b, b.concat([matrix, _identity(b, matrix)], -1))
    factors = reduced.slice(0, size, -1)
    # The identity has become inverse(L) P, so multiplying by L leaves the permutation.
    columns = b.arange(size)
    lower = b.where(columns.unsqueeze(1) > columns, factors, _identity(b, matrix))
    return factors, b.op("ArgMax", lower @ reduced.slice(size, 2 * size, -1), axis=-1, keepdims=0)


@handles("Cholesky")
def cholesky(b: Builder, op: Op) -> Value:
    (matrix,) = _operands(op)
    index = b.arange(matrix.size(-1))

    def step(j: Value, m: Value) -> Sequence[Value]:
        column = m.take(j, -1)
        column = b.where(index >= j, column / b.op("Sqrt", column.take(j, -1).unsqueeze(-1)), 0)
        rest = b.where(index > j, m - column.unsqueeze(-1) * column.unsqueeze(-2), m)
        return [b.where(index.eq(j), column.unsqueeze(-1), rest)]

    (factor,) = b.loop(matrix.size(-1), [matrix], step)
    # TensorFlow fills the whole triangle with NaN if the matrix is not positive definite.
    failed = b.op("IsNaN", factor.take(-1, -1).take(-1, -1)).unsqueeze(-1, -2)
    return b.where(failed & (index.unsqueeze(1) >= index), math.nan, factor)


@handles("Qr")
def qr(b: Builder, op: Op) -> Sequence[Value]:
    """Householder reflections, with the signs that LAPACK and Eigen choose."""
    (matrix,) = _operands(op)
    height, width = matrix.size(-2), matrix.size(-1)
    rows, steps = b.arange(height), b.smaller(height, width)

    def step(j: Value, q: Value, r: Value) -> Sequence[Value]:
        column = r.take(j, -1)
        head, tail = column.take(j, -1).unsqueeze(-1), b.where(rows > j, column, 0)
        tail_norm = (tail * tail).reduce("Sum", -1, keep=True)
        norm = b.op("Sqrt", head * head + tail_norm)
        v = b.where(rows.eq(j), head + b.where(head < 0, -norm, norm), tail)
        scale = b.where(tail_norm.eq(0), 0, 2 / (v * v).reduce("Sum", -1, keep=True))
        down, across = (v * scale).unsqueeze(-1), v.unsqueeze(-2)
        return q - (q @ down) * across, r - down * (across @ r)

    q, r = b.loop(steps, [_identity(b, matrix), matrix], step)
    r = b.where(rows.unsqueeze(1) <= b.arange(width), r, 0)
    return (q, r) if op.attr("full_matrices") else (q.slice(0, steps, -1), r.slice(0, steps, -2))


@handles("Cross")
def cross(b: Builder, op: Op) -> Value:
    x, y = op.inputs
    ahead, behind = np.array([1, 2, 0]), np.array([2, 0, 1])
    return x.take(ahead, -1) * y.take(behind, -1) - x.take(behind, -1) * y.take(ahead, -1)
