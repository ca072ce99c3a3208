"""Fake quantization, as quantization-aware training leaves it in a model."""

import numpy as np

from .builder import Builder, Op, Value
from .registry import handles


@handles("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quantize(b: Builder, op: Op) -> Value:
    """tf2onnx takes 8 bits only, and may round the zero point the other way."""
    x, *given = op.inputs
    limits = [limit.static("range") for limit in given] or [op.attr("min"), op.attr("max")]
    low, high = (np.asarray(limit, np.float32) for limit in limits)
    first, last = np.float32(op.attr("narrow_range")), np.float32(2 ** op.attr("num_bits") - 1)
    step = (high - low) / (last - first)
    width = np.where(high == low, np.float32(1), high - low)  # An empty range gives zeros.
    zero = np.floor(np.clip(first - low / (width / (last - first)), first, last) + np.float32(0.5))
    if last - first == 255 and not step.ndim and step > 0:  # Runtimes recognise this pair.
        grid = b.const(step), b.const(zero, np.uint8)
        return b.op("DequantizeLinear", b.op("QuantizeLinear", x, *grid), *grid)
    low, high = (first - zero) * step, (last - zero) * step
    levels = (x.clip(low, high) - low) * ((last - first) / width)
    return b.op("Floor", levels - (zero - first) + 0.5) * step
