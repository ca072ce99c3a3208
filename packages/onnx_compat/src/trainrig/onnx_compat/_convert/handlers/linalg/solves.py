"""Inverses and linear systems. Standard ONNX has no operator for any of them."""

import numpy as np

from ...._errors import Unsupported
from ..builder import Builder, Op, Value
from ..registry import handles
from .elimination import eliminate, float64_operands, identity_like, substitute

# Column minus row, for each band of a tridiagonal matrix in the order that TensorFlow stores them.
_BAND_OFFSETS = (1, 0, -1)


def _solve(b: Builder, matrix: Value, rhs: Value) -> Value:
    """Eliminate [matrix | rhs] to an upper triangular system, and substitute back."""
    size, rhs_count = matrix.size(-1), rhs.size(-1)
    reduced = eliminate(b, b.concat([matrix, rhs], axis=-1)).packed
    reduced_rhs = reduced.slice(size, size + rhs_count, axis=-1)
    return substitute(b, reduced, reduced_rhs, lower=False)


@handles("MatrixSolve")
def solve(b: Builder, op: Op) -> Value:
    """The x with A x = rhs."""
    matrix, rhs = float64_operands(op)
    return _solve(b, matrix, rhs)


@handles("MatrixInverse")
def inverse(b: Builder, op: Op) -> Value:
    """The x with A x = I."""
    (matrix,) = float64_operands(op)
    return _solve(b, matrix, identity_like(b, matrix))


@handles("MatrixTriangularSolve")
def triangular_solve(b: Builder, op: Op) -> Value:
    """The x with A x = rhs, reading one triangle of A only."""
    matrix, rhs = float64_operands(op)
    # The batch axes broadcast, and the loop's state must have its final shape from the start.
    rhs = rhs + b.full([*matrix.sizes()[:-1], 1], 0, np.float64)
    # The adjoint of a lower triangle is an upper one.
    is_lower = op.attr("lower") != op.attr("adjoint")
    return substitute(b, matrix, rhs, lower=is_lower)


@handles("MatrixSolveLs")
def least_squares(b: Builder, op: Op) -> Value:
    """The x that minimises |A x - rhs|^2 + ridge |x|^2, from the normal equations.

    With A' for the transpose, the two forms below are equal. Like TensorFlow with `fast=True`, this
    takes the one with the smaller system:

        tall A:  x = inverse(A' A + ridge I) A' rhs
        wide A:  x = A' inverse(A A' + ridge I) rhs
    """
    matrix, rhs, ridge = float64_operands(op)
    height, width = matrix.shape[-2:]
    if not op.attr("fast") or height is None or width is None:
        raise Unsupported("needs fast=True and a matrix of static size")

    def with_ridge(gram: Value) -> Value:
        return gram + ridge * identity_like(b, gram)

    transposed = matrix.swap()
    if height >= width:
        return _solve(b, with_ridge(transposed @ matrix), transposed @ rhs)
    return transposed @ _solve(b, with_ridge(matrix @ transposed), rhs)


@handles("TridiagonalSolve")
def tridiagonal_solve(b: Builder, op: Op) -> Value:
    """The x with A x = rhs, where A comes as three bands of shape (*batch, 3, size).

    The bands are spread into a full matrix, so this costs as much as a general solve.
    """
    bands, rhs = float64_operands(op)
    index = b.arange(rhs.size(-2))
    offset = index - index.unsqueeze(1)
    matrix = b.const(0, np.float64)
    for position, band_offset in enumerate(_BAND_OFFSETS):
        entry_of_each_row = bands.take(position, axis=-2).unsqueeze(-1)
        matrix = b.where(offset.eq(band_offset), entry_of_each_row, matrix)
    return _solve(b, matrix, rhs)
