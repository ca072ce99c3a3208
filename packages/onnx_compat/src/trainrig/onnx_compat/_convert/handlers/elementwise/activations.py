"""Activations that TensorFlow spells as several ops, in forms that runtimes have kernels for.

`patterns` calls each function for the last op of its pattern, and it looks back through the
producers. It declines any node that does not end that pattern.
"""

import math
from typing import NamedTuple

import numpy as np

from ..builder import Builder, Op, Value

# How far gelu's factor of -1 / sqrt(2) may be off, relatively. It may have been rounded to float16.
_GELU_FACTOR_TOLERANCE = 2e-3
_GELU_CUBIC_FACTOR = 0.044715
_GELU_OPSET = 20


class _Multiple(NamedTuple):
    """The product `factor * tensor`."""

    factor: float
    tensor: Value


def scalar_in(value: Value) -> float | None:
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
            scale = scalar_in(other)
            if scale is not None:
                inner = _as_multiple(tensor)
                return _Multiple(inner.factor * scale, inner.tensor)
    return _Multiple(1.0, value)


def gelu(b: Builder, op: Op) -> Value | None:
    """Exact gelu, which TensorFlow writes as (0.5 x) erfc(-x / sqrt 2).

    Our handler for Erfc would convert that, in dozens of nodes. The equal x (erf(x / sqrt 2) + 1)
    0.5 takes five, and runtimes fuse them into one Gelu kernel, which opset 20 has a node for.
    float64 keeps the long form, since onnxruntime has no Erf for it.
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
    if b.opset >= _GELU_OPSET:
        return b.op("Gelu", x)
    return x * (b.op("Erf", x / math.sqrt(2)) + 1) * 0.5


def approximate_gelu(b: Builder, op: Op) -> Value | None:
    """(0.5 x) (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))), as ONNX's Gelu."""
    left, right = op.inputs
    if b.opset < _GELU_OPSET or right.producer.type != "AddV2" or right.dtype == np.float64:
        return None
    one, tanh = right.producer.inputs
    if scalar_in(one) != 1 or tanh.producer.type != "Tanh":
        return None
    half, argument = _as_multiple(left), _as_multiple(tanh.producer.inputs[0])
    if half.factor != 0.5 or argument.tensor.producer.type != "AddV2":
        return None

    x, term = argument.tensor.producer.inputs
    cubic = _as_multiple(term)
    power = cubic.tensor.producer
    if power.type != "Pow" or scalar_in(power.inputs[1]) != 3:
        return None
    factors = [argument.factor, cubic.factor]
    wanted = [math.sqrt(2 / math.pi), _GELU_CUBIC_FACTOR]
    tolerance = max(float(np.finfo(x.dtype).eps), 1e-6)
    if not half.tensor.name == x.name == power.inputs[0].name:
        return None
    return b.op("Gelu", x, approximate="tanh") if np.allclose(factors, wanted, tolerance) else None


def hard_activations(b: Builder, op: Op) -> Value | None:
    """The hard sigmoid, relu6(x + 3) / 6, and the hard swish, x relu6(x + 3) / 6.

    tf2onnx converts them correctly, op by op. ONNX's HardSigmoid does the work of three of those.
    """
    dividend, divisor = op.inputs
    if dividend.dtype != np.float32 or scalar_in(divisor) != 6:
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
    if addition.type != "AddV2" or scalar_in(addition.inputs[1]) != 3:
        return None
    # HardSigmoid is alpha x + beta, clipped to [0, 1].
    return b.op("HardSigmoid", addition.inputs[0], alpha=1 / 6, beta=0.5)
