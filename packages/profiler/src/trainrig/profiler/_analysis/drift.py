"""Tell a CPU that ran slower for a whole run from code that got slower.

A shared machine can run a whole program at half speed, which no spread within that run shows. That
*drift* has two signs: the same ops doing the same work all slow down alike, and so do the
framework's *overheads*, its own tiny events, whose work is the same in any program.

*Contention* is another matter: the program runs at full speed, but must take turns at the cores.
"""

from typing import Any, NamedTuple

import numpy as np

from .._formats.hlo import Program, program_key
from .._model.columns import Array
from .._model.table import EventTable, Kind
from .attribution import Ops

# A core runs at about half speed while its sibling thread is busy. Less is allowed where the
# traces cannot prove that the work was the same.
_MOST_FOR_SAME_WORK = 2.0
_MOST_OTHERWISE = 1.6

# A name is an overhead if it has this many events shorter than this, and they are most of its own.
_OVERHEAD_EVENTS = 10
_OVERHEAD_US = 20
_OVERHEAD_SHARE = 0.8
# The runs must have this many overheads in common for their slowdown to mean anything.
_LEAST_OVERHEADS = 8

# An op has a vote if it takes one part in this many of all op time, and this many must have one.
_VOTE_FROM_ONE_IN = 200
_LEAST_VOTES = 3

# A capture that starts or ends in the middle of a step leaves the number of ops a step a little
# off. Up to this ratio, it is unknown whether the work changed.
_CALLS_RATIO = 1.2

# To tell contention from a trace alone takes this many steps. On a quiet machine, the ops' mean
# time is up to this many times that of their quickest steps.
_STEPS_FOR_CONTENTION = 5
_QUIET_SCATTER = 1.15


class _ProgramWork(NamedTuple):
    instructions: list[tuple[Any, ...]]
    ops_per_step: float


class Speed(NamedTuple):
    """What a run's traces say about its CPU. Times are medians, by name."""

    overheads: dict[str, float]  # the time of one call
    ops: dict[str, float]  # the time in a step
    work: list[_ProgramWork]  # empty if it is unknown


class Drift(NamedTuple):
    """How much slower the CPU ran in the second run, and what says so."""

    same_work: bool | None  # None if it is unknown
    factor: float = 1.0
    evidence: str = ""
    host_factor: float = 1.0  # for the code between ops, which a busy machine slows the most


def measure(tables: list[EventTable], step_counts: list[int], ops: dict[str, float]) -> Speed:
    """Return a run's speed, given each rank's table and number of steps, and its ops' times."""
    if not all(table.on_cpu for table in tables):  # an accelerator is allowed no drift
        return Speed({}, {}, [])
    overheads = {}
    for rank, table in enumerate(tables):
        for name, time in _overheads(table).items():
            overheads[f"{rank} {name}"] = time

    work = []
    for table, step_count in zip(tables, step_counts, strict=True):
        of_rank = _work(table, step_count)
        if not of_rank:
            return Speed(overheads, ops, [])
        work += of_rank
    return Speed(overheads, ops, work)


def contention(table: EventTable, ops: Ops, step_count: int) -> float:
    """Return how many times as long a run took because other programs held the cores.

    This package's recordings hold what the scheduler counted. For other traces on a CPU, the sign
    is that the same ops are much quicker in some steps than on average.
    """
    if table.columns.cpu_wait is not None:
        return 1 + table.columns.cpu_wait
    if not table.on_cpu or step_count < _STEPS_FOR_CONTENTION:
        return 1.0
    names = table.name[ops.rows]
    order = np.lexsort((table.start[ops.rows], names))
    calls = []  # for each op that every step calls equally often, a row of times for each step
    for times in np.split(ops.self_us[order], np.flatnonzero(np.diff(names[order])) + 1):
        if len(times) and len(times) % step_count == 0:
            calls.append(times.reshape(step_count, -1))
    if not calls:
        return 1.0
    by_step = _without_regular_slow_steps(np.hstack(calls))
    mean_us, quick_us = by_step.mean(axis=0).sum(), by_step.min(axis=0).sum()
    return max(float(mean_us / quick_us) / _QUIET_SCATTER, 1.0) if quick_us else 1.0


def _without_regular_slow_steps(by_step: Array) -> Array:
    """If every n-th step is slow and no other, that is the program's doing."""
    totals = by_step.sum(axis=1)
    is_slow = totals > totals.mean()
    intervals = np.diff(np.flatnonzero(is_slow))
    if len(intervals) > 1 and intervals.min() == intervals.max() > 1:
        quick: Array = by_step[~is_slow]
        return quick
    return by_step


