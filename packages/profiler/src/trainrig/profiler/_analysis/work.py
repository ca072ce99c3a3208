"""The calls of the frameworks' ops, and the work in each, which no noise in the timing can move."""

from typing import NamedTuple

import numpy as np

from .._model import categories, event_names
from .._model.columns import Array, Codes
from .._model.table import EventTable, Kind
from . import torch_costs
from .attribution import Ops, attribute

# If none of this many calls has shapes, they were not recorded.
_SAMPLE_SIZE = 20


class Work(NamedTuple):
    """One entry for each call: torch's ops on the host, and XLA's and TensorFlow's on the device.

    What is unknown is 0, or "" for a shape. Of nested ops only one has FLOPs, so they add up.
    """

    rows: Array
    shapes: list[str]
    shape: Array  # codes into `shapes`
    flops: Array
    bytes: Array


def repeated_calls(table: EventTable, ops: Array) -> Array:
    """Of a mask of ops, return those that torch recorded again inside their own call.

    It does so each time that autocast, a dispatch mode or an overload sends the call on.
    """
    ops = ops & table.named(event_names.TORCH_OP)
    if not ops.any():
        return ops
    above = table.enclosing(ops, among=ops)
    repeated: Array = ops & (above >= 0) & (table.name[above] == table.name)
    return repeated


def torch_calls(table: EventTable) -> Array:
    """Return a mask of the calls of torch's ops, each once."""
    calls = table.has("cat", *categories.OPS) & ~table.of_kind(Kind.PYTHON, Kind.COMPILE)
    if not calls.any():
        return calls
    calls &= ~table.named(event_names.TORCH_OVERHEAD) | table.named(
        event_names.TORCH_COLLECTIVE_CALL
    )
    calls &= ~table.inside(table.of_kind(Kind.COMPILE), among=calls)  # those run on fake tensors
    calls &= ~repeated_calls(table, calls)
    return calls


def torch_flops(table: EventTable, calls: Array) -> Array:
    """Return the FLOPs of each call in a mask, with NaN where a formula lacks what it needs."""
    flops = np.zeros(len(table))
    counted = table.outermost(calls & table.named(torch_costs.HAS_FORMULA))
    if _has_shapes(table, counted):
        for row in counted.tolist():
            flops[row] = torch_costs.cost(table.name_of(row), table.metadata(row)).flops
    else:
        flops[counted] = np.nan
    of_calls: Array = flops[calls]
    return of_calls


def has_torch_shapes(table: EventTable) -> bool:
    """Whether torch's profiler was asked for the shapes of the ops' inputs."""
    return _has_shapes(table, np.flatnonzero(torch_calls(table)))


def _has_shapes(table: EventTable, rows: Array) -> bool:
    sample = rows[:: len(rows) // _SAMPLE_SIZE + 1].tolist()
    return any("Input Dims" in table.metadata(row) for row in sample)


def count_work(table: EventTable, ops: Ops | None = None) -> Work:
    """Return every call with its work. `ops` spares finding them again."""
    ops = ops or attribute(table)
    shapes: Codes[str] = Codes()
    from_xla = ops.instruction > 0
    costs = [instruction.cost for instruction in ops.instructions]
    cost = ops.instruction[from_xla]

    calls = torch_calls(table)
    rows = np.flatnonzero(calls)
    if _has_shapes(table, rows):
        own_costs = [
            torch_costs.cost(table.name_of(row), table.metadata(row)) for row in rows.tolist()
        ]
        cost = np.append(len(costs) + np.arange(len(rows)), cost)
        costs += own_costs
    else:
        cost = np.append(np.zeros(len(rows), int), cost)

    shape = np.array([shapes[each.shapes] for each in costs])[cost]
    flops = np.array([each.flops for each in costs])[cost]
    flops[: len(rows)] = torch_flops(table, calls)
    size = np.array([each.bytes for each in costs])[cost]
    return Work(
        np.append(rows, ops.rows[from_xla]), list(shapes), shape, np.nan_to_num(flops), size
    )
