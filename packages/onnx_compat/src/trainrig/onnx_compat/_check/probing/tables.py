"""Finds the tables of a model: embeddings, tables of positions, vocabularies and one-hot codes.

An ordinary input touches a few rows of each, so their other rows need probes of their own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from ..._core.types import Array
from ..._model.dataflow import INPUT, Dataflow, Node, constant_value, upstream
from ..._model.graph_queries import MOVES
from ..._model.structures import to_array
from ..weights import weight_value

_LOOKUP = "LookupTableFindV2"
_GATHERS = ("GatherV2", "ResourceGather")
_SLICES = ("StridedSlice", "Slice")
_SELECTS = ("Select", "SelectV2")
_KEEP_IDS = MOVES | {"Split", "SplitV", "Transpose", "Slice", "GatherV2", "StringLower"}


@dataclass(frozen=True)
class Table:
    """Something that the model looks up at places which depend on its inputs."""

    reader: Node
    weight: Node | None
    """What `weights` knows it by, if it is a weight."""
    keys: Array
    """What selects each row: its number, or its word."""
    inputs: frozenset[int]
    """The inputs that hold the keys. None do if they are computed, as positions are."""

    @property
    def is_vocabulary(self) -> bool:
        return self.reader.type == _LOOKUP


def find_tables(flow: Dataflow) -> list[Table]:
    """Return each table once for each set of inputs that index it."""
    tables: dict[tuple[Node, frozenset[int]], Table] = {}
    for node in flow.nodes:
        if not node.is_constant:
            for table in _tables_read_by(node):
                tables.setdefault((table.weight or node, table.inputs), table)
    return list(tables.values())


def _tables_read_by(node: Node) -> Iterator[Table]:
    if node.type == "OneHot":
        depth = constant_value(node.operands[1])
        inputs = _key_inputs(node.operands[0])
        if depth is not None and inputs:
            yield Table(node, None, np.arange(int(depth)), inputs)
    elif node.type == _LOOKUP and node.operands[0].is_constant:
        yield from _vocabulary(node)
    elif node.type in (*_GATHERS, *_SLICES) and node.operands[0].is_constant:
        yield from _rows(node)


def _vocabulary(node: Node) -> Iterator[Table]:
    handle, op = constant_value(node.operands[0]), node.tensor.op
    if handle is None:
        return
    keys, _ = tf.raw_ops.LookupTableExportV2(
        table_handle=handle, Tkeys=op.get_attr("Tin"), Tvalues=op.get_attr("Tout")
    )
    # A hash table has no order of its own that would be the same in each process.
    yield Table(node, None, np.sort(to_array(keys)), _key_inputs(node.operands[1]))


def _rows(node: Node) -> Iterator[Table]:
    weight = node.operands[0]
    values = weight_value(weight, node)
    if values is None or not values.ndim:
        return
    if node.type in _SLICES:
        # The axis whose length the result no longer knows is the one that is cut to size.
        result_shape = node.tensor.shape
        sizes = list(result_shape) if result_shape.rank == values.ndim else [None]
        if None in sizes:
            yield Table(node, weight, np.arange(values.shape[sizes.index(None)]), frozenset())
        return

    axis = constant_value(node.operands[2]) if node.type == "GatherV2" else 0
    if axis is not None:
        yield Table(node, weight, np.arange(values.shape[int(axis)]), _key_inputs(node.operands[1]))


def _key_inputs(keys: Node) -> frozenset[int]:
    """Return the inputs whose values reach a lookup as they are."""
    inputs = [node for node in upstream([keys], _carriers_of_keys) if node.type == INPUT]
    return frozenset().union(*(node.reads for node in inputs))


def _carriers_of_keys(node: Node) -> Sequence[Node]:
    if node.type in _KEEP_IDS:
        return node.operands[:1]
    if node.type in _SELECTS:  # Keras counts negative ids from the end: where(i < 0, i + n, i).
        return node.operands[1:]
    if node.type in ("Maximum", "Minimum", "ConcatV2", "Pack"):
        return node.operands
    return ()
