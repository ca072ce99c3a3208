"""Convolutions that tf2onnx gets wrong, and the bias that it leaves outside of 1-D ones."""

from ..builder import Builder, Op, Value
from ..registry import handles
from .layout import Layout, kernel_shape


@handles("Conv2D", "Conv3D", "DepthwiseConv2dNative")
def convolution(b: Builder, op: Op) -> Value | None:
    """Write a Conv with its groups and its padding spelled out.

    tf2onnx gives every Conv3D one group, so all of those are converted here. A 2-D convolution is
    declined, unless its padding is one that `Layout.defeats_auto_pad` describes.
    """
    x, kernel, *bias = op.inputs  # tf2onnx may have merged a BiasAdd into the node.
    if x.rank != kernel.rank or None in kernel.shape:
        return None
    layout = Layout(op, kernel)
    if op.type != "Conv3D" and not layout.defeats_auto_pad(x):
        return None

    x = layout.to_onnx(x)
    if op.type == "DepthwiseConv2dNative":
        # Each input channel is a group of its own, with `multiplier` outputs.
        groups, multiplier = kernel_shape(kernel)[-2:]
        kernel = kernel.reshape([*layout.window, 1, groups * multiplier])
    else:
        groups = group_count(x.shape[1], kernel)

    padding = layout.padding(b, x)
    pads = padding.static()
    if pads is None:  # An attribute cannot hold dynamic amounts, so they get a node of their own.
        x = padding.apply(b, x)
        pads = [0, 0] * layout.rank
    kernel = layout.kernel_to_onnx(kernel)
    y = b.op("Conv", x, kernel, *bias, group=groups, pads=pads, **layout.attributes())
    return layout.from_onnx(y)


def group_count(channels: int | None, kernel: Value) -> int:
    """Return the number of groups, which TensorFlow implies by a kernel with fewer channels.

    A kernel for 4 input channels makes 3 groups of 12. Dynamic channels count as one group.
    """
    if not channels:
        return 1
    channels_per_group = kernel_shape(kernel)[-2] or 1
    return channels // channels_per_group


def bias_of_1d_convolution(b: Builder, op: Op) -> Value | None:
    """Turn `squeeze(conv2d(x)) + bias` into `squeeze(conv2d(x) + bias)`.

    TensorFlow runs a 1-D convolution as a 2-D one of height 1, and squeezes that axis out before it
    adds the bias. The optimizer fuses a bias into a Conv only if nothing lies between them.
    """
    squeezed, bias = op.inputs
    squeeze = squeezed.producer
    if squeeze.type != "Squeeze" or op.attr("data_format", "NHWC") != "NHWC":
        return None
    (convolved,) = squeeze.inputs
    squeezes_height = squeeze.attr("squeeze_dims") in ([1], [-3])
    if convolved.producer.type != "Conv2D" or not squeezes_height:
        return None

    # A bias is a constant of shape (channels,), (1, channels) or (1, 1, channels).
    values = bias.constant
    if values is None or not 1 <= values.ndim <= 3 or values.size != values.shape[-1]:
        return None
    return (convolved + values.ravel()).squeeze(1)
