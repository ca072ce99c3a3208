"""Compares the model's weights with their copies in a file, value by value.

Running both cannot show every damaged weight: a row may serve one rare word, or a unit that few
inputs switch on. A file has other names for its weights and often another order of axes, so a copy
is recognised by its values. One that an exporter merged with another weight is not found, and is
left to the probes.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from .._core.types import Array
from .._model.dataflow import CAPTURED, Dataflow, Node, constant_value, upstream
from .._model.graph_queries import MOVES
from .._model.structures import to_array
from .copies import Copy, Values, copies_by_size

# Parts of the types of the ops that read weights.
_READERS = ("MatMul", "Einsum", "Conv", "Gather", "Slice", "AddV2")
_LOOKUPS = ("Gather", "GatherV2", "Slice")
_READS_UNCHANGED = MOVES | {"ReadVariableOp", "Transpose"}
_MOST_AXES = 5
# How the types start of the ops that apply a factor, and of those that may come before one.
_FACTORS = ("Mul", "RealDiv", "Neg", "FusedBatchNorm")
_LINEAR = (*_FACTORS, *MOVES, "AddV2", "BiasAdd", "Sub", "Transpose", "BatchToSpace")

# A tensor of the file is taken for a copy if, at this many places, most values are the weight's.
_SAMPLED_PLACES = 256
_FEWEST_DISTINCT_MATCHES = 8  # Zeros and ones match by chance.

# The bar for a rounded file would let a little more training pass, after which few values match.
# So there a tensor also counts as a copy if it follows the weight this closely.
_CORRELATION_OF_A_COPY = 0.95
_FEWEST_CORRELATED_VALUES = 32

# Rounding moves a value by half a step, and a quantizer may clip the largest ones by a whole one.
_STEPS_OF_A_MATCH = 0.6
_STEPS_OF_A_DIFFERENCE = 1.5


@dataclass(frozen=True)
class Comparison:
    """The result for one weight of which the file has a copy."""

    reader: Node
    """An op that reads the weight. Its name leads to the layer."""
    difference: str | None
    """Where the copy differs, or None if it does not."""


class _NearCopy(NamedTuple):
    """A tensor of the file in the layout of a weight, and where it differs from that."""

    copy: Values
    differs: Array


def weights_of(flow: Dataflow) -> dict[Node, Node]:
    """Map each constant that a product, convolution or lookup reads to such a reader."""
    readers: dict[Node, Node] = {}
    for node in flow.nodes:
        if node.is_constant or not any(part in node.type for part in _READERS):
            continue
        for operand in node.operands:
            shape = operand.tensor.shape
            is_matrix = shape.rank is not None and sum(size != 1 for size in shape) > 1
            is_table = operand is node.operands[0] and node.type.endswith(_LOOKUPS)
            if operand.is_constant and (is_matrix or is_table):
                readers.setdefault(operand, node)
    return readers


def weight_value(weight: Node, reader: Node) -> Array | None:
    """Return the values of a weight, or None if TensorFlow cannot compute them by themselves."""
    value = constant_value(weight)
    if value is not None and value.dtype == tf.resource:
        value = tf.raw_ops.ReadVariableOp(resource=value, dtype=reader.tensor.dtype)
    return None if value is None else to_array(value)


def compare_weights(
    flow: Dataflow, path: Path, *, is_rounded: bool = False
) -> dict[Node, Comparison]:
    """Return the result for each weight of which the file at `path` has a copy.

    If `is_rounded`, a copy in a lower precision may be off by its rounding.
    """
    copies = copies_by_size(path, is_rounded=is_rounded)
    scaled = _scaled_by_constants(flow)
    samples: dict[int, Values] = {}
    results = {}
    for weight, reader in weights_of(flow).items():
        values = weight_value(weight, reader)
        if values is None or values.dtype.kind not in "fiu" or values.size not in copies:
            continue
        candidates = copies[values.size]
        if values.size not in samples:
            samples[values.size] = _sampled(candidates, _places(values.size))

        near = list(_near_copies(values, candidates, samples[values.size]))
        # A weight with a factor merged in would follow the model's too.
        if is_rounded and not near and reader not in scaled:
            near = list(_correlated_copies(values, candidates, samples[values.size]))
        # A rounded file's table of the same shape needs no likeness at all.
        if is_rounded and not near and "Gather" in reader.type and values.dtype.kind == "f":
            tables = [each for each in candidates if each.is_table and each.shape == values.shape]
            near = [_compared(values, table.read()) for table in tables]
        if any(not each.differs.any() for each in near):
            results[weight] = Comparison(reader, None)
            continue
        if reader in scaled:
            near = [each for each in near if not _is_rescaled(values, *each)]
        # A computed weight, such as kernel * mask, may well be stored as its parts.
        if near and _is_stored(weight):
            closest = min(near, key=lambda each: each.differs.sum())
            results[weight] = Comparison(reader, _describe(closest.differs))
    return results


def _scaled_by_constants(flow: Dataflow) -> set[Node]:
    """Return the nodes whose results get a constant factor, as from a batch normalization.

    An exporter may merge such a factor into the node's weight.
    """

    def linear_operands(node: Node) -> Sequence[Node]:
        varying = [operand for operand in node.operands if operand.reads]
        return varying if len(varying) == 1 and node.type.startswith(_LINEAR) else ()

    factors = [node for node in flow.nodes if node.type.startswith(_FACTORS)]
    return set(upstream(factors, linear_operands))


def _sampled(copies: Sequence[Copy], places: Array) -> Values:
    """Return one row for each copy, of its values at these places."""
    rows = [[part.flat[places] for part in copy.read()] for copy in copies]
    numbers, steps = np.array(rows, float).swapaxes(0, 1)
    return Values(numbers, steps)


def _places(size: int) -> Array:
    if size <= _SAMPLED_PLACES:
        return np.arange(size)
    return np.random.default_rng(0).integers(size, size=_SAMPLED_PLACES)


def _sampled_in_each_order(weight: Array) -> Iterator[tuple[tuple[int, ...], Array]]:
    """Yield each order of axes, with what a copy in that order has at the sampled places."""
    places = _places(weight.size)
    for order in _axis_orders(weight):
        arranged = weight.transpose(order)
        yield order, arranged[np.unravel_index(places, arranged.shape)]


def _near_copies(weight: Array, copies: Sequence[Copy], samples: Values) -> Iterator[_NearCopy]:
    """Yield the copies that have most of the weight's values, up to one that has all."""
    for order, own in _sampled_in_each_order(weight):
        matches = _are_within(own, samples, _STEPS_OF_A_MATCH)
        # The best first, as a square tensor's scales also fit its wrong axis.
        shares = matches.mean(axis=1)
        for index in np.argsort(-shares, kind="stable")[: (shares > 0.5).sum()].tolist():
            near = _compared(weight, _in_layout_of(weight, copies[index], order))
            if not near.differs.any():
                yield near
                return
            if _is_telling(own, matches[index]):
                yield near


