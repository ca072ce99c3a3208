"""Colour spaces and geometric transforms."""

import numpy as np

from .builder import Builder, Op, Size, Value
from .registry import handles


def _to_hsv(b: Builder, image: Value) -> tuple[Value, Value, Value]:
    red, green, blue = (image.take(channel, -1) for channel in range(3))
    value = b.op("Max", red, green, blue)
    spread = value - b.op("Min", red, green, blue)
    hue = b.where(green.eq(value), (blue - red) / spread + 2, (red - green) / spread + 4)
    hue = b.where(spread > 0, b.where(red.eq(value), (green - blue) / spread, hue) / 6, 0)
    return b.where(hue < 0, hue + 1, hue), spread, value


def _to_rgb(b: Builder, hue: Value, spread: Value, value: Value) -> Value:
    sector = hue * 6
    ramps = [abs(sector - 3) - 1, 2 - abs(sector - 2), 2 - abs(sector - 4)]
    return b.stack([value - spread * (1 - ramp.clip(0, 1)) for ramp in ramps], -1)


@handles("RGBToHSV")
def rgb_to_hsv(b: Builder, op: Op) -> Value:
    hue, spread, value = _to_hsv(b, op.inputs[0])
    return b.stack([hue, b.where(value > 0, spread / value, 0), value], -1)


@handles("HSVToRGB")
def hsv_to_rgb(b: Builder, op: Op) -> Value:
    hue, saturation, value = (op.inputs[0].take(channel, -1) for channel in range(3))
    return _to_rgb(b, hue, saturation * value, value)


@handles("AdjustHue")
def adjust_hue(b: Builder, op: Op) -> Value:
    hue, spread, value = _to_hsv(b, op.inputs[0])
    hue = hue + op.inputs[1].cast(hue.dtype)
    return _to_rgb(b, hue - b.op("Floor", hue), spread, value)


@handles("AdjustSaturation")
def adjust_saturation(b: Builder, op: Op) -> Value:
    hue, spread, value = _to_hsv(b, op.inputs[0])
    saturation = b.where(value > 0, spread / value, 0) * op.inputs[1].cast(hue.dtype)
    return _to_rgb(b, hue, saturation.clip(0, 1) * value, value)


def _fold_inside(b: Builder, position: Value, size: Size, mode: str) -> Value:
    """Map a coordinate into the image as TensorFlow's fill modes do."""
    if mode == "CONSTANT":
        return position
    length = b.lift(size, np.float32)
    if mode == "REFLECT":
        rest = b.op("Mod", position, length * 2, fmod=1)
        below = b.where(rest < -length, rest + length * 2, -rest - 1)
        above = b.where(rest >= length, length * 2 - rest - 1, rest)
    elif mode == "WRAP":
        turns = b.op("Floor", abs(position) / b.op("Max", length - 1, 1))
        below, above = position + length * (turns + 1), position - length * turns
    else:
        below = above = position
    position = b.where(position < 0, below, b.where(position > length - 1, above, position))
    return position.clip(0, length - 1)


@handles("ImageProjectiveTransformV2", "ImageProjectiveTransformV3")
def projective_transform(b: Builder, op: Op) -> Value:
    image, transforms, output_size, *rest = op.inputs
    batch, height, width, channels = image.sizes()
    fill = b.lift(rest[0] if rest else 0, image.dtype)
    t = [transforms.take(i, 1).unsqueeze(1, 2) for i in range(8)]
    row = b.arange(output_size.entry(0), np.float32).unsqueeze(1)
    column = b.arange(output_size.entry(1), np.float32)
    depth, mode = t[6] * column + t[7] * row + 1, op.attr("fill_mode", "CONSTANT")
    x = _fold_inside(b, (t[0] * column + t[1] * row + t[2]) / depth, width, mode)
    y = _fold_inside(b, (t[3] * column + t[4] * row + t[5]) / depth, height, mode)
    pixels = image.reshape([batch * height * width, channels])
    first_pixel = (b.arange(batch) * (height * width)).unsqueeze(1, 2)

    def read(y: Value, x: Value) -> Value:
        y, x = y.cast(np.int64), x.cast(np.int64)
        near_y, near_x = y.clip(0, height - 1), x.clip(0, width - 1)
        inside = (near_y.eq(y) & near_x.eq(x)).unsqueeze(-1)
        return b.where(inside, pixels.take(first_pixel + near_y * width + near_x), fill)

    if op.attr("interpolation") == "NEAREST":
        result = read(*(b.op("Sign", v) * b.op("Floor", abs(v) + 0.5) for v in (y, x)))
    else:
        top, left = b.op("Floor", y), b.op("Floor", x)
        dtype = np.promote_types(image.dtype, np.float32)
        down, across = ((v - low).unsqueeze(-1).cast(dtype) for v, low in ((y, top), (x, left)))
        upper, lower = (
            (1 - across) * read(line, left).cast(dtype) + across * read(line, left + 1).cast(dtype)
            for line in (top, top + 1)
        )
        result = ((1 - down) * upper + down * lower).cast(image.dtype)
    return b.where(depth.eq(0).unsqueeze(-1), fill, result)
