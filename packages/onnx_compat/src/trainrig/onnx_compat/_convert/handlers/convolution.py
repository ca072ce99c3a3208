"""Convolution and pooling at every rank: groups, padding of dynamic sizes, and transposes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._errors import Unsupported
from .builder import Builder, Op, Size, Value
from .registry import handles


class _Layout:
    """The attributes of a convolution or pooling, cut down to the spatial axes."""

    def __init__(self, op: Op, kernel: Value | None = None) -> None:
        if kernel is not None and None in kernel.shape:
            raise Unsupported("needs a kernel of static shape")
        self.rank = 3 if "3D" in op.type else 2
        self.channels_last = not op.attr("data_format", "NHWC").startswith("NC")
        self.axes = [i + (1 if self.channels_last else 2) for i in range(self.rank)]
        self.strides = self.spatial(op.attr("strides"))
        self.dilations = self.spatial(op.attr("dilations") or op.attr("rates") or [1] * self.rank)
        window = op.attr("ksize") or op.attr("ksizes") if kernel is None else kernel.shape[:-2]
        self.window = self.spatial(window)
        self.spans = [(k - 1) * d + 1 for k, d in zip(self.window, self.dilations, strict=True)]
        self.padding = op.attr("padding")
        explicit = op.attr("explicit_paddings") or [0] * 2 * self.rank
        self.before: list[Size] = self.spatial(explicit[::2])
        self.after: list[Size] = self.spatial(explicit[1::2])

    def spatial(self, values: Sequence[Any]) -> list[Any]:
        return list(values) if len(values) == self.rank else [values[axis] for axis in self.axes]

    def defeats_auto_pad(self, x: Value) -> bool:
        """onnxruntime's refuses dilation, and goes wrong for a stride past the window."""
        awkward = max(self.dilations) > 1 or any(np.greater(self.strides, self.spans))
        return awkward and self.padding == "SAME" and None in self.spatial(x.shape)

    def pads(self, b: Builder, x: Value) -> tuple[list[Size], list[Size]]:
        """Return the padding before and after, for an input in ONNX's layout."""
        if self.padding != "SAME":
            return self.before, self.after
        totals = [
            _not_negative(b, (size - 1) // stride * stride + span - size)
            for size, stride, span in zip(x.sizes()[2:], self.strides, self.spans, strict=True)
        ]
        return [total // 2 for total in totals], [(total + 1) // 2 for total in totals]

    def attributes(self) -> dict[str, list[int]]:
        return {"strides": self.strides, "dilations": self.dilations, "kernel_shape": self.window}

    def to_onnx(self, x: Value) -> Value:
        return x.transpose([0, self.rank + 1, *self.axes]) if self.channels_last else x

    def from_onnx(self, x: Value) -> Value:
        return x.transpose([0, *range(2, self.rank + 2), 1]) if self.channels_last else x

    def kernel(self, kernel: Value) -> Value:
        return kernel.transpose([self.rank + 1, self.rank, *range(self.rank)])


def _not_negative(b: Builder, size: Size) -> Size:
    return max(size, 0) if isinstance(size, int) else b.op("Max", size, 0)


def _static(sizes: Sequence[Size]) -> list[int] | None:
    known = [size for size in sizes if isinstance(size, int)]
    return known if len(known) == len(sizes) else None


@handles("Conv2D", "Conv3D", "DepthwiseConv2dNative")
def convolution(b: Builder, op: Op) -> Value | None:
    x, kernel, *bias = op.inputs
    if x.rank != kernel.rank or None in kernel.shape:
        return None
    layout = _Layout(op, kernel)
    if op.type != "Conv3D" and not layout.defeats_auto_pad(x):
        return None
    x = layout.to_onnx(x)
    if op.type == "DepthwiseConv2dNative":
        groups, multiplier = (size or 0 for size in kernel.shape[-2:])
        kernel = kernel.reshape([*layout.window, 1, groups * multiplier])
    else:
        groups = (x.shape[1] or kernel.shape[-2] or 1) // (kernel.shape[-2] or 1)
    before, after = layout.pads(b, x)
    if (pads := _static(before + after)) is None:
        x, pads = b.pad(x, [0, 0, *before], [0, 0, *after]), [0] * 2 * layout.rank
    y = b.op(
        "Conv", x, layout.kernel(kernel), *bias, group=groups, pads=pads, **layout.attributes()
    )
    return layout.from_onnx(y)


@handles("MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D")
def pooling(b: Builder, op: Op) -> Value | None:
    layout = _Layout(op)
    if not layout.defeats_auto_pad(op.inputs[0]):
        return None
    x = layout.to_onnx(op.inputs[0])
    before, after = ([0, 0, *side] for side in layout.pads(b, x))
    inside = b.pad(b.const(1, x.dtype).expand([1, 1, *x.sizes()[2:]]), before, after)
    x, options = b.pad(x, before, after), {"kernel_shape": layout.window, "strides": layout.strides}
    if op.type.startswith("Max"):
        return layout.from_onnx(b.op("MaxPool", b.where(inside > 0, x, -np.inf), **options))
    return layout.from_onnx(
        b.op("AveragePool", x, **options) / b.op("AveragePool", inside, **options)
    )


@handles("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def transposed_convolution(b: Builder, op: Op) -> Value:
    """Compute the full transposed convolution, then crop or extend it to TensorFlow's size."""
    output_sizes, kernel, x, *bias = op.inputs
    layout = _Layout(op, kernel)
    x = layout.to_onnx(x)
    before, after = list(layout.before), []
    for i, axis in enumerate(layout.axes):
        wanted = op.outputs[0].shape[axis] or output_sizes.entry(axis)
        excess = (x.size(i + 2) - 1) * layout.strides[i] + layout.spans[i] - wanted
        if layout.padding == "SAME":
            before[i] = _not_negative(b, excess) // 2
        after.append(excess - before[i])
    options: dict[str, Any] = layout.attributes()
    channels = op.outputs[0].shape[-1 if layout.channels_last else 1]
    options["group"] = channels // (kernel.shape[-2] or 1) if channels else 1
    crops = _static(before + after)
    if crops is not None and all(np.less(np.negative(crops[layout.rank :]), layout.strides)):
        options["pads"] = [max(crop, 0) for crop in crops]
        options["output_padding"] = [max(-crop, 0) for crop in crops[layout.rank :]]
        return layout.from_onnx(b.op("ConvTranspose", x, layout.kernel(kernel), *bias, **options))
    y = b.op("ConvTranspose", x, layout.kernel(kernel), **options)
    y = b.pad(y, [0, 0, *(-n for n in before)], [0, 0, *(-n for n in after)])
    return layout.from_onnx(y + bias[0].unsqueeze(*range(1, layout.rank + 1)) if bias else y)


@handles("BiasAdd", "AddV2")
def bias_of_1d_convolution(b: Builder, op: Op) -> Value | None:
    """TensorFlow squeezes a 2-D convolution before adding the bias, so they cannot fuse."""
    squeeze, bias = op.inputs[0].producer, op.inputs[1]
    if squeeze.type != "Squeeze" or op.attr("data_format", "NHWC") != "NHWC":
        return None
    (wide,) = squeeze.inputs
    if wide.producer.type != "Conv2D" or squeeze.attr("squeeze_dims") not in ([1], [-3]):
        return None
    if (
        (values := bias.constant) is None
        or not 1 <= values.ndim <= 3
        or values.size != values.shape[-1]
    ):
        return None
    return (wide + values.ravel()).squeeze(1)


@handles("ExtractImagePatches")
def patches(b: Builder, op: Op) -> Value:
    layout, (x,) = _Layout(op), op.inputs
    before, after = layout.pads(b, layout.to_onnx(x))
    x = b.pad(x, [0, *before, 0], [0, *after, 0])
    batch, *sizes, channels = x.sizes()
    counts = [
        (n - span) // step + 1
        for n, span, step in zip(sizes, layout.spans, layout.strides, strict=True)
    ]
    for i in (1, 0):
        starts = b.arange(counts[i]).unsqueeze(1) * layout.strides[i]
        x = x.take(starts + np.arange(layout.window[i]) * layout.dilations[i], i + 1)
    depth = layout.window[0] * layout.window[1] * channels
    return x.transpose([0, 1, 3, 2, 4, 5]).reshape([batch, *counts, depth])
