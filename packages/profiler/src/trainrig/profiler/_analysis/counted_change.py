"""Compare the work that two runs did in a step. A busy machine cannot change a count."""

import collections
import math
import re
from typing import NamedTuple

import numpy as np

from .._model.columns import Array
from .._model.table import EventTable
from .attribution import Ops
from .steps import Steps
from .tables import Row
from .work import count_work

# XLA numbers a program's instructions, as in "dot.12", anew when anything in it changes.
_INSTRUCTION_NUMBER = re.compile(r"\.\d+(?=\.|$)")
# An op is never expected to take more than this many times what it was measured to take.
_MOST_OVER_MEASURED = 3
# This many standard errors of the FLOPs in a step may be due to the batches that a run drew.
_STANDARD_ERRORS = 3
_ROUNDING = 1e-9

_MEASURES = ("calls", "FLOPs", "bytes")


class Counts:
    """A run's work in a mean step, summed over its ranks.

    `by_op` holds, for each op's name, its calls, FLOPs, bytes and time. What is unknown is 0.
    """

    def __init__(self) -> None:
        self.by_op: dict[str, Array] = collections.defaultdict(lambda: np.zeros(4))
        self.shapes: dict[str, set[str]] = collections.defaultdict(set)  # by op
        self.totals = np.zeros(3)  # of `_MEASURES`
        self.flops_by_step: list[Array] = []  # of each rank whose ops tell their step
        self.outside_steps = 0.0  # the largest share of a rank's calls that may not be its steps'
        self.has_torch_calls = False

    @property
    def has_shapes(self) -> bool:
        """Whether the size of the work is known, and not only the number of calls."""
        return bool(self.totals[1:].any())

    def add(self, table: EventTable, ops: Ops, steps: Steps) -> None:
        """Add one rank."""
        step_count = max(len(steps), 1)
        work = count_work(table, ops)
        counted = self._in_steps(table, work.rows, steps)
        timed = self._in_steps(table, ops.rows, steps)
        names, op_names = table.name[work.rows[counted]], table.name[ops.rows[timed]]

        size = len(table.names)
        columns = [
            np.bincount(op_names, minlength=size),
            np.bincount(names, work.flops[counted], size),
            np.bincount(names, work.bytes[counted], size),
            np.bincount(op_names, ops.self_us[timed], size),
        ]
        per_step = np.column_stack(columns) / step_count
        self.totals += per_step[:, :3].sum(axis=0)
        for code in np.flatnonzero(per_step.any(axis=1)).tolist():
            self.by_op[_stem(table.names[code])] += per_step[code]
        pairs = names.astype(np.int64) * len(work.shapes) + work.shape[counted]
        for pair in np.unique(pairs).tolist():
            code, shape = divmod(pair, len(work.shapes))
            if work.shapes[shape]:
                self.shapes[_stem(table.names[code])].add(work.shapes[shape])

        from_torch = table.has("cat")[work.rows]
        self.has_torch_calls |= bool(from_torch.any())
        if len(steps) > 1 and from_torch.all():
            self.flops_by_step.append(steps.totals(table.start[work.rows], work.flops))

    def _in_steps(self, table: EventTable, rows: Array, steps: Steps) -> Array:
        """Return a mask of the rows that count as the steps' work."""
        if not len(steps) or not len(rows):
            return np.ones(len(rows), bool)
        inside: Array = steps.index(table.start[rows]) >= 0
        is_on_host = table.has("cat")[rows] & (table.on_cpu | ~table.is_op()[rows])
        if is_on_host.all():
            return inside
        # A device runs behind the host, so an op outside the steps may still be theirs. If it is
        # not, it is from a step that a capture has cut.
        self.outside_steps = max(self.outside_steps, min(1 - inside.mean(), 1 / len(steps)))
        return np.ones(len(rows), bool)


def _stem(name: str) -> str:
    return _INSTRUCTION_NUMBER.sub("", name)


class WorkChange(NamedTuple):
    """How a step's work changed."""

    growth: float  # 0.2 for 20% more
    doubt: float  # how much of that may be due to where the traces begin and end, or to the data
    totals: list[Row]
    ops: list[Row]  # those whose work changed, by the time that this is expected to cost


