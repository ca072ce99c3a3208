"""Greedy decoding for connectionist temporal classification (CTC).

It takes the best class at each step, merges repeats, and drops the *blank* class. With - for the
blank, the steps `a a - a b b` give the labels `a a b`.
"""

from collections.abc import Sequence

import numpy as np

from ..builder import Builder, Op, Size, Value
from ..registry import handles


@handles("CTCGreedyDecoder")
def ctc_greedy(b: Builder, op: Op) -> Sequence[Value]:
    """Decode time-major scores. tf2onnx takes the last class for the blank, whatever the op says.

    Return the labels as the indices, values and shape of a sparse (batch, longest) matrix, and the
    negated sum of each sequence's best scores.
    """
    time_major_scores, lengths = op.inputs
    scores = time_major_scores.swap(0, 1)
    batch, step_count, class_count = scores.sizes()
    blank = op.attr("blank_index", -1)
    if blank < 0:
        blank = class_count + blank

    best = b.op("ArgMax", scores, axis=2, keepdims=0)
    is_in_sequence = b.arange(step_count) < lengths.cast(np.int64).unsqueeze(1)
    is_label = is_in_sequence & ~best.eq(blank)
    if op.attr("merge_repeated"):
        is_label = is_label & ~_repeats_previous(b, best, step_count)

    # A label's column in the result is the number of labels before it in its sequence.
    labels_so_far = b.op("CumSum", is_label.cast(np.int64), 1)
    places = b.op("NonZero", is_label).transpose([1, 0])  # A (sequence, step) for each label.
    rows = places.take(0, axis=1)
    columns = b.op("GatherND", labels_so_far, places).declare([None]) - 1
    longest = labels_so_far.reduce("Max", axis=1).reduce("Max", axis=0)

    indices = b.stack([rows, columns], axis=1)
    labels = b.op("GatherND", best, places)
    best_scores = b.where(is_in_sequence, scores.reduce("Max", axis=2), 0)
    cost = -best_scores.reduce("Sum", axis=1, keep=True)
    return indices, labels, b.vector([batch, longest]), cost


def _repeats_previous(b: Builder, classes: Value, step_count: Size) -> Value:
    # Counted from 1, no class equals the 0 that is padded in before the first step.
    current = classes + 1
    previous = b.pad(current, before=[0, 1], after=[0, 0]).slice(0, step_count, axis=1)
    return current.eq(previous)
