"""Elementwise arithmetic with TensorFlow's rules for signs, zeros, NaN and infinity."""

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np
import onnx

from ..._errors import Unsupported
from .builder import Builder, Op, Value
from .registry import handles


def signbit(x: Value) -> Value:
    return (x < 0) | (1 / x < 0)  # The reciprocal tells -0.0 from 0.0.


def is_infinite(x: Value) -> Value:
    return abs(x).eq(math.inf)


def atan2(b: Builder, y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    slope = b.where(rise.eq(run), (rise > 0).cast(x.dtype), rise / run)
    angle = b.op("Atan", slope)
    angle = b.where(signbit(x), math.pi - angle, angle)
    return angle * (1 - 2 * signbit(y).cast(x.dtype))


def log1p(b: Builder, x: Value) -> Value:
    # Dividing by what 1 + x really added undoes the rounding of that sum.
    total = x + 1
    exact = total.eq(1) | x.eq(math.inf)
    return b.where(exact, x, b.op("Log", total) * (x / (total - 1)))


@handles("Select", "SelectV2")
def select(b: Builder, op: Op) -> Value:
    """tf2onnx multiplies and adds, so a NaN leaks from the branch not taken."""
    condition, yes, no = op.inputs
    if op.type == "Select" and condition.rank == 1:
        condition = condition.unsqueeze(*range(1, yes.rank))
    if yes.dtype == bool:
        return (condition & yes) | (~condition & no)
    return b.where(condition, yes, no)


@handles("FloorMod")
def floor_mod(b: Builder, op: Op) -> Value:
    x, y = op.inputs
    if x.dtype.kind != "f":
        return b.op("Mod", x, y)
    rest = b.op("Mod", x, y, fmod=1)
    return b.where(~rest.eq(0) & ((rest < 0) ^ (y < 0)), rest + y, rest)


@handles("FloorDiv")
def floor_div(b: Builder, op: Op) -> Value:
    x, y = op.inputs
    if x.dtype.kind == "f":
        return b.op("Floor", x / y)
    quotient = x / y
    return quotient - (~(quotient * y).eq(x) & ((x < 0) ^ (y < 0))).cast(x.dtype)


@handles("TruncateMod", "Mod")
def truncate_mod(b: Builder, op: Op) -> Value:
    x, y = op.inputs
    return b.op("Mod", x, y, fmod=1) if x.dtype.kind == "f" else x - x / y * y


@handles("TruncateDiv")
def truncate_div(b: Builder, op: Op) -> Value:
    x, y = op.inputs
    quotient = x / y
    if x.dtype.kind != "f":
        return quotient
    return b.where(quotient < 0, b.op("Ceil", quotient), b.op("Floor", quotient))


@handles("DivNoNan", "MulNoNan")
def zero_if_second_is(b: Builder, op: Op) -> Value:
    x, y = op.inputs
    return b.where(y.eq(0), 0, x / y if op.type == "DivNoNan" else x * y)


@handles("Xdivy", "Xlogy", "Xlog1py")
def zero_if_first_is(b: Builder, op: Op) -> Value:
    x, y = op.inputs
    if op.type == "Xdivy":
        return b.where(x.eq(0), 0, x / y)
    return b.where(x.eq(0), 0, x * (b.op("Log", y) if op.type == "Xlogy" else log1p(b, y)))


@handles("Log1p")
def log_one_plus(b: Builder, op: Op) -> Value:
    (x,) = op.inputs
    return log1p(b, x.cast(np.promote_types(x.dtype, np.float32)))


@handles("Expm1")
def exp_minus_one(b: Builder, op: Op) -> Value:
    (x,) = op.inputs
    x = x.cast(np.promote_types(x.dtype, np.float32))
    power = b.op("Exp", x)
    corrected = b.where(power.eq(1), x, (power - 1) * (x / b.op("Log", power)))
    return b.where(abs(x) < 1, corrected, power - 1)


@handles("Atan2")
def angle(b: Builder, op: Op) -> Value:
    return atan2(b, *op.inputs)


@handles("Inv")
def reciprocal(b: Builder, op: Op) -> Value:
    return 1 / op.inputs[0]


@handles("Round", "Rint")
def round_integers(b: Builder, op: Op) -> Value | None:
    return None if op.inputs[0].dtype.kind == "f" else op.inputs[0]


@handles("IsInf")
def is_inf(b: Builder, op: Op) -> Value:
    return is_infinite(op.inputs[0])


@handles("IsFinite")
def is_finite(b: Builder, op: Op) -> Value:
    return abs(op.inputs[0]) < math.inf


@handles("ApproximateEqual")
def approximately_equal(b: Builder, op: Op) -> Value:
    x, y = op.inputs
    return abs(x - y) < float(op.attr("tolerance"))


@handles("NextAfter")
def next_after(b: Builder, op: Op) -> Value:
    x, toward = op.inputs
    info = np.finfo(x.dtype)
    # A step of just over half a unit in the last place rounds to the neighbour.
    step = b.op("Max", abs(x) * (info.eps / 2 * (1 + info.eps)), info.smallest_subnormal)
    direction = b.op("Sign", toward - x)
    moved = b.where(is_infinite(x), -direction * info.max, x + direction * step)
    return b.where(x.eq(toward), toward, b.where(b.op("IsNaN", toward), toward, moved))


@handles("Max", "Min")
def extreme(b: Builder, op: Op) -> Value | None:
    """onnxruntime's ReduceMax and ReduceMin pass over NaN; TensorFlow's return it."""
    x, axes = op.inputs
    if x.dtype.kind != "f" or axes.constant is None or not axes.constant.size:
        return None
    (plain,) = b.copy(op, op.inputs, [x.dtype])
    along = b.const(axes.constant.ravel(), np.int64)
    total = b.op("ReduceSum", abs(x), along, keepdims=int(op.attr("keep_dims", 0)))
    return b.where(b.op("IsNaN", total), total, plain)


@handles("Less", "Greater")
def compare_integers(b: Builder, op: Op) -> Value | None:
    """tf2onnx compares integers as float32, which cannot tell them apart past 2**24."""
    x, y = op.inputs
    if x.dtype.kind not in "iu":
        return None
    # A loop's counter turns into an int64 later on, so its limit has to be one too.
    wide = np.uint64 if x.dtype == np.uint64 else np.int64
    return b.op(op.type, x.cast(wide), y.cast(wide))


@handles("AddN")
def add_integers(b: Builder, op: Op) -> Value | None:
    """ONNX's Sum takes floats only."""
    is_integer = b.graph.get_dtype(op.inputs[0].name) and op.inputs[0].dtype.kind in "iu"
    return functools.reduce(operator.add, op.inputs) if is_integer else None


@handles("Sum")
def exact_sum(b: Builder, op: Op) -> Value | None:
    """onnxruntime's ReduceSum adds integers as float64, which drops the low bits of an int64."""
    x, axes = op.inputs
    if x.dtype != np.int64 or axes.constant is None or b.graph.get_shape(x.name) is None:
        return None
    along = sorted({int(axis) % x.rank for axis in axes.constant.ravel()})
    for axis in reversed(along):
        sizes = x.shape
        padded = b.pad(x, [int(i == axis) for i in range(x.rank)], [0] * x.rank)  # If it is empty.
        x = b.op("CumSum", padded, axis).take(-1, axis).declare(sizes[:axis] + sizes[axis + 1 :])
    return x.unsqueeze(*along) if op.attr("keep_dims") else x


@handles("L2Loss")
def l2_loss(b: Builder, op: Op) -> Value:
    (x,) = op.inputs
    return b.op("ReduceSum", x * x, keepdims=0) / 2


@handles("Cumprod", "CumulativeLogsumexp")
def running(b: Builder, op: Op) -> Value:
    """A prefix scan that doubles its reach at every step."""
    x, axis = op.inputs[0], int(op.inputs[1].static("axis"))
    x, is_product = x.swap(0, axis), op.type == "Cumprod"
    length = x.size(0)
    rows = b.arange(length)
    if op.attr("reverse"):
        x = x.take(length - 1 - rows)

    def earlier(values: Value, distance: Value) -> Value:
        inside = (rows >= distance).unsqueeze(*range(1, values.rank))
        shifted = values.take(b.op("Max", rows - distance, 0))
        return b.where(inside, shifted, 1 if is_product else -math.inf)

    def step(_: Value, values: Value, reach: Value) -> Sequence[Value]:
        other = earlier(values, reach)
        if is_product:
            return values * other, reach * 2
        top = b.op("Max", values, other)
        total = top + log1p(b, b.op("Exp", -abs(values - other)))
        return b.where(is_infinite(top), top, total), reach * 2

    one = b.const(1, np.int64)
    x, _ = b.loop(b.bit_length(length), [earlier(x, one) if op.attr("exclusive") else x, one], step)
    return (x.take(length - 1 - rows) if op.attr("reverse") else x).swap(0, axis)


@handles("BitwiseAnd")
def bitwise_and(b: Builder, op: Op) -> Value:
    x, mask = op.inputs
    # Keras reads the sign of a float as bitcast(x) & (1 << 31); argmax and argmin do so too.
    if x.producer.type == "Bitcast" and mask.constant is not None and x.dtype.kind == "i":
        source = x.producer.inputs[0]
        same_width = source.dtype.kind == "f" and source.dtype.itemsize == x.dtype.itemsize
        if same_width and (mask.constant == np.iinfo(x.dtype).min).all():
            return signbit(source).cast(x.dtype) * mask
    return b.op("BitwiseAnd", x, mask)


@handles("BitwiseOr", "BitwiseXor", "Invert")
def bitwise(b: Builder, op: Op) -> Value:
    return b.op("BitwiseNot" if op.type == "Invert" else op.type, *op.inputs)


@handles("PopulationCount")
def population_count(b: Builder, op: Op) -> Value:
    (x,) = op.inputs
    bits = np.uint64(1) << np.arange(8 * x.dtype.itemsize, dtype=np.uint64)
    masked = b.op("BitwiseAnd", x.unsqueeze(-1), bits.astype(x.dtype))
    return (~masked.eq(0)).cast(np.int32).reduce("Sum", -1)


@handles("Bitcast")
def bitcast(b: Builder, op: Op) -> Value:
    (x,), target = op.inputs, op.outputs[0].dtype
    integers = {x.dtype.kind, target.kind} <= {"i", "u"}
    if x.dtype != target and not (integers and x.dtype.itemsize == target.itemsize):
        raise Unsupported(f"reads the bits of {x.dtype} as {target}, which ONNX cannot do")
    return x.cast(target)


@handles("RoundToBfloat16")
def round_to_bfloat16(b: Builder, op: Op) -> Value:
    rounded = b.op("Cast", op.inputs[0], to=onnx.TensorProto.BFLOAT16)
    return b.op("Cast", rounded, to=onnx.TensorProto.FLOAT)
