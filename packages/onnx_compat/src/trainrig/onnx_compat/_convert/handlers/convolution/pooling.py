"""Pooling with "SAME" padding over dynamic sizes, where the stride is longer than the window."""

import math

from ..builder import Builder, Op, Value
from ..registry import handles
from .layout import Layout


@handles("MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D")
def pooling(b: Builder, op: Op) -> Value | None:
    """Pad in a node of its own, and pool so that the padding does not count, as in TensorFlow.

    tf2onnx leaves the padding to `auto_pad`, which is kept wherever onnxruntime gets it right.
    """
    (x,) = op.inputs
    layout = Layout(op)
    if not layout.defeats_auto_pad(x):
        return None

    x = layout.to_onnx(x)
    padding = layout.padding(b, x)
    padded = padding.apply(b, x)
    # 1 on the image and 0 on the padding.
    mask = padding.apply(b, b.full([1, 1, *x.sizes()[2:]], 1, x.dtype))

    def pool(kind: str, values: Value) -> Value:
        return b.op(kind, values, kernel_shape=layout.window, strides=layout.strides)

    if op.type.startswith("Max"):
        y = pool("MaxPool", b.where(mask > 0, padded, -math.inf))
    else:
        # The average of the mask is the share of each window that lies on the image.
        y = pool("AveragePool", padded) / pool("AveragePool", mask)
    return layout.from_onnx(y)
