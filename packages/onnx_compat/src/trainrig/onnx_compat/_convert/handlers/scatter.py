"""Scatters, segment reductions and counts. Repeated indices combine, as in TensorFlow."""

from collections.abc import Sequence

import numpy as np

from ..._errors import Unsupported
from .builder import Builder, Op, Size, Value, product
from .registry import handles

_REDUCTIONS = {"Add": "add", "Sub": "add", "Sum": "add", "Mean": "add", "Prod": "mul"}
_REDUCTIONS |= {"Max": "max", "Min": "min", "Update": "none"}
_FIRST_OPSET = {"none": 13, "add": 16, "mul": 16, "max": 18, "min": 18}


def _scatter_rows(b: Builder, table: Value, rows: Value, updates: Value, how: str) -> Value:
    """Combine rows of `updates` into a matrix. Rows outside the matrix are dropped."""
    b.require(_FIRST_OPSET[how])
    count, dtype = table.size(0), table.dtype
    wide = np.float32 if dtype == np.float16 else dtype
    rows = b.where((rows >= 0) & (rows < count), rows, count)
    # ScatterND would need no spread-out indices, but onnxruntime runs it on several threads,
    # which race on repeated ones.
    result = b.op(
        "ScatterElements",
        b.pad(table.cast(wide), [0, 0], [1, 0]),
        rows.unsqueeze(1).expand(updates.sizes()),
        updates.cast(wide),
        **({} if how == "none" else {"reduction": how}),
    )
    return result.slice(0, count, 0).declare(table.shape).cast(dtype)


def _scatter(b: Builder, target: Value, indices: Value, updates: Value, how: str) -> Value:
    indices = indices.cast(np.int64)
    if indices.rank == 1:
        indices = indices.unsqueeze(1)
    depth, sizes = indices.shape[-1], target.sizes()
    if depth is None:
        raise Unsupported("needs indices whose last axis is static")
    count, width = product(indices.sizes()[:-1]), product(sizes[depth:])
    strides = b.vector([product(sizes[axis + 1 : depth]) for axis in range(depth)])
    rows = (indices.reshape([count, depth]) * strides).reduce("Sum", 1)
    table = target.reshape([product(sizes[:depth]), width])
    return _scatter_rows(b, table, rows, updates.reshape([count, width]), how).reshape(sizes)


def _segments(b: Builder, data: Value, ids: Value, count: Size, how: str, empty: float) -> Value:
    inner = data.sizes()[ids.rank :]
    length, width = product(ids.sizes()), product(inner)
    table = b.const(empty, data.dtype).expand([count, width])
    rows = ids.cast(np.int64).reshape([length])
    result = _scatter_rows(b, table, rows, data.reshape([length, width]), how)
    return result.reshape([count, *inner])


def _neutral(dtype: np.dtype[np.generic], how: str) -> float:
    if how in ("add", "mul"):
        return int(how == "mul")
    limits = np.finfo(dtype.name) if dtype.kind == "f" else np.iinfo(dtype.name)
    return limits.min if how == "max" else limits.max  # type: ignore[return-value]


@handles(*(f"TensorScatter{kind}" for kind in ("Update", "Add", "Sub", "Min", "Max")))
def tensor_scatter(b: Builder, op: Op) -> Value | None:
    target, indices, updates = op.inputs
    kind = op.type.removeprefix("TensorScatter")
    if target.dtype.kind == "O":
        return None
    return _scatter(b, target, indices, -updates if kind == "Sub" else updates, _REDUCTIONS[kind])


@handles("ScatterNd")
def scatter_into_zeros(b: Builder, op: Op) -> Value:
    indices, updates, shape = op.inputs
    updates = updates.cast(np.int32) if updates.dtype == bool else updates
    sizes = [shape.entry(axis) for axis in range(op.outputs[0].rank)]
    return _scatter(b, b.const(0, updates.dtype).expand(sizes), indices, updates, "add")


@handles(*(f"UnsortedSegment{kind}" for kind in ("Sum", "Prod", "Min", "Max")))
def unsorted_segments(b: Builder, op: Op) -> Value:
    data, ids, count = op.inputs
    how = _REDUCTIONS[op.type.removeprefix("UnsortedSegment")]
    return _segments(b, data, ids, count.scalar(), how, _neutral(data.dtype, how))


@handles(*(f"Segment{k}{v}" for k in ("Sum", "Prod", "Min", "Max", "Mean") for v in ("", "V2")))
def sorted_segments(b: Builder, op: Op) -> Value:
    data, ids, *given = op.inputs
    kind = op.type.removeprefix("Segment").removesuffix("V2")
    count = given[0].scalar() if given else _count_for(b, ids)
    how = _REDUCTIONS[kind]
    result = _segments(b, data, ids, count, how, _neutral(data.dtype, how))
    if kind in ("Sum", "Prod") or given:
        return result
    members = _members(b, ids, count, data.rank)
    if kind == "Mean":
        return result / b.op("Max", members, 1).cast(data.dtype)
    return b.where(members > 0, result, 0)


