"""Ops that move elements about or build tensors from indices."""

from collections.abc import Sequence

import numpy as np

from .builder import Builder, Op, Size, Value, product
from .registry import handles


@handles("OneHot")
def one_hot(b: Builder, op: Op) -> Value:
    """ONNX counts negative indices from the end; TensorFlow gives them a row of `off`."""
    indices, depth, on, off = op.inputs
    axis = op.attr("axis", -1)
    classes = b.arange(depth.scalar())
    if axis != -1:
        classes = classes.unsqueeze(*range(1, indices.rank + 1 - axis))
    return b.where(indices.cast(np.int64).unsqueeze(axis).eq(classes), on, off)


@handles("Roll")
def roll(b: Builder, op: Op) -> Value:
    x, shifts, axes = op.inputs
    shifts = shifts.cast(np.int64).reshape([-1])
    for i, axis in enumerate(axes.static("axis").ravel().tolist()):
        size = x.size(axis)
        x = x.take(b.op("Mod", b.arange(size) - shifts.take(i), size), axis)
    return x


@handles("MirrorPad")
def mirror_pad(b: Builder, op: Op) -> Value | None:
    if op.attr("mode") == "REFLECT":
        return None
    x, paddings = op.inputs
    for axis in range(x.rank):
        if paddings.constant is not None and not paddings.constant[axis].any():
            continue
        before, after = (paddings.take(axis).entry(side) for side in (0, 1))
        size = x.size(axis)
        index = b.arange(size + before + after) - before
        x = x.take(b.op("Min", b.op("Max", index, -1 - index), 2 * size - 1 - index), axis)
    return x


@handles("BroadcastArgs")
def broadcast_shapes(b: Builder, op: Op) -> Value:
    length = op.outputs[0].size(0) if op.outputs[0].shape[0] is not None else None
    if length is None:
        length = b.op("Max", *(b.lift(shape.size(0), np.int64) for shape in op.inputs))
    first, second = (b.pad(shape - 1, [length - shape.size(0)], [0]) + 1 for shape in op.inputs)
    return b.where(first.eq(1), second, first)


@handles("Rank")
def rank(b: Builder, op: Op) -> Value:
    return b.op("Size", b.op("Shape", op.inputs[0]))


@handles("ShapeN")
def shapes(b: Builder, op: Op) -> Sequence[Value]:
    return [b.op("Shape", x) for x in op.inputs]


@handles("Diag")
def diagonal_tensor(b: Builder, op: Op) -> Value:
    sizes = op.inputs[0].sizes()
    index = b.arange(product(sizes))
    matrix = b.where(index.unsqueeze(1).eq(index), op.inputs[0].reshape([-1]), 0)
    return matrix.reshape(sizes + sizes)


@handles("DiagPart")
def tensor_diagonal(b: Builder, op: Op) -> Value:
    (x,) = op.inputs
    sizes = x.sizes()[: x.rank // 2]
    count = product(sizes)
    return x.reshape([-1]).take(b.arange(count) * (count + 1)).reshape(sizes)


@handles("MatrixBandPart")
def band(b: Builder, op: Op) -> Value:
    x = op.inputs[0]
    below, above = (limit.cast(np.int64) for limit in op.inputs[1:])
    offset = b.arange(x.size(-1)) - b.arange(x.size(-2)).unsqueeze(1)
    return b.where(((below < 0) | (-offset <= below)) & ((above < 0) | (offset <= above)), x, 0)


@handles("UnravelIndex")
def unravel_index(b: Builder, op: Op) -> Value:
    flat, sizes = op.inputs
    digits = []
    for axis in reversed(range(sizes.shape[0] or 0)):
        digits.append(b.op("Mod", flat, sizes.take(axis)))
        flat = flat // sizes.take(axis)
    return b.stack(digits[::-1], 0)


def _single_diagonal(op: Op, position: int) -> int | None:
    """Return the offset of the diagonal, unless the op asks for a band of them."""
    offsets = op.inputs[position].constant
    if offsets is None or offsets.min() != offsets.max():
        return None
    return int(offsets.min())


def _with_diagonal(
    b: Builder, rest: Value, diagonal: Value, k: int, rows: Size, columns: Size
) -> Value:
    """Put `diagonal` on the k-th diagonal of a matrix of the given size."""
    row, column = b.arange(rows).unsqueeze(1), b.arange(columns)
    index = b.op("Min", b.arange(rows if k >= 0 else columns), diagonal.size(-1) - 1)
    return b.where(
        (column - row).eq(k), diagonal.take(index, -1).unsqueeze(-1 if k >= 0 else -2), rest
    )


@handles("MatrixDiagV2", "MatrixDiagV3")
def diagonal_matrix(b: Builder, op: Op) -> Value | None:
    diagonal, _, rows, columns, padding = op.inputs
    k = _single_diagonal(op, 1)
    if k is None or any(n.constant is None or n.constant != -1 for n in (rows, columns)):
        return None
    size = diagonal.size(-1) + abs(k)
    return _with_diagonal(b, padding, diagonal, k, size, size)


@handles("MatrixSetDiagV2", "MatrixSetDiagV3")
def set_diagonal(b: Builder, op: Op) -> Value | None:
    matrix, diagonal, _ = op.inputs
    if (k := _single_diagonal(op, 2)) is None:
        return None
    return _with_diagonal(b, matrix, diagonal, k, matrix.size(-2), matrix.size(-1))


@handles("MatrixDiagPartV2", "MatrixDiagPartV3")
def matrix_diagonal(b: Builder, op: Op) -> Value | None:
    if (k := _single_diagonal(op, 1)) is None:
        return None
    *batch, rows, columns = op.inputs[0].sizes()
    steps = b.arange(b.smaller(rows + min(k, 0), columns - max(k, 0)))
    flat = op.inputs[0].reshape([*batch, rows * columns])
    return flat.take(steps * (columns + 1) + (k if k >= 0 else -k * columns), -1)
