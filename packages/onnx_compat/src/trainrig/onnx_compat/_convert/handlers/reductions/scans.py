"""Running products and running log-sum-exp. ONNX has only the running sum.

Each step combines every element with the one `reach` places before it, and then doubles the reach.
So n elements take about log2(n) steps:

    start      a   b    c     d
    reach 1    a   ab   bc    cd
    reach 2    a   ab   abc   abcd
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ..builder import Builder, Op, Value
from ..elementwise.floats import is_infinite
from ..elementwise.logarithms import log1p
from ..registry import handles


@handles("Cumprod")
def running_product(b: Builder, op: Op) -> Value:
    """tf.math.cumprod. tf2onnx's loop takes a step for each element of the axis."""
    return _scan(b, op, combine=lambda x, y: x * y, neutral=1)


@handles("CumulativeLogsumexp")
def running_logsumexp(b: Builder, op: Op) -> Value:
    """log(cumsum(exp(x))), without overflow. tf2onnx has no handler."""

    def log_add_exp(x: Value, y: Value) -> Value:
        larger = b.op("Max", x, y)
        total = larger + log1p(b, b.op("Exp", -abs(x - y)))
        return b.where(is_infinite(larger), larger, total)  # x - y may be inf - inf there.

    return _scan(b, op, combine=log_add_exp, neutral=-math.inf)


def _scan(b: Builder, op: Op, *, combine: Callable[[Value, Value], Value], neutral: float) -> Value:
    """Run an associative `combine`, for which `neutral` changes nothing, along the op's axis.

    With the attribute `exclusive`, each result leaves out its own element: 1, a, ab, abc. With
    `reverse`, the scan starts at the end.
    """
    axis = int(op.inputs[1].static("axis"))
    x = op.inputs[0].swap(0, axis)

    def flipped(values: Value) -> Value:
        length = values.size(0)
        return values.take(length - 1 - b.arange(length)).declare(values.shape)

    if op.attr("reverse"):
        x = flipped(x)
    x = scan_rows(b, x, combine=combine, neutral=neutral, exclusive=op.attr("exclusive"))
    if op.attr("reverse"):
        x = flipped(x)
    return x.swap(0, axis)


def scan_rows(
    b: Builder,
    x: Value,
    *,
    combine: Callable[[Value, Value], Value],
    neutral: float,
    exclusive: bool = False,
) -> Value:
    """Run `combine` along the first axis, from its start."""
    length = x.size(0)
    rows = b.arange(length)

    def delayed(values: Value, distance: Value) -> Value:
        """Move each row `distance` places down, and fill the top with the neutral element."""
        has_source = (rows >= distance).as_first_axis_of(values.rank)
        moved = values.take(b.op("Max", rows - distance, 0))
        return b.where(has_source, moved, neutral)

    def double_reach(_step: Value, values: Value, reach: Value) -> Sequence[Value]:
        return combine(values, delayed(values, reach)), reach * 2

    one = b.const(1, np.int64)
    if exclusive:
        x = delayed(x, one)
    x, _ = b.loop(b.bit_length(length), [x, one], double_reach)
    return x
