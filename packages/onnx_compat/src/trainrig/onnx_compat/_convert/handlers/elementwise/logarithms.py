"""Logarithms and exponentials that stay precise near zero. tf2onnx has none of them.

Written out, log(1 + x) and exp(x) - 1 are both 0 for x = 1e-9 in float32, since 1 + x rounds to 1.
The formulas here measure that rounding and divide it out.
"""

import math

from ..builder import Builder, Op, Value
from ..registry import handles


def log1p(b: Builder, x: Value) -> Value:
    """Return log(1 + x), as log(u) x / (u - 1) with u = 1 + x.

    u - 1 is what the sum really added. log(u) / (u - 1) changes slowly, so it is nearly the same
    for the rounded u as for the exact one.
    """
    total = x + 1
    corrected = b.op("Log", total) * (x / (total - 1))
    # Here the formula divides by 0 or takes inf / inf, and the answer is x itself.
    is_own_result = total.eq(1) | x.eq(math.inf)
    return b.where(is_own_result, x, corrected)


@handles("Log1p")
def log_one_plus(b: Builder, op: Op) -> Value:
    """log(1 + x)."""
    (x,) = op.inputs
    return log1p(b, x.at_least_float32())


@handles("Expm1")
def exp_minus_one(b: Builder, op: Op) -> Value:
    """exp(x) - 1. For |x| < 1 it is (u - 1) x / log(u) with u = exp(x), the inverse of `log1p`."""
    x = op.inputs[0].at_least_float32()
    power = b.op("Exp", x)
    plain = power - 1
    corrected = plain * (x / b.op("Log", power))
    near_zero = b.where(power.eq(1), x, corrected)
    return b.where(abs(x) < 1, near_zero, plain)


@handles("Xlogy", "Xlog1py")
def x_log_y(b: Builder, op: Op) -> Value:
    """x log(y) or x log(1 + y), but 0 where x is 0, even if the logarithm is -inf or NaN."""
    x, y = op.inputs
    logarithm = b.op("Log", y) if op.type == "Xlogy" else log1p(b, y)
    return b.where(x.eq(0), 0, x * logarithm)
