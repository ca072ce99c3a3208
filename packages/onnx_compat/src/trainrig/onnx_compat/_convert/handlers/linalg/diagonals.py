"""Reads, writes and masks the diagonals of matrices.

Diagonal k holds the entries with column - row = k. So 0 is the main diagonal, and 1 the one above.

The MatrixDiag ops can also take a band of several diagonals, for which tf2onnx builds large general
graphs. The handlers here take the usual case of a single constant k, and decline the rest.
"""

import numpy as np

from ..builder import Builder, Op, Size, Value, product
from ..registry import handles

_INFER_SIZE = -1  # As MatrixDiag's number of rows or columns: make it just large enough.


def _single_offset(k: Value) -> int | None:
    """Return k, or None if it is a band (lowest, highest) or is not constant."""
    offsets = k.constant
    if offsets is None or offsets.min() != offsets.max():
        return None
    return int(offsets.min())


def _with_diagonal(
    b: Builder, background: Value, diagonal: Value, *, offset: int, height: Size, width: Size
) -> Value:
    """Return matrices that hold `diagonal` at `offset`, and `background` everywhere else."""
    rows, columns = b.arange(height), b.arange(width)
    # On or above the main diagonal, entry i lies in row i. Below it, it lies in column i. Repeat
    # each entry along that row or column, and let the mask pick the right place.
    if offset >= 0:
        positions, repeated_axis = rows, -1
    else:
        positions, repeated_axis = columns, -2
    index = b.op("Min", positions, diagonal.size(-1) - 1)  # The diagonal may be shorter.
    repeated = diagonal.take(index, axis=-1).unsqueeze(repeated_axis)
    is_on_diagonal = (columns - rows.unsqueeze(1)).eq(offset)
    return b.where(is_on_diagonal, repeated, background)


@handles("MatrixDiagV2", "MatrixDiagV3")
def diagonal_matrix(b: Builder, op: Op) -> Value | None:
    """tf.linalg.diag: square matrices with the given diagonal, and `padding` elsewhere."""
    diagonal, k, height, width, padding = op.inputs
    offset = _single_offset(k)
    if offset is None:
        return None
    for given in (height, width):
        if given.constant is None or given.constant != _INFER_SIZE:
            return None
    size = diagonal.size(-1) + abs(offset)
    return _with_diagonal(b, padding, diagonal, offset=offset, height=size, width=size)


@handles("MatrixSetDiagV2", "MatrixSetDiagV3")
def set_diagonal(b: Builder, op: Op) -> Value | None:
    """tf.linalg.set_diag: a copy of the matrices with one diagonal replaced."""
    matrix, diagonal, k = op.inputs
    offset = _single_offset(k)
    if offset is None:
        return None
    height, width = matrix.size(-2), matrix.size(-1)
    return _with_diagonal(b, matrix, diagonal, offset=offset, height=height, width=width)


@handles("MatrixDiagPartV2", "MatrixDiagPartV3")
def matrix_diagonal(b: Builder, op: Op) -> Value | None:
    """tf.linalg.diag_part. In a flattened matrix, a diagonal's entries are width + 1 apart."""
    matrix, k, _padding = op.inputs
    offset = _single_offset(k)
    if offset is None:
        return None
    *batch, height, width = matrix.sizes()
    length = b.smaller(height + min(offset, 0), width - max(offset, 0))
    # It starts in the top row, or else in the left column.
    start = offset if offset >= 0 else -offset * width
    flat = matrix.reshape([*batch, height * width])
    return flat.take(b.arange(length) * (width + 1) + start, axis=-1)


@handles("MatrixBandPart")
def band(b: Builder, op: Op) -> Value:
    """Keep `below` diagonals under the main one and `above` over it, and zero the rest.

    A negative number keeps that whole side. tf2onnx multiplies by a mask, so a NaN or an infinity
    outside the band gives NaN.
    """
    x = op.inputs[0]
    below = op.inputs[1].cast(np.int64)
    above = op.inputs[2].cast(np.int64)
    offset = b.arange(x.size(-1)) - b.arange(x.size(-2)).unsqueeze(1)
    is_high_enough = (below < 0) | (-offset <= below)
    is_low_enough = (above < 0) | (offset <= above)
    return b.where(is_high_enough & is_low_enough, x, 0)


@handles("Diag")
def diagonal_tensor(b: Builder, op: Op) -> Value:
    """tf.linalg.tensor_diag: y[i, j, i, j] = x[i, j], at any rank. tf2onnx has no handler.

    That is the diagonal matrix of the flattened x, reshaped.
    """
    (x,) = op.inputs
    sizes = x.sizes()
    index = b.arange(product(sizes))
    matrix = b.where(index.unsqueeze(1).eq(index), x.reshape([-1]), 0)
    return matrix.reshape([*sizes, *sizes])


@handles("DiagPart")
def tensor_diagonal(b: Builder, op: Op) -> Value:
    """tf.linalg.tensor_diag_part: y[i, j] = x[i, j, i, j], at any rank. tf2onnx has no handler."""
    (x,) = op.inputs
    sizes = x.sizes()[: x.rank // 2]
    count = product(sizes)
    return x.reshape([-1]).take(b.arange(count) * (count + 1)).reshape(sizes)