def _members(b: Builder, ids: Value, count: Size, rank: int = 1) -> Value:
    """Count the ids of each segment, along the first of `rank` axes."""
    ones = b.const(1, np.int64).expand(ids.sizes())
    return _segments(b, ones, ids, count, "add", 0).unsqueeze(*range(1, rank))


def _count_for(b: Builder, ids: Value) -> Value:
    return b.concat([ids.cast(np.int64), b.vector([-1])], 0).reduce("Max", 0) + 1


@handles("Bincount", "DenseBincount")
def bincount(b: Builder, op: Op) -> Value:
    values, size, weights = op.inputs
    ids, bins, dtype = values.cast(np.int64), size.scalar(), weights.dtype
    if op.type == "DenseBincount" and ids.rank == 2:
        lead: Sequence[Size] = [ids.size(0)]
        ids = b.where(ids < bins, ids + b.arange(lead[0]).unsqueeze(1) * bins, -1)
    else:
        lead = []
    length = product(ids.sizes())
    # Empty weights mean a weight of one each, and emptiness may only be known at run time.
    ones = b.const(1, dtype).expand([length])
    weights = b.concat([weights.reshape([product(weights.sizes())]), ones], 0).slice(0, length, 0)
    counts = _segments(b, weights, ids.reshape([length]), product([*lead, bins]), "add", 0)
    counts = counts.reshape([*lead, bins])
    return (counts > 0).cast(dtype) if op.attr("binary_output") else counts


@handles("HistogramFixedWidth")
def histogram(b: Builder, op: Op) -> Value:
    values, limits = (x.cast(np.float64) for x in op.inputs[:2])
    bins, low = op.inputs[2].scalar(), limits.take(0)
    last = b.lift(bins, np.float64) - 1
    ids = b.op("Floor", (values - low) / ((limits.take(1) - low) / (last + 1))).clip(0, last)
    return _members(b, ids, bins)


def _window(b: Builder, x: Value, starts: Value, sizes: Sequence[Size]) -> list[Size]:
    """XLA moves a window that sticks out back inside the tensor."""
    return [
        b.lift(starts.entry(axis), np.int64).clip(0, x.size(axis) - size)
        for axis, size in enumerate(sizes)
    ]


@handles("XlaDynamicUpdateSlice")
def update_slice(b: Builder, op: Op) -> Value:
    target, update, starts = op.inputs
    sizes = update.sizes()
    before = _window(b, target, starts, sizes)
    after = [n - size - start for n, size, start in zip(target.sizes(), sizes, before, strict=True)]
    covered = b.pad(b.const(1, np.uint8).expand(sizes), before, after).cast(bool)
    return b.where(covered, b.pad(update, before, after), target)


@handles("XlaDynamicSlice")
def dynamic_slice(b: Builder, op: Op) -> Value:
    x, starts, sizes = op.inputs
    first = b.vector(_window(b, x, starts, [sizes.entry(axis) for axis in range(x.rank)]))
    return b.op("Slice", x, first, first + sizes.cast(np.int64))


@handles("TensorStridedSliceUpdate")
def update_strided_slice(b: Builder, op: Op) -> Value:
    target, *bounds, update = op.inputs
    sizes = target.sizes()
    total = product(sizes)
    # Slicing a tensor of positions tells where each updated element goes.
    positions = b.arange(total).reshape(sizes)
    (chosen,) = b.copy(op, [positions, *bounds], [np.int64], kind="StridedSlice")
    b.graph.set_shape(chosen.name, None)
    update = b.op("Expand", update, b.op("Shape", chosen)).reshape([-1])
    return b.op("ScatterElements", target.reshape([total]), chosen.reshape([-1]), update).reshape(
        sizes
    )


@handles(
    *(f"SparseSegment{k}{n}" for k in ("Sum", "Mean", "SqrtN") for n in ("", "WithNumSegments"))
)
def sparse_segments(b: Builder, op: Op) -> Value:
    data, indices, ids, *given = op.inputs
    count = given[0].scalar() if given else _count_for(b, ids)
    total = _segments(b, data.take(indices), ids, count, "add", 0)
    if "Sum" in op.type:
        return total
    members = b.op("Max", _members(b, ids, count, data.rank), 1).cast(data.dtype)
    return total / (members if "Mean" in op.type else b.op("Sqrt", members))


@handles("SparseTensorDenseMatMul")
def sparse_product(b: Builder, op: Op) -> Value:
    indices, values, shape, dense = op.inputs
    row, dense = op.attr("adjoint_a"), dense.swap() if op.attr("adjoint_b") else dense
    terms = dense.take(indices.take(1 - row, 1)) * values.unsqueeze(1)
    return _segments(b, terms, indices.take(row, 1), shape.entry(row), "add", 0)
