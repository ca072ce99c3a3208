"""Activations that TensorFlow spells as several ops, in forms that runtimes have kernels for.

Each handler is registered for the last op of its pattern and looks back through the producers. It
declines any node that does not end that pattern, as most products and quotients do not.
"""

import math
from typing import NamedTuple

import numpy as np

from ..builder import Builder, Op, Value
from ..registry import handles

# How far gelu's factor of -1 / sqrt(2) may be off, relatively. It may have been rounded to float16.
_GELU_FACTOR_TOLERANCE = 2e-3


class _Multiple(NamedTuple):
    """The product `factor * tensor`."""

    factor: float
    tensor: Value


def _scalar(value: Value) -> float | None:
    """Return the number that a tensor holds, or None unless it is a constant of rank 0."""
    if not value.has_known_rank or value.rank != 0:
        return None
    contents = value.constant
    if contents is None:
        return None
    return float(contents)


def _as_multiple(value: Value) -> _Multiple:
    """See through negations and products with scalars: -(x * 2) * 3 gives the factor -6 and x."""
    op = value.producer
    if op.type == "Neg":
        inner = _as_multiple(op.inputs[0])
        return _Multiple(-inner.factor, inner.tensor)
    if op.type == "Mul":
        left, right = op.inputs
        for tensor, other in ((left, right), (right, left)):
            scale = _scalar(other)
            if scale is not None:
                inner = _as_multiple(tensor)
                return _Multiple(inner.factor * scale, inner.tensor)
    return _Multiple(1.0, value)


@handles("Mul")
def gelu(b: Builder, op: Op) -> Value | None:
    """Exact gelu, which TensorFlow writes as (0.5 x) erfc(-x / sqrt 2).

    Our handler for Erfc would convert that, in dozens of nodes. The equal x (erf(x / sqrt 2) + 1)
    0.5 takes five, and runtimes fuse them into one Gelu kernel. float64 keeps the long form, since
    onnxruntime has no Erf for it.
    """
    left, right = op.inputs
    if right.producer.type != "Erfc" or right.dtype == np.float64:
        return None
    half = _as_multiple(left)
    argument = _as_multiple(right.producer.inputs[0])
    if half.tensor.name != argument.tensor.name or half.factor != 0.5:
        return None
    if not math.isclose(argument.factor, -math.sqrt(0.5), rel_tol=_GELU_FACTOR_TOLERANCE):
        return None
    x = half.tensor
    return x * (b.op("Erf", x / math.sqrt(2)) + 1) * 0.5


@handles("RealDiv")
def hard_activations(b: Builder, op: Op) -> Value | None:
    """The hard sigmoid, relu6(x + 3) / 6, and the hard swish, x relu6(x + 3) / 6.

    tf2onnx converts them correctly, op by op. ONNX's HardSigmoid does the work of three of those.
    """
    dividend, divisor = op.inputs
    if dividend.dtype != np.float32 or _scalar(divisor) != 6:
        return None
    if dividend.producer.type != "Mul":
        return _sixth_as_hard_sigmoid(b, dividend)
    x, gate = dividend.producer.inputs
    hard_sigmoid = _sixth_as_hard_sigmoid(b, gate)
    if hard_sigmoid is None:
        return None
    return x * hard_sigmoid


def _sixth_as_hard_sigmoid(b: Builder, value: Value) -> Value | None:
    """Return value / 6 as a HardSigmoid, or None unless the value is relu6(x + 3)."""
    if value.producer.type != "Relu6":
        return None
    addition = value.producer.inputs[0].producer
    if addition.type != "AddV2" or _scalar(addition.inputs[1]) != 3:
        return None
    # HardSigmoid is alpha x + beta, clipped to [0, 1].
    return b.op("HardSigmoid", addition.inputs[0], alpha=1 / 6, beta=0.5)
