"""Every method of tf.image.resize, as a weighted sum of a few source pixels.

The two axes are resized one after the other. For each, the taps and their weights are matrices of
shape (output size, taps per pixel), which all rows or columns share.

Two attributes say where output pixel i lies in the source, with step = old size / new size:

    neither               i step
    half_pixel_centers    (i + 1/2) step - 1/2         what TensorFlow 2 uses
    align_corners         i (old - 1) / (new - 1)
"""

from typing import NamedTuple

import numpy as np

from ..builder import Builder, Op, Size, Value
from ..registry import handles
from .filters import FILTERS, KEYS_SLOPE, LEGACY_SLOPE, cubic

_HEIGHT, _WIDTH = 1, 2  # Axes of an image.
_IMAGE_RANK = 4

# Weights that add up to less than this give a pixel of 0, as in TensorFlow.
_NEGLIGIBLE_WEIGHT = 1e-35

# TensorFlow reads bicubic weights from a table with this many steps to a pixel.
_BICUBIC_TABLE_STEPS = 1024
_BICUBIC_OFFSETS = np.array([-1, 0, 1, 2])  # The taps, from the pixel at or before the source.


class _Grid(NamedTuple):
    """The output pixels along one axis."""

    numbers: Value  # 0, 1, 2, ... in float32.
    step: Value  # The distance between two of them, in source pixels.


def _grid(b: Builder, op: Op, axis: int) -> _Grid:
    image, new_sizes = op.inputs
    new_size = new_sizes.entry(axis - _HEIGHT)
    old, new = b.lift(image.size(axis), np.float32), b.lift(new_size, np.float32)
    step = old / new
    if op.attr("align_corners"):
        step = b.where(new > 1, (old - 1) / (new - 1), step)
    return _Grid(b.arange(new_size, np.float32), step)


def _source_positions(b: Builder, op: Op, axis: int) -> Value:
    index, step = _grid(b, op, axis)
    if op.attr("half_pixel_centers"):
        return (index + 0.5) * step - 0.5
    return index * step


def _pixels_at(image: Value, positions: Value, axis: int) -> Value:
    """Read at whole-numbered positions. One outside the image reads the pixel at the edge."""
    index = positions.cast(np.int64).clip(0, image.size(axis) - 1)
    return image.take(index, axis=axis)


def _blend(image: Value, axis: int, *, taps: Value, weights: Value) -> Value:
    """Resize one axis: each output pixel is the sum of its weights times the pixels at its taps."""
    # The gather puts an axis of taps right after `axis`. The weights broadcast over the later ones.
    later_axes = _IMAGE_RANK - 1 - axis
    weights = weights.unsqueeze(*range(2, 2 + later_axes))
    return (_pixels_at(image, taps, axis) * weights).reduce("Sum", axis=axis + 1)


def _normalised(b: Builder, weights: Value, taps: Value, size: Size) -> Value:
    """Drop the taps that are outside the image, and rescale the others to sum to one."""
    is_inside = (taps >= 0) & (taps < b.lift(size, np.float32))
    weights = b.where(is_inside, weights, 0)
    total = weights.reduce("Sum", axis=1, keep=True)
    return b.where(abs(total) < _NEGLIGIBLE_WEIGHT, 0, weights / total)


@handles("ScaleAndTranslate")
def scale_and_translate(b: Builder, op: Op) -> Value:
    """Resize with any of `FILTERS`, and with or without antialiasing. tf2onnx has no handler.

    A source position p lands at p scale + translation. In this op, pixel i covers the interval from
    i to i + 1, so its centre is at i + 1/2.
    """
    image, new_sizes, scales, translations = op.inputs
    image = image.cast(np.float32)
    radius, weigh = FILTERS[op.attr("kernel_type").lower()]
    for i, axis in enumerate((_HEIGHT, _WIDTH)):
        size = image.size(axis)
        step = 1 / scales.take(i)
        index = b.arange(new_sizes.entry(i), np.float32)
        source = ((index + 0.5) * step - step * translations.take(i)).unsqueeze(1)

        # When shrinking, antialiasing stretches the filter, so that every source pixel counts.
        stretch = b.op("Max", step, 1) if op.attr("antialias") else b.const(1, np.float32)
        reach = stretch * radius
        first_tap = b.op("Ceil", source - reach - 0.5)
        tap_count = b.op("Ceil", reach).cast(np.int64) * 2 + 1
        taps = first_tap + b.arange(tap_count, np.float32)

        distance = abs((taps + 0.5 - source) * (1 / stretch))
        weights = _normalised(b, weigh(b, distance), taps, size)
        # A translation can move the source off the image. Such an output pixel is 0.
        is_on_image = (source >= 0) & (source <= b.lift(size, np.float32))
        image = _blend(image, axis, taps=taps, weights=b.where(is_on_image, weights, 0))
    return image


