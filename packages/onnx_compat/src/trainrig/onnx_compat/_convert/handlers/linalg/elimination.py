"""Gaussian elimination and substitution, the two loops behind every solve."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..builder import Builder, Op, Value


class Elimination(NamedTuple):
    """The factors of P A = L U, where P reorders the rows."""

    # U on and above the diagonal, and L below it. The diagonal of L is all ones, and is not stored.
    packed: Value
    # The determinant of P, 1 or -1, of shape (*batch, 1).
    permutation_sign: Value


def float64_operands(op: Op) -> list[Value]:
    """Return the op's inputs in float64, with the first transposed if it asks for `adjoint`."""
    operands = [value.cast(np.float64) for value in op.inputs]
    if op.attr("adjoint"):
        operands[0] = operands[0].swap()
    return operands


def identity_like(b: Builder, matrix: Value) -> Value:
    """Return an identity matrix for each matrix of a batch, with as many rows."""
    *batch, height, _ = matrix.sizes()
    index = b.arange(height)
    identity = index.unsqueeze(1).eq(index).cast(matrix.dtype)
    return identity.expand([*batch, height, height])


def eliminate(b: Builder, matrix: Value) -> Elimination:
    """Factorise with partial pivoting.

    The matrix may be wider than it is high. The further columns undergo the same row operations,
    so [A | B] ends with inverse(L) P B in the place of B.
    """
    rows = b.arange(matrix.size(-2))
    columns = b.arange(matrix.size(-1))

    def clear_column(j: Value, m: Value, sign: Value) -> Sequence[Value]:
        # Exchange row j for the row, at or below it, with the largest entry in column j.
        candidates = b.where(rows >= j, abs(m.take(j, axis=-1)), -1)
        best = b.op("ArgMax", candidates, axis=-1)
        order = b.where(rows.eq(j), best, b.where(rows.eq(best), j, rows))
        m = b.op("GatherElements", m, order.unsqueeze(-1).expand(m.sizes()), axis=-2)
        sign = b.where(best.eq(j), sign, -sign)

        # A pivot of 0 has only zeros below it. Dividing those by 1 keeps the matrix finite, so that
        # the determinant of a singular matrix comes out as 0.
        pivot_row = m.take(j, axis=-2).unsqueeze(-2)
        pivot = pivot_row.take(j, axis=-1)
        multipliers = (m.take(j, axis=-1) / b.where(pivot.eq(0), 1, pivot)).unsqueeze(-1)

        # Subtract the pivot row from the rows below it, and store L where the zeros would be.
        subtracted = b.where(columns > j, m - multipliers * pivot_row, m)
        rows_below = b.where(columns.eq(j), multipliers, subtracted)
        return b.where(rows.unsqueeze(1) > j, rows_below, m), sign

    batch = matrix.sizes()[:-2]
    ones = b.full([*batch, 1], 1, matrix.dtype)
    packed, sign = b.loop(matrix.size(-2), [matrix, ones], clear_column)
    return Elimination(packed, sign)


def substitute(b: Builder, triangle: Value, rhs: Value, *, lower: bool) -> Value:
    """Solve `triangle @ x = rhs`. The entries of the other triangle are ignored."""
    size = triangle.size(-2)
    row = b.arange(size).unsqueeze(1)

    def solve_row(step: Value, x: Value) -> Sequence[Value]:
        # x holds the solution in the rows that are done, and what is left of `rhs` in the others.
        if lower:
            j = step
            is_pending = row > j
        else:
            j = size - 1 - step
            is_pending = row < j
        column = triangle.take(j, axis=-1).unsqueeze(-1)
        solved = (x.take(j, axis=-2) / column.take(j, axis=-2)).unsqueeze(-2)
        x = b.where(is_pending, x - column * solved, x)
        return [b.where(row.eq(j), solved, x)]

    (solution,) = b.loop(size, [rhs], solve_row)
    return solution
