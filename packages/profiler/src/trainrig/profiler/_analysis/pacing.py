"""Move steps onto the device's clock where the host runs ahead of it.

A step's span is the host's. If nothing makes the host wait, it ends long before the work that it
launched, and says little about how fast the job goes. Then a step is taken to end when that work
does. The *lag* of a step is the time from the end of its period on the host to the end of its work.
"""

import dataclasses

import numpy as np

from .._model import event_names
from .._model.columns import Array
from .._model.table import EventTable, Kind
from .steps import DERIVED_LINE, Steps

# The host runs ahead if the lag grows by this share of the time that passes.
_GROWTH_SHARE = 0.05


def paced(table: EventTable, steps: Steps) -> Steps:
    """Return one loop's steps at the device's pace, or the same object if the host keeps to it."""
    if not (len(steps) and table.devices) or table.track_of(steps.rows[0]).thread == DERIVED_LINE:
        return steps
    bounds = _by_launches(table, steps) or _by_repetition(table, steps)
    if bounds is None:
        return steps
    start, until = np.maximum(bounds[0], steps.start), np.maximum(bounds[1], steps.until)
    if not _runs_ahead(steps, lag=until - steps.until):
        return steps
    # Each period ends where the next begins, at the latest.
    start[1:] = np.maximum(start[1:], until[:-1])
    until = np.maximum(until, start)
    return dataclasses.replace(steps, start=start, end=until, until=until)


def _runs_ahead(steps: Steps, *, lag: Array) -> bool:
    """A short lag that stays the same only shifts each step's work into the next period."""
    if len(steps) == 1:
        return bool(lag[0] > _GROWTH_SHARE * steps.period[0])
    grows = lag[-1] - lag[0] > _GROWTH_SHARE * steps.period[1:].sum()
    return bool(grows or (lag[:-1] > steps.period[1:]).any())


def _by_launches(table: EventTable, steps: Steps) -> tuple[Array, Array] | None:
    """Return when the work that was launched before each step's start, and its end, is done."""
    if table.on_cpu:
        return None
    launches = table.launches(table.op_rows)
    ops, launches = table.op_rows[launches >= 0], launches[launches >= 0]
    if not len(ops):
        return None
    order = np.argsort(table.start[launches], kind="stable")
    ops, launches = ops[order], launches[order]
    launched_at = table.start[launches]
    done = np.append(-np.inf, np.maximum.accumulate(table.end[ops]))
    before_start = np.searchsorted(launched_at, steps.start)
    before_end = np.searchsorted(launched_at, steps.until)

    start = done[before_start]
    # Work from before the trace has no launches. It shows in how long the first op had to queue.
    if (first := before_start[0]) < before_end[0]:
        queued = table.start[ops[first]] - table.end[launches[first]]
        start[0] = max(start[0], steps.start[0] + queued)
    return start, done[before_end]


def _by_repetition(table: EventTable, steps: Steps) -> tuple[Array, Array] | None:
    """XLA links no launches on a TPU or a CPU, but its steps run the same ops each time.

    Say that the last op of all ran 30 times in 10 steps. Then every third one ends a step.
    """
    if table.busy.end[-1] - steps.until[-1] <= _GROWTH_SHARE * steps.period.mean():
        return None
    calls = table.of_kind(Kind.CALL) & ~table.where_name(event_names.is_eager_call)
    if not calls.any() or table.start[calls].max() >= steps.until[-1]:
        return None  # the later work need not be the steps'

    ops = table.op_rows[table.end[table.op_rows] > steps.start[0]]
    names = table.name[ops]
    in_every_step = ops[np.bincount(names)[names] % len(steps) == 0]
    if len(in_every_step):
        last = in_every_step[np.argmax(table.end[in_every_step])]
        ends = np.sort(table.end[ops[names == table.name[last]]])
        until = ends.reshape(len(steps), -1)[:, -1]
    else:  # only the mean step can be known
        until = np.linspace(steps.start[0], table.busy.end[-1], len(steps) + 1)[1:]
    return np.append(-np.inf, until[:-1]), until
