"""The geometry of a sliding window, translated from TensorFlow's attributes to ONNX's."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from ...._errors import Unsupported
from ..builder import Builder, Op, Size, Value

_Item = TypeVar("_Item")


class Padding(NamedTuple):
    """The amounts at the start and at the end of each spatial axis."""

    before: list[Size]
    after: list[Size]

    def static(self) -> list[int] | None:
        """Return the amounts in the order of ONNX's `pads`, or None if any is dynamic."""
        amounts = [*self.before, *self.after]
        known = [amount for amount in amounts if isinstance(amount, int)]
        if len(known) < len(amounts):
            return None
        return known

    def apply(self, b: Builder, x: Value) -> Value:
        """Pad a tensor in ONNX's layout with zeros. A negative amount crops."""
        return b.pad(x, before=[0, 0, *self.before], after=[0, 0, *self.after])


class Layout:
    """The attributes of a convolution or pooling, cut down to the spatial axes.

    Attributes:
        rank: The number of spatial axes. Each list below has that many entries.
        channels_last: Whether the op's tensors have their channels last, and not second.
        axes: The positions of the spatial axes in the op's tensors.
        window, strides, dilations, spans: The window's geometry along each of them.
        pads_to_same: Whether the padding is "SAME", and so depends on the size of the input.
        explicit_padding: The padding otherwise, which is all zeros for "VALID".
    """

    def __init__(self, op: Op, kernel: Value | None = None) -> None:
        """Take the window from the kernel's shape, or for an op without one from its attributes."""
        self.rank = 3 if "3D" in op.type else 2
        self.channels_last = not op.attr("data_format", "NHWC").startswith("NC")
        first_axis = 1 if self.channels_last else 2
        self.axes = list(range(first_axis, first_axis + self.rank))

        # ExtractImagePatches says "ksizes" and "rates" where the others say "ksize" and
        # "dilations". Pooling has no dilations at all.
        if kernel is None:
            self.window: list[int] = self._spatial(op.attr("ksize") or op.attr("ksizes"))
        else:
            self.window = kernel_shape(kernel)[:-2]
        self.strides: list[int] = self._spatial(op.attr("strides"))
        dilations = op.attr("dilations") or op.attr("rates") or [1] * self.rank
        self.dilations: list[int] = self._spatial(dilations)
        self.spans = [
            (taps - 1) * dilation + 1
            for taps, dilation in zip(self.window, self.dilations, strict=True)
        ]

        self.pads_to_same: bool = op.attr("padding") == "SAME"
        pairs = op.attr("explicit_paddings") or [0, 0] * self.rank  # before, after, before, ...
        self.explicit_padding = Padding(self._spatial(pairs[::2]), self._spatial(pairs[1::2]))

    def _spatial(self, values: Sequence[_Item]) -> list[_Item]:
        """Drop the entries for the batch and the channels, if the list has them."""
        if len(values) == self.rank:
            return list(values)
        return [values[axis] for axis in self.axes]

    def defeats_auto_pad(self, x: Value) -> bool:
        """Tell whether tf2onnx's padding would fail, for an input in TensorFlow's layout.

        For dynamic sizes it leaves "SAME" to ONNX's `auto_pad`. onnxruntime refuses that with a
        dilation, and gets it wrong for a stride that is longer than the span.
        """
        is_dilated = max(self.dilations) > 1
        skips_pixels = any(
            stride > span for stride, span in zip(self.strides, self.spans, strict=True)
        )
        if not self.pads_to_same or not (is_dilated or skips_pixels):
            return False
        return None in self._spatial(x.shape)

    def padding(self, b: Builder, x: Value) -> Padding:
        """Return TensorFlow's padding, for an input in ONNX's layout.

        With "SAME", a size of 6, a stride of 2 and a span of 3, the last window starts at 4 and
        sticks out by 1. That gives no padding before, and 1 after.
        """
        if not self.pads_to_same:
            return self.explicit_padding
        padding = Padding(before=[], after=[])
        for size, stride, span in zip(x.sizes()[2:], self.strides, self.spans, strict=True):
            last_start = (size - 1) // stride * stride
            total = b.larger(last_start + span - size, 0)
            padding.before.append(total // 2)
            padding.after.append((total + 1) // 2)
        return padding

    def attributes(self) -> dict[str, list[int]]:
        """Return the window's geometry as attributes for Conv and ConvTranspose."""
        return {"strides": self.strides, "dilations": self.dilations, "kernel_shape": self.window}

    def to_onnx(self, x: Value) -> Value:
        """Transpose one of the op's tensors to (batch, channels, *spatial)."""
        if not self.channels_last:
            return x
        return x.transpose([0, self.rank + 1, *self.axes])

    def from_onnx(self, x: Value) -> Value:
        """Undo `to_onnx`."""
        if not self.channels_last:
            return x
        return x.transpose([0, *range(2, self.rank + 2), 1])

    def kernel_to_onnx(self, kernel: Value) -> Value:
        """Transpose a kernel from (*window, in, out) to (out, in, *window)."""
        order = [self.rank + 1, self.rank, *range(self.rank)]
        dequantize = kernel.producer
        if dequantize.type != "DequantizeLinear":
            return kernel.transpose(order)

        # Runtimes look for such a pair right in front of the convolution, so it moves along.
        quantize = dequantize.inputs[0].producer
        if quantize.type != "QuantizeLinear":
            return kernel.transpose(order)
        weights, *grid = quantize.inputs
        axis = order.index(dequantize.attr("axis", self.rank) % len(order))
        quantized = kernel.b.op("QuantizeLinear", weights.transpose(order), *grid, axis=axis)
        return kernel.b.op("DequantizeLinear", quantized, *dequantize.inputs[1:], axis=axis)


def kernel_shape(kernel: Value) -> list[int]:
    """Return (*window, in, out), or refuse the op if any of them is dynamic."""
    known = [size for size in kernel.shape if size is not None]
    if len(known) < kernel.rank:
        raise Unsupported("needs a kernel of static shape")
    return known
