"""Ops that pick elements by their rank along the last axis."""

from collections.abc import Sequence

import numpy as np

from ..builder import Builder, Op, Value
from ..registry import handles


@handles("TopKV2")
def top_integers(b: Builder, op: Op) -> Sequence[Value] | None:
    """The k largest integers and their indices, which `tf.sort` uses too.

    tf2onnx ranks integers as floats, which rounds the large ones.
    """
    x, k = op.inputs
    # uint64 does not fit an int64, and onnxruntime has no kernel for it.
    if not x.is_integer or x.dtype == np.uint64:
        return None
    return b.node("TopK", [x.cast(np.int64), b.vector([k.scalar()])], output_count=2)


@handles("NthElement")
def nth_element(b: Builder, op: Op) -> Value:
    """sorted(x)[n], or from the largest down with `reverse`. tf2onnx has no handler."""
    x, n = op.inputs
    count = b.vector([n.scalar() + 1])
    attributes = {"largest": int(op.attr("reverse"))}
    leading, _ = b.node("TopK", [x, count], attr=attributes, output_count=2)
    return leading.take(-1, axis=-1)


@handles("InTopK", "InTopKV2")
def in_top_k(b: Builder, op: Op) -> Value:
    """Whether fewer than k classes score higher than the target. tf2onnx has no handler.

    So all classes that tie for the last place are in. The answer is False for a target that is out
    of range, and for a row with a score that is not finite.
    """
    scores = op.inputs[0]
    targets = op.inputs[1].cast(np.int64)
    k = op.inputs[2].scalar() if op.type == "InTopKV2" else op.attr("k")

    clipped_targets = targets.clip(0, scores.size(1) - 1)
    target_scores = b.op("GatherElements", scores, clipped_targets.unsqueeze(1), axis=1)
    higher_count = (scores > target_scores).cast(np.int64).reduce("Sum", axis=1)

    is_in_range = clipped_targets.eq(targets)
    is_finite = (scores * 0).reduce("Sum", axis=1).eq(0)  # NaN * 0 and inf * 0 are NaN.
    return (higher_count < k) & is_in_range & is_finite