def compare_work(old: Counts, new: Counts) -> WorkChange:
    """Return the growth of the work: that of the ops weighted by their times, or of the FLOPs."""
    shared = [name for name in old.by_op if name in new.by_op]
    speed = _speed(old, new, shared)
    rows: list[Row] = []
    for name in old.by_op | new.by_op:
        before, after = (run.by_op.get(name, np.zeros(4)) for run in (old, new))
        row = {
            "name": name,
            **_changes(before, after),
            "before_shapes": sorted(old.shapes.get(name, set()) - new.shapes.get(name, set())),
            "after_shapes": sorted(new.shapes.get(name, set()) - old.shapes.get(name, set())),
            "expected_us": _expected_us(before, after, speed) - float(before[3]),
        }
        has_new_shapes = row["before_shapes"] and row["after_shapes"]
        if has_new_shapes or not math.isclose(_factor(before, after), 1):
            rows.append(row)
    rows.sort(key=lambda row: -abs(row["expected_us"]))

    old_us = sum(float(counts[3]) for counts in old.by_op.values())
    growth = sum(row["expected_us"] for row in rows) / old_us if old_us else 0.0
    if growth > -_ROUNDING and old.totals[1] and new.totals[1]:
        growth = max(growth, float(new.totals[1] / old.totals[1] - 1))
    doubt = max(old.outside_steps, new.outside_steps) + _due_to_data(old, new) + _ROUNDING
    return WorkChange(growth, float(doubt), _totals(old, new), rows)


def _totals(old: Counts, new: Counts) -> list[Row]:
    """Compare each measure that both runs have."""
    rows = []
    for index, name in enumerate(_MEASURES):
        before, after = float(old.totals[index]), float(new.totals[index])
        if before and after:
            change = 100 * (after / before - 1)
            rows.append({"name": name, "before": before, "after": after, "change_percent": change})
    return rows


def _changes(before: Array, after: Array) -> dict[str, float]:
    changes = {}
    for index, measure in enumerate(_MEASURES):
        changes[f"before_{measure.lower()}"] = float(before[index])
        changes[f"after_{measure.lower()}"] = float(after[index])
    return changes


def _factor(before: Array, after: Array) -> float:
    """Return how many times the work an op does, by the best measure that both runs have."""
    for index in (1, 2, 0):  # FLOPs, bytes, calls
        if before[index] and after[index]:
            return float(after[index] / before[index])
    if not before[0] and not after[0]:  # only one run recorded the shapes of this call
        return 1.0
    return math.inf if after[0] else 0.0


def _speed(old: Counts, new: Counts, shared: list[str]) -> float:
    """Return how many times as long the second run takes for the same work."""
    expected_us = measured_us = 0.0
    for name in shared:
        before, after = old.by_op[name], new.by_op[name]
        if before[3] and after[3]:
            expected_us += before[3] * _factor(before, after)
            measured_us += after[3]
    return float(measured_us / expected_us) if expected_us else 1.0


def _expected_us(before: Array, after: Array, speed: float) -> float:
    """Return what an op's new work would have taken in the first run."""
    factor = _factor(before, after)
    if not before[3]:
        return float(after[3] / speed)
    if factor <= 1:
        return float(before[3] * factor)
    # A tiny op's time is mostly overhead, and would be scaled far too much.
    most_us = max(_MOST_OVER_MEASURED * after[3] / min(speed, 1), before[3])
    return float(min(before[3] * factor, most_us))


def _due_to_data(old: Counts, new: Counts) -> float:
    """Return the share by which the mean FLOPs may differ by chance, as with padded batches."""
    if not old.flops_by_step or not new.flops_by_step:
        return 0.0
    before, after = old.flops_by_step[0], new.flops_by_step[0]
    if not before.any() or not after.any():
        return 0.0
    variance = before.var(ddof=1) / len(before) + after.var(ddof=1) / len(after)
    if len(before) == len(after):  # the runs may have drawn the same batches
        variance = min(variance, (after - before).var(ddof=1) / len(before))
    return float(_STANDARD_ERRORS * math.sqrt(variance) / before.mean())
