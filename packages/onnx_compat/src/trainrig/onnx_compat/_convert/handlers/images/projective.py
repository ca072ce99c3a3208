"""Projective transforms, which Keras's rotation, zoom and shear use. tf2onnx has no handler.

Each image has eight parameters. Its output pixel (x, y) is read from the input at

    ((a0 x + a1 y + a2) / k,  (b0 x + b1 y + b2) / k),  where k = c0 x + c1 y + 1.

The *fill mode* says what lies outside the image, here for a row of pixels a b c d:

    CONSTANT   0 0 0 0 | a b c d | 0 0 0 0   (or another fill value)
    NEAREST    a a a a | a b c d | d d d d
    REFLECT    d c b a | a b c d | d c b a
    WRAP       a b c d | a b c d | a b c d
"""

import numpy as np

from ..builder import Builder, Op, Size, Value
from ..registry import handles

_PARAMETER_COUNT = 8


class Sampler:
    """Reads a batch of images at positions of shape (batch, output height, output width).

    `numbers` says which image each row of positions is in. By default, they go together in order.
    """

    def __init__(
        self, b: Builder, images: Value, fill: Value, numbers: Value | None = None
    ) -> None:
        self.b = b
        self.fill = fill
        self.dtype = images.dtype
        batch, self.height, self.width, channels = images.sizes()
        # With all pixels in one list, a single gather reads at any mix of images, rows and columns.
        self.pixels = images.reshape([batch * self.height * self.width, channels])
        if numbers is None:
            numbers = b.arange(batch)
        self.image_starts = (numbers * (self.height * self.width)).unsqueeze(1, 2)

    def pixel(self, y: Value, x: Value) -> Value:
        """Read at whole-numbered positions. Outside the image, that gives the fill value."""
        y, x = y.cast(np.int64), x.cast(np.int64)
        row, column = y.clip(0, self.height - 1), x.clip(0, self.width - 1)
        is_inside = (row.eq(y) & column.eq(x)).unsqueeze(-1)
        found = self.pixels.take(self.image_starts + row * self.width + column)
        return self.b.where(is_inside, found, self.fill)

    def nearest(self, y: Value, x: Value) -> Value:
        """Read the pixel that is closest to each position."""
        return self.pixel(_round_half_away(self.b, y), _round_half_away(self.b, x))

    def bilinear(self, y: Value, x: Value) -> Value:
        """Blend the four pixels around each position."""
        dtype = np.promote_types(self.dtype, np.float32)
        top, left = self.b.op("Floor", y), self.b.op("Floor", x)
        bottom_weight = (y - top).unsqueeze(-1).cast(dtype)
        right_weight = (x - left).unsqueeze(-1).cast(dtype)

        def blend_along(row: Value) -> Value:
            on_left = self.pixel(row, left).cast(dtype)
            on_right = self.pixel(row, left + 1).cast(dtype)
            return (1 - right_weight) * on_left + right_weight * on_right

        blended = (1 - bottom_weight) * blend_along(top) + bottom_weight * blend_along(top + 1)
        return blended.cast(self.dtype)


def _round_half_away(b: Builder, x: Value) -> Value:
    """Round 2.5 to 3 and -2.5 to -3, as TensorFlow does here. ONNX's Round goes to even."""
    return b.op("Sign", x) * b.op("Floor", abs(x) + 0.5)


def _apply_fill_mode(b: Builder, position: Value, size: Size, mode: str) -> Value:
    """Map a coordinate into the image, by the same arithmetic as TensorFlow's kernel."""
    if mode == "CONSTANT":
        return position  # It stays outside, where the sampler reads the fill value.

    length = b.lift(size, np.float32)
    if mode == "REFLECT":
        period = length * 2
        phase = b.op("Mod", position, period, fmod=1)  # This has the sign of the position.
        if_before = b.where(phase < -length, phase + period, -phase - 1)
        if_after = b.where(phase >= length, period - phase - 1, phase)
    elif mode == "WRAP":
        # TensorFlow counts the turns in units of length - 1, but moves by the whole length.
        turns = b.op("Floor", abs(position) / b.op("Max", length - 1, 1))
        if_before = position + length * (turns + 1)
        if_after = position - length * turns
    else:  # NEAREST needs only the final clip.
        if_before = if_after = position

    last = length - 1
    mapped = b.where(position < 0, if_before, b.where(position > last, if_after, position))
    return mapped.clip(0, last)


@handles("ImageProjectiveTransformV2", "ImageProjectiveTransformV3")
def projective_transform(b: Builder, op: Op) -> Value:
    """Compute each output pixel's source position, map it into the image, and sample there."""
    images, transforms, output_size, *given_fill = op.inputs  # Only V3 has a fill value.
    fill = b.lift(given_fill[0] if given_fill else 0, images.dtype)
    sampler = Sampler(b, images, fill)

    # These have shapes (batch, 1, 1), (output height, 1) and (output width,), and broadcast.
    a0, a1, a2, b0, b1, b2, c0, c1 = (
        transforms.take(i, axis=1).unsqueeze(1, 2) for i in range(_PARAMETER_COUNT)
    )
    y = b.arange(output_size.entry(0), np.float32).unsqueeze(1)
    x = b.arange(output_size.entry(1), np.float32)

    k = c0 * x + c1 * y + 1
    mode = op.attr("fill_mode", "CONSTANT")
    source_x = _apply_fill_mode(b, (a0 * x + a1 * y + a2) / k, sampler.width, mode)
    source_y = _apply_fill_mode(b, (b0 * x + b1 * y + b2) / k, sampler.height, mode)

    if op.attr("interpolation") == "NEAREST":
        sampled = sampler.nearest(source_y, source_x)
    else:
        sampled = sampler.bilinear(source_y, source_x)
    # Where k is 0, the source lies at infinity.
    return b.where(k.eq(0).unsqueeze(-1), fill, sampled)
