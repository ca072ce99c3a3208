"""Operations on the bits of integers. ONNX has them from opset 18 on."""

import numpy as np

from ...._errors import Unsupported
from ..builder import Builder, Op, Value
from ..registry import handles
from .floats import signbit

_BITS_PER_BYTE = 8


@handles("BitwiseAnd")
def bitwise_and(b: Builder, op: Op) -> Value:
    """x & mask.

    Keras reads the sign of a float as `bitcast(x) & (1 << 31)`, in `signbit`, `argmax` and
    `argmin`. ONNX has no such bitcast, so that pattern becomes arithmetic, at any opset.
    """
    x, mask = op.inputs
    floats = _floats_whose_sign_is_masked(x, mask)
    if floats is not None:
        return signbit(floats).cast(x.dtype) * mask
    return b.op("BitwiseAnd", x, mask)


def _floats_whose_sign_is_masked(x: Value, mask: Value) -> Value | None:
    """Return the floats that x is a bitcast of, if `mask` keeps just their sign bit."""
    if x.producer.type != "Bitcast" or mask.constant is None or x.dtype.kind != "i":
        return None
    source = x.producer.inputs[0]
    if not source.is_float or source.dtype.itemsize != x.dtype.itemsize:
        return None
    top_bit = np.iinfo(x.dtype).min  # In two's complement, no other bit of it is set.
    if not (mask.constant == top_bit).all():
        return None
    return source


@handles("BitwiseOr", "BitwiseXor")
def bitwise_or_xor(b: Builder, op: Op) -> Value:
    """x | y or x ^ y. tf2onnx writes the same node, but does not say which opset it needs."""
    return b.op(op.type, *op.inputs)


@handles("Invert")
def invert(b: Builder, op: Op) -> Value:
    """~x. tf2onnx writes the same node, but does not say which opset it needs."""
    return b.op("BitwiseNot", *op.inputs)


@handles("LeftShift", "RightShift")
def shift(b: Builder, op: Op) -> Value:
    """x << y or x >> y, with y limited to from 0 to one less than the number of bits.

    tf2onnx does not limit it. ONNX shifts unsigned integers only, so a negative x is shifted right
    as its complement, -1 - x.
    """
    x, y = op.inputs
    places = y.cast(np.int64).clip(0, _BITS_PER_BYTE * x.dtype.itemsize - 1).cast(np.uint64)
    direction = "LEFT" if op.type == "LeftShift" else "RIGHT"

    def shifted(value: Value) -> Value:
        return b.op("BitShift", value.cast(np.uint64), places, direction=direction)

    if direction == "LEFT" or x.dtype.kind == "u":
        return shifted(x)
    x = x.cast(np.int64)
    result = shifted(b.where(x < 0, -1 - x, x)).cast(np.int64)
    return b.where(x < 0, -1 - result, result)


@handles("PopulationCount")
def population_count(b: Builder, op: Op) -> Value:
    """The number of set bits, found by testing each along a new axis. tf2onnx has no handler."""
    (x,) = op.inputs
    positions = np.arange(_BITS_PER_BYTE * x.dtype.itemsize, dtype=np.uint64)
    single_bits = (np.uint64(1) << positions).astype(x.dtype)
    is_set = ~b.op("BitwiseAnd", x.unsqueeze(-1), single_bits).eq(0)
    return is_set.cast(np.int32).reduce("Sum", axis=-1)


@handles("Bitcast")
def bitcast(b: Builder, op: Op) -> Value:
    """The same bits under another dtype. tf2onnx has no handler.

    A Cast keeps the bits between integers of one width: int32 -1 becomes uint32 2**32 - 1. Any
    other change of dtype is refused.
    """
    (x,) = op.inputs
    (result,) = op.outputs
    same_width = x.dtype.itemsize == result.dtype.itemsize
    cast_keeps_bits = x.is_integer and result.is_integer and same_width
    if x.dtype != result.dtype and not cast_keeps_bits:
        raise Unsupported(f"reads the bits of {x.dtype} as {result.dtype}, which ONNX cannot do")
    return x.cast(result.dtype)
