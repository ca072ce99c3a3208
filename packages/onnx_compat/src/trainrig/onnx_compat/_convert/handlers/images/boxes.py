"""Ops on boxes, which are rows of (y1, x1, y2, x2): cropping to them, and suppressing overlaps."""

import math
from collections.abc import Sequence

import numpy as np

from ..builder import Builder, Op, Size, Value
from ..registry import handles
from .projective import Sampler


@handles("CropAndResize")
def crop_and_resize(b: Builder, op: Op) -> Value:
    """Sample a grid of points in each box, whose corners are fractions of the image's size.

    tf2onnx loops over the boxes with a Resize, which rounds a position halfway between two pixels
    down where TensorFlow rounds it up.
    """
    images, boxes, image_numbers, crop_size = op.inputs
    outside = b.const(op.attr("extrapolation_value", 0.0), np.float32)
    sampler = Sampler(b, images.cast(np.float32), outside, image_numbers.cast(np.int64))

    y1, x1, y2, x2 = (boxes.take(corner, axis=1).unsqueeze(1) for corner in range(4))
    y, y_is_inside = _grid(b, y1, y2, sampler.height, crop_size.entry(0))
    x, x_is_inside = _grid(b, x1, x2, sampler.width, crop_size.entry(1))

    sample = sampler.nearest if op.attr("method") == "nearest" else sampler.bilinear
    is_inside = y_is_inside.unsqueeze(2) & x_is_inside.unsqueeze(1)
    return b.where(is_inside.unsqueeze(3), sample(y.unsqueeze(2), x.unsqueeze(1)), outside)


def _grid(b: Builder, start: Value, stop: Value, size: Size, count: Size) -> tuple[Value, Value]:
    """Return `count` positions for each box along one axis, and which of them are in the image."""
    last = b.lift(size - 1, np.float32)
    gaps = b.lift(count - 1, np.float32)
    step = (stop - start) * last / b.op("Max", gaps, 1)
    spread = start * last + b.arange(count, np.float32) * step
    positions = b.where(gaps > 0, spread, (start + stop) * 0.5 * last)
    return positions, (positions >= 0) & (positions <= last)


@handles("NonMaxSuppressionV5")
def soft_suppression(b: Builder, op: Op) -> Sequence[Value] | None:
    """Soft non-maximum suppression: each chosen box lowers the scores of those that it overlaps.

    The factor is exp(-overlap^2 / (2 sigma)). tf2onnx rounds sigma to an integer, and then does
    the hard suppression that a sigma of 0 stands for. Return the chosen boxes' indices, their
    scores, and their number.
    """
    boxes, scores, most, overlap_limit, score_limit, sigma = op.inputs
    if sigma.constant is not None and not sigma.constant.any():
        return None
    boxes, scores, overlap_limit, score_limit, sigma = (
        x.cast(np.float32) for x in (boxes, scores, overlap_limit, score_limit, sigma)
    )
    slots = b.arange(most.scalar())
    numbers = b.arange(scores.size(0))

    def choose(step: Value, current: Value, chosen: Value, kept: Value) -> Sequence[Value]:
        # TensorFlow updates a score only once it is the best. A negative one rises then, too late
        # to overtake another.
        is_open = current > score_limit
        rank = b.where(is_open, b.op("Min", current, scores), -math.inf)
        best = b.op("ArgMax", rank, keepdims=0)
        is_filled = slots.eq(step) & is_open.take(best)

        overlap = _overlaps(b, boxes, boxes.take(best))
        lowered = current * b.op("Exp", -0.5 / sigma * overlap * overlap)
        lowered = b.where(sigma > 0, lowered, b.where(overlap > overlap_limit, -math.inf, current))
        remaining = b.where(is_open & ~numbers.eq(best), lowered, -math.inf)
        score = current.take(best)
        return remaining, b.where(is_filled, best, chosen), b.where(is_filled, score, kept)

    count = most.scalar()
    empty = [b.full([count], -1, np.int64), b.full([count], 0, np.float32)]
    _, chosen, kept = b.loop(b.smaller(count, scores.size(0)), [scores, *empty], choose)

    found = (chosen >= 0).cast(np.int64).reduce("Sum", axis=0)
    if op.attr("pad_to_max_output_size"):
        return b.op("Max", chosen, 0), kept, found
    return chosen.slice(0, found, axis=0), kept.slice(0, found, axis=0), found


def _overlaps(b: Builder, boxes: Value, other: Value) -> Value:
    """Return the intersection over union of each box with one. Corners may come in any order."""

    def corners(x: Value) -> tuple[Value, Value]:
        first, second = x.slice(0, 2, axis=-1), x.slice(2, 4, axis=-1)
        return b.op("Min", first, second), b.op("Max", first, second)

    def area(low: Value, high: Value) -> Value:
        sides = b.op("Relu", high - low)
        return sides.take(0, axis=-1) * sides.take(1, axis=-1)

    (low, high), (other_low, other_high) = corners(boxes), corners(other)
    shared = area(b.op("Max", low, other_low), b.op("Min", high, other_high))
    union = area(low, high) + area(other_low, other_high) - shared
    return b.where(shared > 0, shared / union, 0)
