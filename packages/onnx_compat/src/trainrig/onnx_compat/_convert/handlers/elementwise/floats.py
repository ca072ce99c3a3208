"""Ops that depend on how floats are stored: signed zeros, infinities, neighbours and rounding.

ONNX cannot read the bits of a float, so each is built from arithmetic.
"""

import math

import numpy as np
import onnx

from ..builder import Builder, Op, Value
from ..registry import handles


def signbit(x: Value) -> Value:
    """Tell where x is negative or -0.0."""
    return (x < 0) | (1 / x < 0)  # 1 / -0.0 is -inf.


def is_infinite(x: Value) -> Value:
    """Tell where x is inf or -inf. Unlike ONNX's IsInf before opset 20, this takes float16."""
    return abs(x).eq(math.inf)


def atan2(b: Builder, y: Value, x: Value) -> Value:
    """Return the angle of the point (x, y), in [-pi, pi].

    It is found in the first quadrant and then mirrored. The sign of a zero counts, as in C:
    atan2(0.0, -0.0) is pi, and atan2(-0.0, -1) is -pi.
    """
    rise, run = abs(y), abs(x)
    # 0 / 0 and inf / inf are NaN. Their slopes are taken to be 0 and 1.
    slope = b.where(rise.eq(run), (rise > 0).cast(x.dtype), rise / run)
    first_quadrant = b.op("Atan", slope)
    upper_half = b.where(signbit(x), math.pi - first_quadrant, first_quadrant)
    sign_of_y = 1 - 2 * signbit(y).cast(x.dtype)
    return upper_half * sign_of_y


@handles("Atan2")
def angle(b: Builder, op: Op) -> Value:
    """atan2(y, x). tf2onnx's formula takes the signs with Sign, which is 0 for both zeros."""
    y, x = op.inputs
    return atan2(b, y, x)


@handles("IsInf")
def is_inf(b: Builder, op: Op) -> Value:
    """|x| == inf. tf2onnx refuses float16."""
    (x,) = op.inputs
    return is_infinite(x)


@handles("IsFinite")
def is_finite(b: Builder, op: Op) -> Value:
    """|x| < inf, which is false for NaN too. tf2onnx uses IsInf, which takes no float16."""
    (x,) = op.inputs
    return abs(x) < math.inf


@handles("NextAfter")
def next_after(b: Builder, op: Op) -> Value:
    """The float next to x in the direction of `toward`. tf2onnx has no handler.

    Adding just over half the gap between two floats rounds to the neighbour. That gap is between
    |x| eps / 2 and |x| eps, so a step of |x| eps / 2 (1 + eps) always reaches it and never passes
    it.
    """
    x, toward = op.inputs
    limits = np.finfo(x.dtype)
    relative_step = limits.eps / 2 * (1 + limits.eps)
    step = b.op("Max", abs(x) * relative_step, limits.smallest_subnormal)
    direction = b.op("Sign", toward - x)

    # The neighbour of an infinity is the largest finite float of its sign.
    neighbour = b.where(is_infinite(x), -direction * limits.max, x + direction * step)
    neighbour = b.where(b.op("IsNaN", toward), toward, neighbour)
    return b.where(x.eq(toward), toward, neighbour)


@handles("Round", "Rint")
def round_integers(b: Builder, op: Op) -> Value | None:
    """Rounding leaves an integer as it is. tf2onnx writes a Round, which takes floats only."""
    (x,) = op.inputs
    if x.is_float:
        return None
    return x


@handles("RoundToBfloat16")
def round_to_bfloat16(b: Builder, op: Op) -> Value:
    """Round float32 values to the precision of bfloat16.

    This is no TensorFlow op. The file computes bfloat16 in float32, and freezing adds this op after
    each cast to bfloat16, so that the cast still rounds.
    """
    (x,) = op.inputs
    rounded = b.op("Cast", x, to=onnx.TensorProto.BFLOAT16)
    return b.op("Cast", rounded, to=onnx.TensorProto.FLOAT)