@handles("ResizeBilinear")
def bilinear(b: Builder, op: Op) -> Value | None:
    """Interpolate linearly between the two nearest pixels. float32 is left to ONNX's Resize.

    Integer images are often rounded afterward, where a last bit can change a pixel by one. So this
    repeats TensorFlow's arithmetic exactly, down to doing the width first.
    """
    image = op.inputs[0]
    if image.dtype == np.float32:
        return None
    image = image.cast(np.float32)
    for axis in (_WIDTH, _HEIGHT):
        source = _source_positions(b, op, axis)
        floor = b.op("Floor", source)
        before = _pixels_at(image, floor, axis)
        after = _pixels_at(image, b.op("Ceil", source), axis)
        fraction = (source - floor).as_first_axis_of(_IMAGE_RANK - axis)
        image = before + (after - before) * fraction
    return image


@handles("ResizeBicubic")
def bicubic(b: Builder, op: Op) -> Value:
    """Blend the four nearest pixels with a cubic filter.

    With half-pixel centres, TensorFlow uses Keys's filter and ignores taps outside the image.
    Without them it uses a sharper one and repeats the edge. ONNX's Resize, which tf2onnx writes,
    also lacks TensorFlow's rounding of each position to a table.
    """
    image = op.inputs[0].cast(np.float32)
    for axis in (_HEIGHT, _WIDTH):
        source = _source_positions(b, op, axis).unsqueeze(1)
        floor = b.op("Floor", source)
        taps = floor + _BICUBIC_OFFSETS
        fraction = b.op("Round", (source - floor) * _BICUBIC_TABLE_STEPS) / _BICUBIC_TABLE_STEPS
        distance = abs(fraction - _BICUBIC_OFFSETS)
        if op.attr("half_pixel_centers"):
            weights = _normalised(b, cubic(b, distance, slope=KEYS_SLOPE), taps, image.size(axis))
        else:
            weights = cubic(b, distance, slope=LEGACY_SLOPE)
        image = _blend(image, axis, taps=taps, weights=weights)
    return image


@handles("ResizeArea")
def area(b: Builder, op: Op) -> Value:
    """Average the source pixels that an output pixel covers. tf2onnx takes the nearest instead.

    From 5 pixels to 2, the first output covers 0 to 2.5, and has the weights (1, 1, 0.5) / 2.5.
    """
    image = op.inputs[0].cast(np.float32)
    for axis in (_HEIGHT, _WIDTH):
        index, step = _grid(b, op, axis)
        start = (index * step).unsqueeze(1)
        stop = ((index + 1) * step).unsqueeze(1)
        tap_count = b.op("Ceil", step).cast(np.int64) + 1
        taps = b.op("Floor", start) + b.arange(tap_count, np.float32)
        overlap = b.op("Relu", b.op("Min", taps + 1, stop) - b.op("Max", taps, start))
        image = _blend(image, axis, taps=taps, weights=overlap / step)
    return image


@handles("ResizeNearestNeighbor")
def nearest(b: Builder, op: Op) -> Value | None:
    """Copy the pixel that each source position falls in.

    ONNX's Resize, which tf2onnx writes, may pick the other pixel for a position on a border.
    """
    image = op.inputs[0]
    # Then no sample falls on a border between pixels, and ONNX's Resize agrees.
    avoids_borders = _enlarges_by_whole_factors(op) and not op.attr("align_corners")
    if avoids_borders and image.dtype == np.float32:
        return None

    for axis in (_HEIGHT, _WIDTH):
        index, step = _grid(b, op, axis)
        if op.attr("half_pixel_centers"):
            index = index + 0.5
        source = index * step
        if op.attr("align_corners"):  # In this mode TensorFlow rounds, and in the others it floors.
            source = source + 0.5
        image = _pixels_at(image, b.op("Floor", source), axis)
    return image


def _enlarges_by_whole_factors(op: Op) -> bool:
    old_shape, new_shape = op.inputs[0].shape, op.outputs[0].shape
    for axis in (_HEIGHT, _WIDTH):
        old, new = old_shape[axis], new_shape[axis]
        if not old or not new or new % old != 0:
            return False
    return True
