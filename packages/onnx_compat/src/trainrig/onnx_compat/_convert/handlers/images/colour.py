"""Conversions between RGB and HSV, and the adjustments that go through HSV.

The *value* of a pixel is its largest channel, and its *chroma* is the largest less the smallest.
The *saturation* is chroma / value. The *hue* is an angle, as a fraction of a turn: red is 0, green
1/3 and blue 2/3. A *sector* is a sixth of a turn.

tf2onnx lacks the conversions. It has the adjustments, which it builds by sorting the channels of
each pixel; the formulas here need no sort.
"""

from typing import NamedTuple

from ..builder import Builder, Op, Value
from ..registry import handles

_SECTORS = 6


class _Colour(NamedTuple):
    """One tensor for each coordinate, without the axis of channels."""

    hue: Value
    chroma: Value
    value: Value


def _channels(image: Value) -> list[Value]:
    return [image.take(channel, axis=-1) for channel in range(3)]


def _from_rgb(b: Builder, image: Value) -> _Colour:
    red, green, blue = _channels(image)
    value = b.op("Max", red, green, blue)
    chroma = value - b.op("Min", red, green, blue)

    # The hue is within a sector of the largest channel's own. Red wins a tie, and then green.
    near_red = (green - blue) / chroma
    near_green = (blue - red) / chroma + 2
    near_blue = (red - green) / chroma + 4
    sector = b.where(red.eq(value), near_red, b.where(green.eq(value), near_green, near_blue))

    hue = b.where(chroma > 0, sector / _SECTORS, 0)  # Grey has no hue, and gets 0.
    hue = b.where(hue < 0, hue + 1, hue)
    return _Colour(hue, chroma, value)


def _to_rgb(b: Builder, colour: _Colour) -> Value:
    # A channel is at `value` within a sector of its own hue, and falls by `chroma` over the next.
    sector = colour.hue * _SECTORS
    red = abs(sector - 3) - 1
    green = 2 - abs(sector - 2)
    blue = 2 - abs(sector - 4)
    channels = []
    for strength in (red, green, blue):
        channels.append(colour.value - colour.chroma * (1 - strength.clip(0, 1)))
    return b.stack(channels, axis=-1)


def _saturation(b: Builder, colour: _Colour) -> Value:
    return b.where(colour.value > 0, colour.chroma / colour.value, 0)  # Black gets 0.


@handles("RGBToHSV")
def rgb_to_hsv(b: Builder, op: Op) -> Value:
    """Turn the channels (red, green, blue) into (hue, saturation, value)."""
    (image,) = op.inputs
    colour = _from_rgb(b, image)
    return b.stack([colour.hue, _saturation(b, colour), colour.value], axis=-1)


@handles("HSVToRGB")
def hsv_to_rgb(b: Builder, op: Op) -> Value:
    """Turn the channels (hue, saturation, value) into (red, green, blue)."""
    (image,) = op.inputs
    hue, saturation, value = _channels(image)
    return _to_rgb(b, _Colour(hue, saturation * value, value))


@handles("AdjustHue")
def adjust_hue(b: Builder, op: Op) -> Value:
    """Add `delta` to the hue of an RGB image, wrapping round at a full turn."""
    image, delta = op.inputs
    colour = _from_rgb(b, image)
    turned = colour.hue + delta.cast(image.dtype)
    hue = turned - b.op("Floor", turned)
    return _to_rgb(b, _Colour(hue, colour.chroma, colour.value))


@handles("AdjustSaturation")
def adjust_saturation(b: Builder, op: Op) -> Value:
    """Multiply the saturation of an RGB image by `factor`, and keep it within [0, 1]."""
    image, factor = op.inputs
    colour = _from_rgb(b, image)
    saturation = (_saturation(b, colour) * factor.cast(image.dtype)).clip(0, 1)
    return _to_rgb(b, _Colour(colour.hue, saturation * colour.value, colour.value))
