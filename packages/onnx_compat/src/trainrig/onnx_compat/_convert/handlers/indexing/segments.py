"""Reductions over the rows that share a segment id.

The sums of [1, 2, 3, 4] with the ids [0, 0, 2, 2] are [3, 0, 7]. Segment 1 is empty.

Each is one scatter into a table with a row for each segment. tf2onnx's handler takes ids of rank 1
only, and starts a maximum at -inf where TensorFlow starts at the lowest finite number.
"""

from typing import Any

import numpy as np

from ..builder import Builder, Op, Size, Value, product
from ..registry import handles
from .scatter import Reduction, scatter_rows

# By the word in the op's name.
_REDUCTIONS: dict[str, Reduction] = {
    "Sum": "add",
    "Mean": "add",
    "Prod": "mul",
    "Max": "max",
    "Min": "min",
}


def reduce_segments(
    b: Builder, data: Value, ids: Value, segment_count: Size, reduction: Reduction
) -> Value:
    """Reduce `data` of shape (*ids.shape, *rest) to shape (segment_count, *rest).

    A row whose id is out of range is dropped. An empty segment gets the neutral element.
    """
    rest = data.sizes()[ids.rank :]
    row_count, width = product(ids.sizes()), product(rest)
    table = b.full([segment_count, width], _neutral(data.dtype, reduction), data.dtype)
    rows = ids.cast(np.int64).reshape([row_count])
    result = scatter_rows(b, table, rows, data.reshape([row_count, width]), reduction)
    return result.reshape([segment_count, *rest])


def segment_sizes(b: Builder, ids: Value, segment_count: Size) -> Value:
    """Count how often each id occurs, as an int64 vector."""
    ones = b.full(ids.sizes(), 1, np.int64)
    return reduce_segments(b, ones, ids, segment_count, "add")


def _neutral(dtype: np.dtype[Any], reduction: Reduction) -> Any:
    """Return what a reduction starts from. As in TensorFlow, it is finite."""
    if reduction == "add":
        return 0
    if reduction == "mul":
        return 1
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    if reduction == "max":
        return limits.min
    return limits.max


def _segment_count(b: Builder, ids: Value, given: list[Value]) -> Size:
    """Return the op's optional last input, or else one more than the largest id."""
    if given:
        return given[0].scalar()
    # With the -1, no ids at all give no segments.
    largest = b.concat([ids.cast(np.int64), b.vector([-1])], axis=0).reduce("Max", axis=0)
    return largest + 1


@handles("UnsortedSegmentSum", "UnsortedSegmentProd", "UnsortedSegmentMin", "UnsortedSegmentMax")
def unsorted_segments(b: Builder, op: Op) -> Value:
    """tf.math.unsorted_segment_*, whose ids may have any order and any rank."""
    data, ids, segment_count = op.inputs
    reduction = _REDUCTIONS[op.type.removeprefix("UnsortedSegment")]
    return reduce_segments(b, data, ids, segment_count.scalar(), reduction)


@handles("SegmentSum", "SegmentProd", "SegmentMin", "SegmentMax", "SegmentMean")
@handles("SegmentSumV2", "SegmentProdV2", "SegmentMinV2", "SegmentMaxV2", "SegmentMeanV2")
def sorted_segments(b: Builder, op: Op) -> Value:
    """tf.math.segment_*, in which the mean, minimum and maximum of an empty segment are 0.

    The V2 ops are told the number of segments, and leave the neutral element in an empty one.
    """
    data, ids, *given_count = op.inputs
    kind = op.type.removeprefix("Segment").removesuffix("V2")
    segment_count = _segment_count(b, ids, given_count)
    result = reduce_segments(b, data, ids, segment_count, _REDUCTIONS[kind])
    if kind in ("Sum", "Prod") or given_count:
        return result

    sizes = segment_sizes(b, ids, segment_count).as_first_axis_of(data.rank)
    if kind == "Mean":
        return result / b.op("Max", sizes, 1).cast(data.dtype)
    return b.where(sizes > 0, result, 0)


@handles("SparseSegmentSum", "SparseSegmentSumWithNumSegments")
@handles("SparseSegmentMean", "SparseSegmentMeanWithNumSegments")
@handles("SparseSegmentSqrtN", "SparseSegmentSqrtNWithNumSegments")
def sparse_segments(b: Builder, op: Op) -> Value:
    """Segment sums of the rows `data[indices]`, as in a lookup of bags of embeddings.

    "Mean" divides each sum by its number of rows, and "SqrtN" by the root of that number.
    """
    data, indices, ids, *given_count = op.inputs
    segment_count = _segment_count(b, ids, given_count)
    sums = reduce_segments(b, data.take(indices), ids, segment_count, "add")
    if "Sum" in op.type:
        return sums

    sizes = segment_sizes(b, ids, segment_count).as_first_axis_of(data.rank)
    divisor = b.op("Max", sizes, 1).cast(data.dtype)
    if "SqrtN" in op.type:
        divisor = b.op("Sqrt", divisor)
    return sums / divisor


@handles("SparseTensorDenseMatMul")
def sparse_product(b: Builder, op: Op) -> Value:
    """A sparse matrix times a dense one. tf2onnx has no handler.

    A stored entry (i, j, value) adds `value * dense[j]` to row i of the result, so this is a
    segment sum with i as the id.
    """
    indices, values, sparse_shape, dense = op.inputs
    row_axis, column_axis = 0, 1
    if op.attr("adjoint_a"):
        row_axis, column_axis = 1, 0
    if op.attr("adjoint_b"):
        dense = dense.swap()

    rows = indices.take(row_axis, axis=1)
    columns = indices.take(column_axis, axis=1)
    terms = dense.take(columns) * values.unsqueeze(1)
    return reduce_segments(b, terms, rows, sparse_shape.entry(row_axis), "add")
