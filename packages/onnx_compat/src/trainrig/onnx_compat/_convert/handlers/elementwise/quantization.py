"""Fake quantization, as quantization-aware training leaves it in a model.

It rounds floats to evenly spaced *levels* and returns them as floats. The levels are numbered from
0 (or 1, with `narrow_range`) to 2**num_bits - 1, and lie one *step* apart. The range is shifted a
little, so that one level, the *zero point*, is exactly 0.0. With 2 bits and the range [-1, 5] the
step is 2, the zero point is level 1, and the levels stand for -2, 0, 2 and 4.
"""

import numpy as np

from ...._core.types import Array
from ..builder import Builder, Op, Value
from ..registry import handles

_STEPS_OF_UINT8 = 255


@handles("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quantize(b: Builder, op: Op) -> Value:
    """Round to the nearest level.

    tf2onnx takes 8 bits only, and may round the zero point the other way. The constants here are
    worked out in float32 and in TensorFlow's order, so that ties break as they do there.
    """
    x = op.inputs[0]
    low, high = _range(op)
    first_level = np.float32(op.attr("narrow_range"))
    last_level = np.float32(2 ** op.attr("num_bits") - 1)
    step_count = last_level - first_level
    step: Array = (high - low) / step_count

    # An empty range has a step of 0, and gives zeros. Any width keeps the divisions finite.
    width = np.where(high == low, np.float32(1), high - low)
    level_of_zero = np.clip(first_level - low / (width / step_count), first_level, last_level)
    zero_point = np.floor(level_of_zero + np.float32(0.5))

    is_per_channel = step.ndim > 0
    if step_count == _STEPS_OF_UINT8 and not is_per_channel and step > 0:
        # Runtimes recognise this pair, and may then compute in integers.
        grid = b.const(step), b.const(zero_point, np.uint8)
        return b.op("DequantizeLinear", b.op("QuantizeLinear", x, *grid), *grid)

    shifted_low = (first_level - zero_point) * step
    shifted_high = (last_level - zero_point) * step
    steps_from_low = (x.clip(shifted_low, shifted_high) - shifted_low) * (step_count / width)
    steps_from_zero = steps_from_low - (zero_point - first_level)
    return b.op("Floor", steps_from_zero + 0.5) * step


def _range(op: Op) -> tuple[Array, Array]:
    """Return the lowest and highest value to represent: scalars, or one for each channel."""
    if op.type == "FakeQuantWithMinMaxArgs":
        low, high = op.attr("min"), op.attr("max")
    else:
        low, high = op.inputs[1].static("range"), op.inputs[2].static("range")
    return np.asarray(low, np.float32), np.asarray(high, np.float32)