def _correlated_copies(
    weight: Array, copies: Sequence[Copy], samples: Values
) -> Iterator[_NearCopy]:
    """Yield the copies whose values rise and fall with the weight's."""
    for order, own in _sampled_in_each_order(weight):
        if len(np.unique(own)) < _FEWEST_CORRELATED_VALUES:
            continue
        # By rank, or one large value in the same place would make any two alike.
        own_ranks = _ranks(own)
        for copy, numbers in zip(copies, samples.numbers, strict=True):
            # Whole numbers are a quantized weight's levels, without their scales.
            if _is_constant(numbers) or (numbers == numbers.round()).all():
                continue
            if np.corrcoef(own_ranks, _ranks(numbers))[0, 1] > _CORRELATION_OF_A_COPY:
                yield _compared(weight, _in_layout_of(weight, copy, order))


def _ranks(numbers: Array) -> Array:
    """Equal numbers get the same rank."""
    return np.unique(numbers, return_inverse=True)[1]


def _is_constant(numbers: Array) -> bool:
    return len(np.unique(numbers)) == 1


def _in_layout_of(weight: Array, copy: Copy, order: Sequence[int]) -> Values:
    """Read a copy that has the weight's axes in this order, and put them back."""
    shape = weight.transpose(order).shape
    return Values(*(part.reshape(shape).transpose(np.argsort(order)) for part in copy.read()))


def _compared(weight: Array, copy: Values) -> _NearCopy:
    return _NearCopy(copy, ~_are_within(weight, copy, _STEPS_OF_A_DIFFERENCE))


def _are_within(weight: Array, copy: Values, step_count: float) -> Array:
    """Mark the values that the copy has, but for that many of its steps."""
    are_equal = np.asarray(weight == copy.numbers)
    if are_equal.all():
        return are_equal
    with np.errstate(all="ignore"):
        are_equal |= np.isnan(weight) & np.isnan(copy.numbers)
        if copy.steps.any():
            are_equal |= np.abs(weight - copy.numbers) <= step_count * copy.steps
    return are_equal


def _axis_orders(weight: Array) -> Iterator[tuple[int, ...]]:
    """Yield the orders of axes that lay the values out in different ways."""
    if weight.ndim > _MOST_AXES:
        yield tuple(range(weight.ndim))
        return
    ones = [axis for axis, size in enumerate(weight.shape) if size == 1]
    others = [axis for axis, size in enumerate(weight.shape) if size != 1]
    for order in itertools.permutations(others):
        yield (*ones, *order)


def _is_telling(sampled: Array, matches: Array) -> bool:
    """Rule out two weights that agree only in being mostly zero, as pruned ones do."""
    is_set = sampled != 0
    distinct = len(np.unique(sampled[matches]))
    return distinct >= _FEWEST_DISTINCT_MATCHES and bool(matches[is_set].mean() > 0.5)


def _is_rescaled(weight: Array, copy: Values, differs: Array) -> bool:
    """Recognise a factor for each output channel, which an exporter may have merged in."""
    width = weight.shape[-1]
    if weight.ndim == 4 and width == 1:  # A depthwise kernel.
        width = weight.shape[-2]
    is_changed = differs.reshape(-1, width).any(axis=0)
    before = weight.reshape(-1, width)[:, is_changed].astype(np.float64)
    after, steps = (part.reshape(-1, width)[:, is_changed] for part in copy)
    with np.errstate(all="ignore"):
        factors = (before * after).sum(axis=0) / (before * before).sum(axis=0)
        allowed = 1e-3 * np.abs(after) + _STEPS_OF_A_DIFFERENCE * steps
        return bool((np.abs(before * factors - after) <= allowed).all())


def _describe(differs: Array) -> str:
    first = [int(index) for index in np.unravel_index(differs.argmax(), differs.shape)]
    return f"{differs.sum()} of its {differs.size} values, first at {first}"


def _is_stored(weight: Node) -> bool:
    while weight.type in _READS_UNCHANGED:
        weight = weight.operands[0]
    return weight.type in (CAPTURED, "Const")
