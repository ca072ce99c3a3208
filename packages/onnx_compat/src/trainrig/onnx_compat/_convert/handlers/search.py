"""Searching, ranking and decoding."""

from collections.abc import Callable, Sequence

import numpy as np

from .builder import Builder, Op, Value, product
from .registry import handles

_LINEAR_LIMIT = 32  # Up to this many entries, comparing with all of them beats a loop.


def _count_leading(
    b: Builder, table: Value, values: Value, precedes: Callable[[Value, Value], Value]
) -> Value:
    """Count, for each value, the entries that precede it in the sorted row of its batch."""
    length = table.size(1)
    if isinstance(length, int) and length <= _LINEAR_LIMIT:
        return precedes(table.unsqueeze(1), values.unsqueeze(2)).cast(np.int32).reduce("Sum", 2)

    def halve(_: Value, low: Value, high: Value) -> Sequence[Value]:
        middle = (low + high) // 2
        entry = b.op("GatherElements", table, b.op("Min", middle, length - 1), axis=1)
        right = precedes(entry, values) & (low < high)
        return b.where(right, middle + 1, low), b.where(right, high, middle)

    low = b.const(0, np.int64).expand(values.sizes())
    return b.loop(b.bit_length(length), [low, low + length], halve)[0]


def _not_above(entry: Value, value: Value) -> Value:
    return ~(value < entry)  # Unlike `<=`, this puts NaN last.


@handles("LowerBound", "UpperBound")
def search_sorted(b: Builder, op: Op) -> Value:
    table, values = op.inputs
    return _count_leading(b, table, values, Value.__lt__ if "Lower" in op.type else _not_above)


@handles("Bucketize")
def bucketize(b: Builder, op: Op) -> Value:
    (x,) = op.inputs
    x = x.cast(np.float64 if x.dtype == np.float64 else np.float32)
    table, sizes = b.const([op.attr("boundaries")], x.dtype), x.sizes()
    return _count_leading(b, table, x.reshape([1, product(sizes)]), _not_above).reshape(sizes)


@handles("InTopK", "InTopKV2")
def in_top_k(b: Builder, op: Op) -> Value:
    scores, targets, *given = op.inputs
    targets, k = targets.cast(np.int64), given[0].scalar() if given else op.attr("k")
    inside = targets.clip(0, scores.size(1) - 1)
    own = b.op("GatherElements", scores, inside.unsqueeze(1), axis=1)
    ahead = (scores > own).cast(np.int64).reduce("Sum", 1)
    finite = (scores * 0).reduce("Sum", 1).eq(0)
    return (ahead < k) & inside.eq(targets) & finite


@handles("TopKV2")
def top_integers(b: Builder, op: Op) -> Sequence[Value] | None:
    """tf2onnx ranks integers as floats, which rounds the large ones."""
    x, k = op.inputs
    if x.dtype.kind not in "iu" or x.dtype == np.uint64:  # onnxruntime lacks that kernel.
        return None
    return b.node("TopK", [x.cast(np.int64), b.vector([k.scalar()])], output_count=2)


@handles("NthElement")
def nth_element(b: Builder, op: Op) -> Value:
    x, n = op.inputs
    options = {"largest": int(op.attr("reverse"))}
    return b.node("TopK", [x, b.vector([n.scalar() + 1])], attr=options, output_count=2)[0].take(
        -1, -1
    )


@handles("ListDiff")
def list_difference(b: Builder, op: Op) -> Sequence[Value]:
    x, y = op.inputs
    matches = x.unsqueeze(1).eq(y).cast(np.int32).reduce("Sum", 1)
    kept = b.op("NonZero", matches.eq(0)).take(0)
    return x.take(kept), kept


@handles("CTCGreedyDecoder")
def ctc_greedy(b: Builder, op: Op) -> Sequence[Value]:
    """tf2onnx takes the last class for the blank, whatever `blank_index` says."""
    scores, lengths = op.inputs
    scores, blank = scores.swap(0, 1), op.attr("blank_index", -1)
    batch, steps, classes = scores.sizes()
    best = b.op("ArgMax", scores, axis=2, keepdims=0)
    active = b.arange(steps) < lengths.cast(np.int64).unsqueeze(1)
    kept = active & ~best.eq(blank if blank >= 0 else classes + blank)
    if op.attr("merge_repeated"):
        kept = kept & ~(best + 1).eq(b.pad(best + 1, [0, 1], [0, 0]).slice(0, steps, 1))
    counts = b.op("CumSum", kept.cast(np.int64), 1)
    found = b.op("NonZero", kept).transpose([1, 0])
    return (
        b.stack([found.take(0, 1), b.op("GatherND", counts, found).declare([None]) - 1], 1),
        b.op("GatherND", best, found),
        b.vector([batch, counts.reduce("Max", 1).reduce("Max", 0)]),
        -b.where(active, scores.reduce("Max", 2), 0).reduce("Sum", 1, keep=True),
    )