def _overheads(table: EventTable) -> dict[str, float]:
    durations = table.end - table.start
    is_tiny = (durations > 0) & (durations < _OVERHEAD_US)
    rows = np.flatnonzero(table.of_kind(Kind.RUNTIME, Kind.COMPUTE) & is_tiny)
    rows = rows[np.argsort(table.name[rows], kind="stable")]
    events_by_name = np.bincount(table.name)

    overheads = {}
    for group in np.split(rows, np.flatnonzero(np.diff(table.name[rows])) + 1):
        if len(group) < _OVERHEAD_EVENTS:
            continue
        if len(group) > _OVERHEAD_SHARE * events_by_name[table.name[group[0]]]:
            overheads[table.name_of(group[0])] = float(np.median(durations[group]))
    return overheads


def _work(table: EventTable, step_count: int) -> list[_ProgramWork]:
    """Only XLA records what it ran in full. Return nothing if any op's program is missing."""
    ops = np.flatnonzero(table.is_op())
    modules, ids = table.attribute("hlo_module", ops), table.attribute("program_id", ops)
    _, examples, op_counts = np.unique(ids.codes, return_index=True, return_counts=True)
    work = []
    for index, op_count in zip(examples.tolist(), op_counts.tolist(), strict=True):
        key = program_key(modules.at(index), ids.at(index))
        instructions = Program(table.columns.programs.get(key, b"")).work()
        if not instructions:
            return []
        work.append(_ProgramWork(instructions, op_count / step_count))
    return sorted(work)


def _is_same_work(old: list[_ProgramWork], new: list[_ProgramWork]) -> bool | None:
    if not old or not new:
        return None
    if len(old) != len(new):
        return False
    largest_ratio = 1.0
    for before, after in zip(old, new, strict=True):
        if before.instructions != after.instructions:
            return False
        fewer, more = sorted([before.ops_per_step, after.ops_per_step])
        largest_ratio = max(largest_ratio, more / fewer)
    if largest_ratio == 1:
        return True
    if largest_ratio > _CALLS_RATIO:
        return False
    return None


def _slowdowns(old: dict[str, float], new: dict[str, float]) -> tuple[Array, Array]:
    """Return each shared name's earlier time, and the factor by which that grew."""
    before, factors = [], []
    for name, time in old.items():
        if time and name in new:
            before.append(time)
            factors.append(new[name] / time)
    return np.array(before), np.array(factors)


def _limited(factor: Any, most: float) -> float:
    """A machine that ran faster excuses nothing, so the least is 1."""
    return float(np.clip(factor, 1, most))


def compare(old: Speed, new: Speed) -> Drift:
    """Return how much slower the CPU itself ran in the new run."""
    same_work = _is_same_work(old.work, new.work)
    op_times, op_slowdowns = _slowdowns(old.ops, new.ops)
    if not len(op_times):
        return Drift(same_work)

    _, overhead_slowdowns = _slowdowns(old.overheads, new.overheads)
    of_overheads = 1.0
    if len(overhead_slowdowns) >= _LEAST_OVERHEADS:
        of_overheads = _limited(np.median(overhead_slowdowns), _MOST_FOR_SAME_WORK)

    # Each sizeable op has one vote, so that one which takes most of the step cannot excuse itself.
    votes = op_slowdowns[op_times >= op_times.sum() / _VOTE_FROM_ONE_IN]
    if same_work and len(votes) >= _LEAST_VOTES:
        factor = _limited(np.median(votes), _MOST_FOR_SAME_WORK)
        evidence = "both did the same work, and most of its ops slowed that much"
        return Drift(same_work, factor, evidence, host_factor=max(factor, of_overheads))

    # A change to the program seldom slows both the fixed overheads and most of the op time.
    of_ops = _weighted_median(op_slowdowns, op_times)
    factor = _limited(min(of_overheads, of_ops), _MOST_OTHERWISE)
    evidence = "the framework's fixed overheads slowed as well as the ops"
    return Drift(same_work, factor, evidence, host_factor=of_overheads)


def _weighted_median(values: Array, weights: Array) -> float:
    order = np.argsort(values)
    middle = np.searchsorted(np.cumsum(weights[order]), weights.sum() / 2)
    return float(values[order[middle]])
