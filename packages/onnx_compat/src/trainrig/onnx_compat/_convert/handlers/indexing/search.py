"""Finds values in a list. tf2onnx has none of these ops.

In the sorted row [1, 2, 2, 3], the *lower bound* of 2 is 1, the number of entries below it. Its
*upper bound* is 3, the number of entries that are not above it.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from ..builder import Builder, Op, Value, product
from ..registry import handles

_Order: TypeAlias = Callable[[Value, Value], Value]
"""Tells whether an entry of the table comes before a value."""

_LONGEST_LINEAR_SEARCH = 32  # Up to this many entries, comparing with all of them beats a loop.


def _is_below(entry: Value, value: Value) -> Value:
    return entry < value


def _is_not_above(entry: Value, value: Value) -> Value:
    return ~(value < entry)  # Unlike `<=`, this puts NaN last.


def _count_preceding(b: Builder, table: Value, values: Value, precedes: _Order) -> Value:
    """Count, for each value, the entries that precede it in the same row of the table.

    The table has shape (batch, length), and each row is sorted. The values and the result have
    shape (batch, count).
    """
    length = table.size(1)
    if isinstance(length, int) and length <= _LONGEST_LINEAR_SEARCH:
        all_pairs = precedes(table.unsqueeze(1), values.unsqueeze(2))
        return all_pairs.cast(np.int32).reduce("Sum", axis=2)

    # A binary search for all values at once. Each one's answer is always in [low, high].
    def halve(_step: Value, low: Value, high: Value) -> Sequence[Value]:
        middle = (low + high) // 2
        # A search that has ended past the last entry must still read a valid one, and stay put.
        entry = b.op("GatherElements", table, b.op("Min", middle, length - 1), axis=1)
        go_right = precedes(entry, values) & (low < high)
        return b.where(go_right, middle + 1, low), b.where(go_right, high, middle)

    zeros = b.full(values.sizes(), 0, np.int64)
    low, _ = b.loop(b.bit_length(length), [zeros, zeros + length], halve)
    return low


@handles("LowerBound", "UpperBound")
def search_sorted(b: Builder, op: Op) -> Value:
    """tf.searchsorted, with side="left" and side="right"."""
    table, values = op.inputs
    if op.type == "LowerBound":
        return _count_preceding(b, table, values, _is_below)
    return _count_preceding(b, table, values, _is_not_above)


@handles("Bucketize")
def bucketize(b: Builder, op: Op) -> Value:
    """The upper bound of each value among constant boundaries, as in Keras's Discretization."""
    (x,) = op.inputs
    if x.dtype != np.float64:
        x = x.cast(np.float32)  # The boundaries are float32, and TensorFlow compares in that.
    sizes = x.sizes()
    table = b.const([op.attr("boundaries")], x.dtype)
    one_row = x.reshape([1, product(sizes)])
    return _count_preceding(b, table, one_row, _is_not_above).reshape(sizes)


@handles("ListDiff")
def list_difference(b: Builder, op: Op) -> Sequence[Value]:
    """The elements of x that are not in y, in their order and with repeats, and their positions."""
    x, y = op.inputs
    match_counts = x.unsqueeze(1).eq(y).cast(np.int32).reduce("Sum", axis=1)
    positions = b.op("NonZero", match_counts.eq(0)).take(0)
    return x.take(positions), positions
