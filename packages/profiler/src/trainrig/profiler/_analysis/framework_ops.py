"""Device time and FLOPs by the op that the program called, such as `aten::addmm`."""

import math
import re
from typing import Any, NamedTuple

import numpy as np

from .._model.columns import Array
from .._model.nesting import nearest, subtree_sums
from .._model.table import EventTable, Kind
from .attribution import Ops
from .host import Host
from .work import torch_calls, torch_flops

Row = dict[str, Any]

NO_OP = "(no op)"

# An op with such a name has FLOPs worth counting, whether or not there is a formula for it. The
# word must come after any namespace, or every op of "fbgemm::" would be one.
_HEAVY = (
    r"(?i).*(attention|attn|gemm|matmul|grouped_mm|conv(\dd|olution)|rnn|lstm|triton_tem)(?!\w*::)"
)
# The calls that may do the arithmetic of a product, a convolution or attention around them.
_DOES_ARITHMETIC = r"(?i).*(mm|mv|dot|matmul|linear|conv|attention|attn)"
_US_PER_S = 1e6
_TERA = 1e12


class FrameworkOps(NamedTuple):
    """One trace's rows, and its FLOPs."""

    rows: list[Row]
    flops_in_steps: float
    uncounted: list[str]  # the heavy ops whose FLOPs are unknown


def framework_ops(host: Host, ops: Ops) -> FrameworkOps:
    """Return a row for each op's name. Their `self_us` add up to the time of the device's ops."""
    from_torch = ops.instruction == 0
    parts = [_from_xla(host, ops)]
    if from_torch.any():
        parts.append(_from_torch(host, ops.rows[from_torch], ops.self_us[from_torch]))
    rows = [row for part in parts for row in part.rows]
    uncounted = sorted({name for part in parts for name in part.uncounted})
    return FrameworkOps(rows, sum(part.flops_in_steps for part in parts), uncounted)


def _row(name: str, count: float, total_us: float, self_us: float, flops: float) -> Row:
    times = {"total_us": float(total_us), "self_us": float(self_us)}
    return {"name": name, "count": int(count), **times, "flops": float(flops)}


def _from_xla(host: Host, ops: Ops) -> FrameworkOps:
    """An op of XLA's or TensorFlow's says which op it comes from."""
    counts = np.bincount(ops.instruction, minlength=len(ops.instructions))
    times = np.bincount(ops.instruction, ops.self_us, minlength=len(ops.instructions))
    heavy = re.compile(_HEAVY)
    rows, uncounted = [], []
    for (name, cost), count, us in list(zip(ops.instructions, counts, times, strict=True))[1:]:
        is_unknown = math.isnan(cost.flops) or (
            heavy.match(name) and not (cost.flops or cost.shapes)
        )
        if is_unknown:
            uncounted.append(name or NO_OP)
        rows.append(_row(name or NO_OP, count, us, us, 0 if is_unknown else count * cost.flops))

    flops = np.nan_to_num([instruction.cost.flops for instruction in ops.instructions])
    return FrameworkOps(rows, float(flops @ _runs_in_steps(host, ops, flops > 0)), uncounted)


def _runs_in_steps(host: Host, ops: Ops, is_wanted: Array) -> Array:
    """Count for each wanted instruction how often the steps ran it.

    A step ends when its call returns, so the last one's ops may start after it. But where all work
    lags, the first step holds earlier ops in their place. So late ops count only if that gives each
    step the same number.
    """
    table, steps = host.table, host.steps
    wanted = np.flatnonzero(is_wanted[ops.instruction])
    instruction, start = ops.instruction[wanted], table.start[ops.rows[wanted]]
    within = np.bincount(instruction[steps.index(start) >= 0], minlength=len(is_wanted))

    call_starts = table.start[table.of_kind(Kind.CALL)]
    if not len(call_starts) or call_starts.max() >= steps.until[-1]:
        return within  # the later work need not be the steps'
    late = np.bincount(instruction[start >= steps.until[-1]], minlength=len(is_wanted))
    return np.where((within + late) % len(steps) == 0, within + late, within)


def _from_torch(host: Host, ops: Array, self_us: Array) -> FrameworkOps:
    """A kernel's time is that of the innermost op around its launch, and of the ops around that."""
    table = host.table
    is_call = torch_calls(table)
    calls = np.flatnonzero(is_call)
    # An event's index among the calls, or else that of the call around it. Row -1 has none.
    owner = np.append(np.where(is_call, np.arange(len(table)), table.enclosing(is_call)), -1)
    owner = np.where(owner >= 0, np.searchsorted(calls, owner), -1)
    above = owner[table.parent[calls]]

    callers = owner[ops if table.on_cpu else table.launches(ops)]
    own_us = np.bincount(callers + 1, self_us, minlength=len(calls) + 1)
    unowned_us, own_us = own_us[0], own_us[1:].astype(float)
    total_us = subtree_sums(above, own_us)
    # A copy of the bias or of an operand can take longer than the product, and has no FLOPs.
    arithmetic_us = own_us * table.named(_DOES_ARITHMETIC)[calls]
    own_flops = _where_they_ran(torch_flops(table, is_call), above, arithmetic_us)
    flops = subtree_sums(above, np.nan_to_num(own_flops))

    names = table.name[calls]
    columns = [np.bincount(names, values) for values in (None, total_us, own_us, flops)]
    rows = []
    for code in np.flatnonzero(columns[1]).tolist():
        rows.append(_row(table.names[code], *(column[code] for column in columns)))
    if unowned_us:
        rows.append(_row(NO_OP, (callers < 0).sum(), unowned_us, unowned_us, 0))

    in_steps = host.spans.index(table.start[calls]) >= 0 if host.has_steps else slice(None)
    uncounted = _uncounted(table, calls, own_flops, is_covered=(flops > 0) | (total_us == 0))
    return FrameworkOps(rows, float(np.nansum(own_flops[in_steps])), uncounted)


def _where_they_ran(flops: Array, above: Array, own_us: Array) -> Array:
    """Move each call's FLOPs down to the call within it that takes the most time of its own.

    They are counted from the arguments of `aten::convolution`, but `aten::cudnn_convolution` runs.
    """
    counted = flops > 0
    owner = np.where(counted, np.arange(len(flops)), nearest(above, counted))
    members = np.flatnonzero(owner >= 0)
    members = members[np.lexsort((members, -own_us[members], owner[members]))]
    owners, firsts = np.unique(owner[members], return_index=True)
    moved = np.where(counted, 0, flops)
    moved[members[firsts]] = flops[owners]
    return moved


def _uncounted(
    table: EventTable, calls: Array, own_flops: Array, *, is_covered: Array
) -> list[str]:
    """Name the outermost heavy ops that ran, and have no FLOPs in them or around them."""
    heavy, counted = np.zeros((2, len(table)), bool)
    heavy[calls] = (table.named(_HEAVY)[calls] | np.isnan(own_flops)) & ~is_covered
    counted[calls] = own_flops > 0
    rows = table.outermost(heavy & ~table.inside(counted, among=heavy))
    return [table.names[code] for code in np.unique(table.name[rows]).tolist()]


def rate(flops: float, us: float, peak_tflops: float | None) -> Row:
    """Return the fields that give a speed, which are None where there is none to give."""
    per_second = flops / us * _US_PER_S if flops and us else None
    share = per_second / (peak_tflops * _TERA) if per_second and peak_tflops else None
    return {"flops_per_second": per_second, "share_of_peak": share}
