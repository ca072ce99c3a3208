"""Transposed convolution, which TensorFlow names after its use as the gradient of a convolution.

Along an axis, n inputs spread over (n - 1) stride + span pixels. This is the *full* result.
TensorFlow is told the output size, and crops or extends the full result to it. With "VALID"
padding, 3 inputs, a stride of 3 and a span of 2, the full result has 8 pixels and Keras asks for 9.
tf2onnx writes that as a negative padding, which onnxruntime refuses.
"""

from typing import Any

from ..builder import Builder, Op, Value
from ..registry import handles
from .forward import group_count
from .layout import Layout, Padding


@handles("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def transposed_convolution(b: Builder, op: Op) -> Value:
    """Write a ConvTranspose, and crop or extend its result to TensorFlow's size."""
    _output_sizes, kernel, x, *bias = op.inputs  # tf2onnx may have merged a BiasAdd into the node.
    layout = Layout(op, kernel)
    x = layout.to_onnx(x)
    crops = _crops(b, op, layout, x)

    channel_axis = -1 if layout.channels_last else 1
    attributes: dict[str, Any] = layout.attributes()
    attributes["group"] = group_count(op.outputs[0].shape[channel_axis], kernel)
    kernel = layout.kernel_to_onnx(kernel)

    crop_attributes = _as_attributes(crops, layout)
    if crop_attributes is not None:
        y = b.op("ConvTranspose", x, kernel, *bias, **attributes, **crop_attributes)
        return layout.from_onnx(y)

    full = b.op("ConvTranspose", x, kernel, **attributes)
    padding = Padding([-crop for crop in crops.before], [-crop for crop in crops.after])
    y = padding.apply(b, full)
    if bias:  # It is added last, so that it also reaches the pixels that extend the result.
        y = y + bias[0].as_first_axis_of(layout.rank + 1)
    return layout.from_onnx(y)


def _crops(b: Builder, op: Op, layout: Layout, x: Value) -> Padding:
    """Return how much to cut from each end of the full result. A negative amount extends it."""
    output_sizes = op.inputs[0]
    crops = Padding(before=[], after=[])
    for i, axis in enumerate(layout.axes):
        wanted_size = op.outputs[0].shape[axis] or output_sizes.entry(axis)
        full_size = (x.size(2 + i) - 1) * layout.strides[i] + layout.spans[i]
        excess = full_size - wanted_size
        before = layout.explicit_padding.before[i]
        if layout.pads_to_same:
            before = b.larger(excess, 0) // 2
        crops.before.append(before)
        crops.after.append(excess - before)
    return crops


def _as_attributes(crops: Padding, layout: Layout) -> dict[str, list[int]] | None:
    """Express the crops through ConvTranspose's own attributes, or return None if they cannot be.

    `pads` crops, and `output_padding` extends the end by less than a stride. Both are static.
    """
    amounts = crops.static()
    if amounts is None:
        return None
    extensions = [max(-crop, 0) for crop in amounts[layout.rank :]]
    for extension, stride in zip(extensions, layout.strides, strict=True):
        if extension >= stride:
            return None
    return {"pads": [max(crop, 0) for crop in amounts], "output_padding": extensions}
