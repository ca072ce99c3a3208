"""Quotients and remainders.

TensorFlow rounds a quotient either down or toward zero, and has a remainder to match each:

    FloorDiv(-7, 3)    = -3    FloorMod(-7, 3)    =  2    (the sign of the divisor)
    TruncateDiv(-7, 3) = -2    TruncateMod(-7, 3) = -1    (the sign of the dividend)

ONNX's Div rounds integers toward zero. Its Mod is FloorMod for integers, and with `fmod=1`
TruncateMod, the only kind that it has for floats.
"""

from ..builder import Builder, Op, Value
from ..registry import handles


def _signs_differ(x: Value, y: Value) -> Value:
    return (x < 0) ^ (y < 0)


@handles("FloorDiv")
def floor_div(b: Builder, op: Op) -> Value:
    """floor(x / y). For integers tf2onnx writes a plain Div, so -7 // 3 gives -2."""
    x, y = op.inputs
    quotient = x / y
    if x.is_float:
        return b.op("Floor", quotient)
    is_inexact = ~(quotient * y).eq(x)
    was_rounded_up = is_inexact & _signs_differ(x, y)
    return quotient - was_rounded_up.cast(x.dtype)


@handles("FloorMod")
def floor_mod(b: Builder, op: Op) -> Value:
    """x - floor(x / y) y. tf2onnx takes that quotient from a plain Div, so -7 % 3 gives -1."""
    x, y = op.inputs
    if not x.is_float:
        return b.op("Mod", x, y)
    remainder = b.op("Mod", x, y, fmod=1)
    has_wrong_sign = ~remainder.eq(0) & _signs_differ(remainder, y)
    return b.where(has_wrong_sign, remainder + y, remainder)


@handles("TruncateDiv")
def truncate_div(b: Builder, op: Op) -> Value:
    """x / y, rounded toward zero. tf2onnx does not round floats at all."""
    x, y = op.inputs
    quotient = x / y
    if not x.is_float:
        return quotient
    return b.where(quotient < 0, b.op("Ceil", quotient), b.op("Floor", quotient))


@handles("TruncateMod", "Mod")
def truncate_mod(b: Builder, op: Op) -> Value:
    """The remainder with the sign of x, like C's `%` and `fmod`. tf2onnx has no handler."""
    x, y = op.inputs
    if x.is_float:
        return b.op("Mod", x, y, fmod=1)
    # Integer arithmetic keeps this exact, also past 2**53.
    return x - x / y * y


@handles("Inv")
def reciprocal(b: Builder, op: Op) -> Value:
    """1 / x, under an old name of Reciprocal that tf2onnx does not know."""
    (x,) = op.inputs
    return 1 / x


@handles("DivNoNan", "MulNoNan")
def zero_where_y_is(b: Builder, op: Op) -> Value:
    """x / y or x * y, but 0 where y is 0, whatever x is. tf2onnx has only the first."""
    x, y = op.inputs
    result = x / y if op.type == "DivNoNan" else x * y
    return b.where(y.eq(0), 0, result)


@handles("Xdivy")
def xdivy(b: Builder, op: Op) -> Value:
    """x / y, but 0 where x is 0, whatever y is. tf2onnx has no handler."""
    x, y = op.inputs
    return b.where(x.eq(0), 0, x / y)
