"""Copies out the pixels under each position of a window."""

import numpy as np

from ..builder import Builder, Op, Size, Value
from ..registry import handles
from .layout import Layout


@handles("ExtractImagePatches")
def patches(b: Builder, op: Op) -> Value:
    """tf.image.extract_patches, as one gather for each spatial axis.

    The result has shape (batch, rows, columns, depth), with each patch flattened into the depth.
    tf2onnx convolves with an identity kernel, and writes the input's sizes into the graph as
    constants, so it cannot take dynamic ones.
    """
    (x,) = op.inputs
    layout = Layout(op)
    padding = layout.padding(b, layout.to_onnx(x))
    x = b.pad(x, before=[0, *padding.before, 0], after=[0, *padding.after, 0])

    batch, *image_sizes, channels = x.sizes()
    patch_counts: list[Size] = []
    for size, span, stride in zip(image_sizes, layout.spans, layout.strides, strict=True):
        patch_counts.append((size - span) // stride + 1)

    # A gather splits its axis in two, (patch, tap). The width goes first, so the height stays put.
    for i in (1, 0):
        starts = b.arange(patch_counts[i]).unsqueeze(1) * layout.strides[i]
        taps = np.arange(layout.window[i]) * layout.dilations[i]
        x = x.take(starts + taps, axis=1 + i)

    # Now x is (batch, rows, row taps, columns, column taps, channels).
    taps_last = x.transpose([0, 1, 3, 2, 4, 5])
    depth = layout.window[0] * layout.window[1] * channels
    return taps_last.reshape([batch, *patch_counts, depth])
