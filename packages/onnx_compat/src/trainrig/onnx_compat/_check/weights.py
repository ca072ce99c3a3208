"""Compares the model's weights with their copies in a file, value by value.

Running both cannot show every damaged weight: a row may serve one rare word, or a unit that few
inputs switch on. A file has other names for its weights and often another order of axes, so a copy
is recognised by its values. One that an exporter merged with another weight is not found, and is
left to the probes.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import tensorflow as tf

from .._core.protos import all_graphs
from .._core.types import Array
from .._model.dataflow import CAPTURED, Dataflow, Node, constant_value
from .._model.graph_queries import MOVES
from .._model.structures import to_array

# Parts of the types of the ops that read weights.
_READERS = ("MatMul", "Einsum", "Conv", "Gather", "Slice", "AddV2")
_LOOKUPS = ("Gather", "GatherV2", "Slice")
_READS_UNCHANGED = MOVES | {"ReadVariableOp", "Transpose"}
_MOST_AXES = 5

# A tensor of the file is taken for a copy if, at this many places, most values are the weight's.
_SAMPLED_PLACES = 256
_FEWEST_DISTINCT_MATCHES = 8  # Zeros and ones match by chance.


@dataclass(frozen=True)
class Comparison:
    """The result for one weight of which the file has a copy."""

    reader: Node
    """An op that reads the weight. Its name leads to the layer."""
    difference: str | None
    """Where the copy differs, or None if it is exact."""


class _Copy(NamedTuple):
    """A tensor of the file, which is read only when it is needed."""

    tensor: onnx.TensorProto
    folder: Path

    def values(self) -> Array:
        return onnx.numpy_helper.to_array(self.tensor, str(self.folder)).ravel()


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


def compare_weights(flow: Dataflow, path: Path) -> dict[Node, Comparison]:
    """Return the result for each weight of which the file at `path` has a copy."""
    copies = _copies_by_size(path)
    samples: dict[int, Array] = {}
    results = {}
    for weight, reader in weights_of(flow).items():
        values = weight_value(weight, reader)
        if values is None or values.dtype.kind not in "fiu" or values.size not in copies:
            continue
        candidates = copies[values.size]
        if values.size not in samples:
            places = _places(values.size)
            samples[values.size] = np.array([each.values()[places] for each in candidates], float)

        differences = list(_differences(values, candidates, samples[values.size]))
        if None in differences:
            results[weight] = Comparison(reader, None)
        # A computed weight, such as kernel * mask, may well be stored as its parts.
        elif differences and _is_stored(weight):
            results[weight] = Comparison(reader, differences[0])
    return results


def _copies_by_size(path: Path) -> dict[int, list[_Copy]]:
    model = onnx.load(path, format="protobuf", load_external_data=False)
    copies = defaultdict(list)
    for graph in all_graphs(model.graph):
        constants = [node.attribute[0].t for node in graph.node if node.op_type == "Constant"]
        for tensor in (*graph.initializer, *constants):
            if tensor.dims and tensor.data_type != onnx.TensorProto.STRING:
                copies[int(np.prod(tensor.dims))].append(_Copy(tensor, path.parent))
    return copies


def _places(size: int) -> Array:
    if size <= _SAMPLED_PLACES:
        return np.arange(size)
    return np.random.default_rng(0).integers(size, size=_SAMPLED_PLACES)


def _differences(weight: Array, copies: Sequence[_Copy], samples: Array) -> Iterator[str | None]:
    """Yield how each near copy differs from the weight, and end with None at an exact one."""
    places = _places(weight.size)
    for order in _axis_orders(weight):
        arranged = weight.transpose(order)
        own = arranged[np.unravel_index(places, arranged.shape)]
        matches = samples == own
        for index in np.flatnonzero(matches.mean(axis=1) > 0.5).tolist():
            copy = copies[index].values().reshape(arranged.shape).transpose(np.argsort(order))
            if np.array_equal(copy, weight) or np.array_equal(copy, weight, equal_nan=True):
                yield None
                return
            if _is_telling(own, matches[index]) and not _is_rescaled(weight, copy):
                yield _describe(weight != copy)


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


def _is_rescaled(weight: Array, copy: Array) -> bool:
    """Recognise a factor for each output channel, which an exporter may have merged in."""
    width = weight.shape[-1]
    if weight.ndim == 4 and width == 1:  # A depthwise kernel.
        width = weight.shape[-2]
    is_changed = (weight != copy).reshape(-1, width).any(axis=0)
    before = weight.reshape(-1, width)[:, is_changed].astype(np.float64)
    after = copy.reshape(-1, width)[:, is_changed]
    with np.errstate(all="ignore"):
        factors = (before * after).sum(axis=0) / (before * before).sum(axis=0)
        return bool(np.allclose(before * factors, after, rtol=1e-3, atol=0))


def _describe(differs: Array) -> str:
    first = [int(index) for index in np.unravel_index(differs.argmax(), differs.shape)]
    return f"{differs.sum()} of its {differs.size} values, first at {first}"


def _is_stored(weight: Node) -> bool:
    while weight.type in _READS_UNCHANGED:
        weight = weight.operands[0]
    return weight.type in (CAPTURED, "Const")
