"""Activations that TensorFlow spells as several ops, in forms that runtimes have kernels for."""

import math
from collections.abc import Sequence

import numpy as np

from .builder import Builder, Op, Value
from .registry import handles


def _scalar(value: Value) -> float | None:
    if value.b.graph.get_shape(value.name) != [] or (known := value.constant) is None:
        return None
    return float(known)


def _scaled(value: Value) -> tuple[Value, float]:
    """See through negations and products with scalars: return (x, c) such that value = c x."""
    op = value.producer
    if op.type == "Neg":
        x, factor = _scaled(op.inputs[0])
        return x, -factor
    if op.type == "Mul":
        for tensor, other in (op.inputs, op.inputs[::-1]):
            if (scale := _scalar(other)) is not None:
                x, factor = _scaled(tensor)
                return x, factor * scale
    return value, 1.0


@handles("Mul")
def gelu(b: Builder, op: Op) -> Value | None:
    """Write x erfc(-x / sqrt 2) / 2 in the form that runtimes fuse into one Gelu kernel."""
    half, tail = op.inputs
    if tail.producer.type != "Erfc" or tail.dtype == np.float64:
        return None
    (x, outer), (same, inner) = _scaled(half), _scaled(tail.producer.inputs[0])
    if x.name != same.name or outer != 0.5 or not math.isclose(inner, -(0.5**0.5), rel_tol=2e-3):
        return None
    return x * (b.op("Erf", x / math.sqrt(2)) + 1) * 0.5


def _hard_sigmoid(b: Builder, value: Value) -> Value | None:
    """Return value / 6 as a HardSigmoid, if the value is relu6(x + 3)."""
    if value.producer.type != "Relu6":
        return None
    shift = value.producer.inputs[0].producer
    if shift.type != "AddV2" or _scalar(shift.inputs[1]) != 3:
        return None
    return b.op("HardSigmoid", shift.inputs[0], alpha=1 / 6, beta=0.5)


@handles("RealDiv")
def hard_activations(b: Builder, op: Op) -> Value | None:
    value, divisor = op.inputs
    if value.dtype != np.float32 or _scalar(divisor) != 6:
        return None
    if value.producer.type != "Mul":
        return _hard_sigmoid(b, value)
    x, gate = value.producer.inputs
    scaled = _hard_sigmoid(b, gate)
    return None if scaled is None else x * scaled


@handles("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits")
def cross_entropy(b: Builder, op: Op) -> Sequence[Value]:
    """tf2onnx exponentiates the raw logits, which overflows."""
    logits, labels = op.inputs
    logs = b.op("LogSoftmax", logits, axis=-1)
    if op.type.startswith("Sparse"):
        chosen = labels.cast(np.int64).unsqueeze(1).eq(b.arange(logits.size(1)))
        terms, labels = b.where(chosen, logs, 0), chosen.cast(logs.dtype)
    else:
        terms = logs * labels
    return -terms.reduce("Sum", 1), b.op("Exp", logs) - labels
