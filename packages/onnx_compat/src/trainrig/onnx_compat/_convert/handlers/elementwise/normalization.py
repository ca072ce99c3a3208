"""Layer and RMS normalization, which TensorFlow spells as about ten ops each.

Both are a product of up to three factors, in any order:

    layer   (x - mean(x))  /  sqrt(mean((x - mean(x))^2) + epsilon)  *  scale     + shift
    RMS      x             /  sqrt(mean(x^2) + epsilon)              *  scale

The means have to run over the last axes.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...._core.types import Array
from ..builder import Builder, Op, Value
from .activations import scalar_in

_FIRST_OPSETS = {"LayerNormalization": 17, "RMSNormalization": 23}


class _Normalization(NamedTuple):
    kind: str
    x: Value
    axis_count: int
    epsilon: float
    scale: Array | None = None

    def write(self, b: Builder, shift: Array | None = None) -> Value:
        sizes = self.x.shape[-self.axis_count :]
        scale = np.ones(sizes) if self.scale is None else self.scale  # type: ignore[arg-type]
        operands = [scale] if shift is None else [scale, shift]
        return b.op(self.kind, self.x, *operands, axis=-self.axis_count, epsilon=self.epsilon)

    def fitted(self, weight: Value) -> Array | None:
        """Return a constant in the shape of the normalized axes, if it varies along no other."""
        values, sizes = weight.constant, tuple(self.x.shape[-self.axis_count :])
        if values is None or values.ndim > self.x.rank:
            return None
        if values.shape != (1,) * (values.ndim - len(sizes)) + sizes:
            return None
        return values.reshape(values.shape[-len(sizes) :])


def scaled(b: Builder, op: Op) -> Value | None:
    """A normalization that ends in a product or a quotient."""
    found = _match(b, op.outputs[0])
    return found.write(b) if found else None


def shifted(b: Builder, op: Op) -> Value | None:
    """A layer normalization that ends in the sum with its shift."""
    for product, other in itertools.permutations(op.inputs):
        found = _match(b, product) if other.constant is not None else None
        if found and found.kind == "LayerNormalization":
            shift = found.fitted(other)
            return None if shift is None else found.write(b, shift)
    return None


def _match(b: Builder, product: Value) -> _Normalization | None:
    if product.producer.type not in ("Mul", "RealDiv") or product.dtype != np.float32:
        return None
    for data, radicand, scale in _factorings(product):
        found = _from_factors(data, radicand)
        if found is None or b.opset < _FIRST_OPSETS[found.kind]:
            continue
        if scale is None:
            return found
        if (values := found.fitted(scale)) is not None:
            return found._replace(scale=values)
    return None


def _factorings(product: Value) -> Iterator[tuple[Value, Value, Value | None]]:
    """Yield each way to read a product as data / sqrt(radicand), times a scale or not."""
    for data, radicand in _quotients_by_root(product):
        yield data, radicand, None
        for inner, scale in _factors(data):
            yield inner, radicand, scale
    for first, second in _factors(product):
        for other, radicand in _quotients_by_root(first):
            yield other, radicand, second
            yield second, radicand, other


def _factors(value: Value) -> Iterator[tuple[Value, ...]]:
    if value.producer.type == "Mul":
        yield from itertools.permutations(value.producer.inputs)


def _quotients_by_root(value: Value) -> Iterator[tuple[Value, Value]]:
    """Yield (x, y) if the value is x / sqrt(y)."""
    op = value.producer
    if op.type == "RealDiv" and op.inputs[1].producer.type == "Sqrt":
        yield op.inputs[0], op.inputs[1].producer.inputs[0]
    for x, factor in _factors(value):
        inverse = factor.producer
        is_reciprocal = inverse.type == "Reciprocal" or (
            inverse.type == "RealDiv" and scalar_in(inverse.inputs[0]) == 1
        )
        if inverse.type == "Rsqrt":
            yield x, inverse.inputs[0]
        elif is_reciprocal and inverse.inputs[-1].producer.type == "Sqrt":
            yield x, inverse.inputs[-1].producer.inputs[0]


def _from_factors(data: Value, radicand: Value) -> _Normalization | None:
    if radicand.producer.type != "AddV2":
        return None
    variance, last = radicand.producer.inputs
    variance = _without_correction(variance)
    epsilon, axis_count = scalar_in(last), _averaged_axis_count(variance)
    if epsilon is None or not axis_count:
        return None
    square = variance.producer.inputs[0].producer

    if (x := _centred(data, axis_count)) is not None:
        if square.type == "SquaredDifference":
            is_variance = all(map(_same, square.inputs, data.producer.inputs))
        else:
            # The deviations may have been computed twice.
            other = _centred(square.inputs[0], axis_count) if square.inputs else None
            is_variance = (
                other is not None and _same(other, x) and _squares(square, square.inputs[0])
            )
        if is_variance:
            return _Normalization("LayerNormalization", x, axis_count, epsilon)
    if _squares(square, data):
        return _Normalization("RMSNormalization", data, axis_count, epsilon)
    return None


def _without_correction(variance: Value) -> Value:
    """TensorFlow writes max(mean(d^2) - mean(d)^2, 0) for d = x - mean(x), whose mean is 0."""
    if variance.producer.type != "Maximum" or scalar_in(variance.producer.inputs[1]) != 0:
        return variance
    difference = variance.producer.inputs[0].producer
    if difference.type != "Sub" or difference.inputs[1].producer.type != "Square":
        return variance
    plain, mean = difference.inputs[0], difference.inputs[1].producer.inputs[0]
    count = _averaged_axis_count(mean)
    if not count or count != _averaged_axis_count(plain):
        return variance
    deviation = mean.producer.inputs[0]
    is_centred = _centred(deviation, count) is not None
    return (
        plain if is_centred and _squares(plain.producer.inputs[0].producer, deviation) else variance
    )


def _centred(deviation: Value, axis_count: int) -> Value | None:
    """Return x if the value is x - mean(x), over that many axes."""
    if deviation.producer.type != "Sub":
        return None
    x, mean = deviation.producer.inputs
    is_mean = _averaged_axis_count(mean) == axis_count and _same(mean.producer.inputs[0], x)
    return x if is_mean else None


def _averaged_axis_count(value: Value) -> int:
    """Return over how many axes a value is the mean, if they are the last and static; else 0."""
    op = value.producer
    if op.type != "Mean" or not op.attr("keep_dims"):
        return 0
    x, axes = op.inputs
    if axes.constant is None or not x.has_known_rank:
        return 0
    own = sorted({int(axis) % x.rank for axis in axes.constant.ravel()})
    are_last = own == list(range(x.rank - len(own), x.rank))
    return len(own) if are_last and all(x.shape[axis] for axis in own) else 0


def _squares(op: Op, x: Value) -> bool:
    if op.type == "Pow":
        return _same(op.inputs[0], x) and scalar_in(op.inputs[1]) == 2
    return op.type in ("Square", "Mul") and all(_same(operand, x) for operand in op.inputs)


def _same(first: Value, second: Value) -> bool:
    return first.name == second.name
