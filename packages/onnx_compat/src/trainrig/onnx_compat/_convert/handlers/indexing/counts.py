"""Counts how many values fall into each bin, as a segment sum with the bins for ids."""

import numpy as np

from ..builder import Builder, Op, Size, Value, product
from ..registry import handles
from .segments import reduce_segments, segment_sizes


@handles("Bincount", "DenseBincount")
def bincount(b: Builder, op: Op) -> Value:
    """The number, or total weight, of the values equal to each of 0, 1, ..., size - 1.

    Larger values are dropped. DenseBincount counts each row of a matrix separately. tf2onnx refuses
    weights.
    """
    values, size, weights = op.inputs
    ids = values.cast(np.int64)
    bin_count = size.scalar()
    result_sizes: list[Size] = [bin_count]
    if op.type == "DenseBincount" and ids.rank == 2:
        # Give each row its own run of bins. A value that is too large would land in the next row's
        # run, so it becomes -1, which is dropped.
        row_count = ids.size(0)
        first_bin = b.arange(row_count).unsqueeze(1) * bin_count
        ids = b.where(ids < bin_count, ids + first_bin, -1)
        result_sizes = [row_count, bin_count]

    value_count = product(ids.sizes())
    weights = _weights_or_ones(b, weights, value_count)
    counts = reduce_segments(b, weights, ids.reshape([value_count]), product(result_sizes), "add")
    counts = counts.reshape(result_sizes)
    if op.attr("binary_output"):
        return (counts > 0).cast(weights.dtype)
    return counts


def _weights_or_ones(b: Builder, weights: Value, count: Size) -> Value:
    """Return a flat weight for each of `count` values. Empty weights mean a weight of one each.

    Whether they are empty may only be known at run time. Appending ones and keeping the first
    `count` elements covers both cases without a branch.
    """
    given = weights.reshape([product(weights.sizes())])
    ones = b.full([count], 1, weights.dtype)
    return b.concat([given, ones], axis=0).slice(0, count, axis=0)


@handles("HistogramFixedWidth")
def histogram(b: Builder, op: Op) -> Value:
    """Counts in equal bins from `low` to `high`. tf2onnx has no handler.

    A value outside that range counts toward the nearest bin.
    """
    values = op.inputs[0].cast(np.float64)
    limits = op.inputs[1].cast(np.float64)
    bin_count = op.inputs[2].scalar()

    low, high = limits.take(0), limits.take(1)
    last_bin = b.lift(bin_count, np.float64) - 1
    bin_width = (high - low) / (last_bin + 1)
    ids = b.op("Floor", (values - low) / bin_width).clip(0, last_bin)
    return segment_sizes(b, ids, bin_count)
