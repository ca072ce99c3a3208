"""Every method of tf.image.resize, as a weighted sum of a few source pixels along each axis."""

import functools
import math
from collections.abc import Callable

import numpy as np

from .builder import Builder, Op, Size, Value
from .registry import handles

_F32 = np.float32  # TensorFlow places its samples in float32, and ties must break the same way.


def _blend(b: Builder, image: Value, axis: int, taps: Value, weights: Value) -> Value:
    """Sum `weights` times the pixels at `taps`, both of shape (output size, taps per pixel)."""
    index = taps.cast(np.int64).clip(0, image.size(axis) - 1)
    weights = weights.unsqueeze(*range(2, 5 - axis))
    return (image.take(index, axis) * weights).reduce("Sum", axis + 1)


def _normalised(b: Builder, weights: Value, taps: Value, size: Size) -> Value:
    """Drop the taps that are outside the image, and rescale the others to sum to one."""
    weights = b.where((taps >= 0) & (taps < b.lift(size, _F32)), weights, 0)
    total = weights.reduce("Sum", 1, keep=True)
    return b.where(abs(total) < 1e-35, 0, weights / total)


def _cubic(a: float, b: Builder, x: Value) -> Value:
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, ((a * x - 5 * a) * x + 8 * a) * x - 4 * a
    return b.where(x < 1, near, b.where(x < 2, far, 0))


def _mitchell(b: Builder, x: Value) -> Value:
    near, far = (7 / 6 * x - 2) * x * x + 8 / 9, ((-7 / 18 * x + 2) * x - 10 / 3) * x + 16 / 9
    return b.where(x < 1, near, b.where(x < 2, far, 0))


def _lanczos(radius: int, b: Builder, x: Value) -> Value:
    turn = x * math.pi
    wave = b.op("Sin", turn) * b.op("Sin", turn / radius) * radius / (turn * turn)
    return b.where(x > radius, 0, b.where(x <= 1e-3, 1, wave))


_KERNELS: dict[str, tuple[float, Callable[[Builder, Value], Value]]] = {
    **{f"lanczos{r}": (r, functools.partial(_lanczos, r)) for r in (1, 3, 5)},
    "gaussian": (1.5, lambda b, x: b.where(x < 1.5, b.op("Exp", x * x * -2), 0)),
    "box": (1, lambda b, x: (b.op("Sign", 0.5 - x) + 1) / 2),
    "triangle": (1, lambda b, x: b.op("Relu", 1 - x)),
    "keyscubic": (2, functools.partial(_cubic, -0.5)),
    "mitchellcubic": (2, _mitchell),
}


@handles("ScaleAndTranslate")
def scale_and_translate(b: Builder, op: Op) -> Value:
    image, sizes, scales, shifts = op.inputs
    image = image.cast(_F32)
    radius, kernel = _KERNELS[op.attr("kernel_type").lower()]
    for axis in (1, 2):
        size, step = image.size(axis), 1 / scales.take(axis - 1)
        spread = b.op("Max", step, 1) if op.attr("antialias") else b.const(1, _F32)
        centre = (b.arange(sizes.entry(axis - 1), _F32) + 0.5) * step - step * shifts.take(axis - 1)
        centre, reach = centre.unsqueeze(1), spread * radius
        count = b.op("Ceil", reach).cast(np.int64) * 2 + 1
        taps = b.op("Ceil", centre - reach - 0.5) + b.arange(count, _F32)
        weights = _normalised(b, kernel(b, abs((taps + 0.5 - centre) * (1 / spread))), taps, size)
        inside = (centre >= 0) & (centre <= b.lift(size, _F32))
        image = _blend(b, image, axis, taps, b.where(inside, weights, 0))
    return image


def _grid(b: Builder, op: Op, axis: int) -> tuple[Value, Value]:
    """Return the output positions along an axis, and the source distance between two of them."""
    image, sizes = op.inputs
    old, new = b.lift(image.size(axis), _F32), b.lift(sizes.entry(axis - 1), _F32)
    step = old / new
    if op.attr("align_corners"):
        step = b.where(new > 1, (old - 1) / (new - 1), step)
    return b.arange(sizes.entry(axis - 1), _F32), step


def _sources(b: Builder, op: Op, axis: int) -> Value:
    position, step = _grid(b, op, axis)
    return (position + 0.5) * step - 0.5 if op.attr("half_pixel_centers") else position * step


@handles("ResizeBilinear")
def bilinear(b: Builder, op: Op) -> Value | None:
    """Integer images are often rounded afterward, so repeat TensorFlow's arithmetic to the bit."""
    if op.inputs[0].dtype == _F32:
        return None
    image = op.inputs[0].cast(_F32)
    for axis in (2, 1):
        source, last = _sources(b, op, axis), image.size(axis) - 1
        low, high = (
            image.take(b.op(kind, source).cast(np.int64).clip(0, last), axis)
            for kind in ("Floor", "Ceil")
        )
        image = low + (high - low) * (source - b.op("Floor", source)).unsqueeze(*range(1, 4 - axis))
    return image


@handles("ResizeBicubic")
def bicubic(b: Builder, op: Op) -> Value:
    image, centred = op.inputs[0].cast(_F32), op.attr("half_pixel_centers")
    offsets = np.arange(-1, 3)
    for axis in (1, 2):
        source = _sources(b, op, axis).unsqueeze(1)
        left = b.op("Floor", source)
        # TensorFlow reads its weights from a table of 1024 steps.
        distance = abs(b.op("Round", (source - left) * 1024) / 1024 - offsets)
        weights = _cubic(-0.5 if centred else -0.75, b, distance)
        if centred:
            weights = _normalised(b, weights, left + offsets, image.size(axis))
        image = _blend(b, image, axis, left + offsets, weights)
    return image


@handles("ResizeArea")
def area(b: Builder, op: Op) -> Value:
    image = op.inputs[0].cast(_F32)
    for axis in (1, 2):
        position, step = _grid(b, op, axis)
        start, stop = (position * step).unsqueeze(1), ((position + 1) * step).unsqueeze(1)
        taps = b.op("Floor", start) + b.arange(b.op("Ceil", step).cast(np.int64) + 1, _F32)
        overlap = b.op("Relu", b.op("Min", taps + 1, stop) - b.op("Max", taps, start))
        image = _blend(b, image, axis, taps, overlap / step)
    return image


@handles("ResizeNearestNeighbor")
def nearest(b: Builder, op: Op) -> Value | None:
    image = op.inputs[0]
    sizes = zip(image.shape[1:3], op.outputs[0].shape[1:3], strict=True)
    whole_factors = all(old and new and new % old == 0 for old, new in sizes)
    if whole_factors and image.dtype == _F32 and not op.attr("align_corners"):
        return None  # No sample falls on a border between pixels, so ONNX's Resize agrees.
    for axis in (1, 2):
        position, step = _grid(b, op, axis)
        source = (position + 0.5 if op.attr("half_pixel_centers") else position) * step
        index = b.op("Floor", source + 0.5 if op.attr("align_corners") else source).cast(np.int64)
        image = image.take(index.clip(0, image.size(axis) - 1), axis)
    return image
