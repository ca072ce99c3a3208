"""Finding `host_sync`: the device runs dry because the host waits for its results."""

import re
from typing import NamedTuple

import numpy as np

from ... import _labels
from ..._model import event_names
from ..._model.columns import Array
from ..._model.intervals import Intervals
from ..._model.table import EventTable, Kind
from ..._render.wording import time_text
from ..host import Host
from ..steps import Steps
from .finding import Finding
from .intermittent import recurs

# One plain wait a step is how a loop is paced or timed. Several syncs count, at this share of it.
_SEVERAL = 3
_SHARE_OF_SEVERAL = 0.02
# So does a single read.
_SHARE_OF_ONE_READ = 0.05
_SHARE_OF_ONE_READ_ON_CPU = 0.02
# A CPU computes so slowly that a sync costs it little, so there this many count at any cost.
_MANY_ON_CPU = 5
# Syncs that come only in some steps must cost this share of the whole loop.
_SHARE_OF_SOME_STEPS = 0.03

_EVERY_STEP = "a step"
_ADVICE = (
    "Keep values on the device, and read them (float, .item(), np.asarray, print) together "
    "every few steps."
)


class _PerStep(NamedTuple):
    """What syncs do to the steps. A gap in the device's work counts once, however many it holds."""

    gaps: float  # their number, in the median step
    reads: float  # how many of those have a read
    share: float  # of the median step that they cost
    lost: Array  # the cost in each step
    gaps_by_step: Array


def find_host_syncs(host: Host, *, explained: Intervals) -> list[Finding]:
    """`explained` is the idle time that another finding already accounts for."""
    table, steps, queued = host.table, host.steps, host.queued
    rows = _unawares(host)

    # A sync matters if the device has run dry by its end. Gap n comes after n stretches of work.
    gaps = np.searchsorted(table.busy.start, table.end[rows], "right")
    ran_dry = (gaps > 0) & (table.busy.end[gaps - 1] <= table.end[rows])
    rows, gaps = rows[ran_dry], gaps[ran_dry]
    if not len(rows):
        return []

    from_numpy = _is_numpy_reading(table, rows)
    is_read = from_numpy | (table.kind[rows] != Kind.WAIT)
    per_step = _measure(table, steps, rows, gaps=gaps, is_read=is_read, explained=explained)
    when = _EVERY_STEP
    if not _matters(per_step, on_cpu=table.on_cpu, queued=queued):
        # Judge on their own the steps that sync more than the median one, if that costs enough.
        affected = per_step.gaps_by_step > per_step.gaps
        if not recurs(per_step.lost[affected], steps.period.sum(), share=_SHARE_OF_SOME_STEPS):
            return []
        when = f"in {affected.sum()} of {len(steps)} steps"
        steps = steps.select(affected)
        per_step = _measure(table, steps, rows, gaps=gaps, is_read=is_read, explained=explained)
        if not _matters(per_step, on_cpu=table.on_cpu, queued=queued):
            return []
    call = "np.asarray" if from_numpy.mean() > 1 / 2 else _commonest_call(table, rows)
    return [_finding(per_step, call, _commonest_annotation(table, rows), when, queued=queued)]


def _unawares(host: Host) -> Array:
    """Return the rows, in order of start, of the syncs that the program makes unawares."""
    table, syncs = host.table, host.syncs
    deliberate = table.named(event_names.DELIBERATE_WAIT)
    excused = deliberate | table.inside(deliberate | table.of_kind(Kind.COMPILE), among=syncs)
    rows = table.outermost(syncs & ~excused)
    if host.queued:
        return rows
    distinct: Array = rows[~_is_part_of_printing(table, rows)]
    return distinct


def _is_part_of_printing(table: EventTable, rows: Array) -> Array:
    """Mark the reads that belong to the `print` of an earlier one.

    To print a tensor, torch calls `isfinite`, then `masked_select`, and then tests and reads the
    result several times. That is one read as far as the user is concerned.
    """
    start = table.start[rows]
    selects = np.sort(table.start[table.rows_named(event_names.TORCH_MASKED_SELECT)])
    searches = np.sort(table.start[table.rows_named(event_names.TORCH_IS_FINITE)])

    # The program's own selections do not come straight after a search for finite values.
    read_before = np.append(-np.inf, start)[np.searchsorted(start, selects)]
    selects = selects[np.searchsorted(searches, selects) > np.searchsorted(searches, read_before)]

    # So a test is part of printing if such a selection has come since the last read of a value.
    is_test = table.named(event_names.TORCH_TRUTH_TEST)[rows]
    last_read = np.maximum.accumulate(np.where(is_test, -np.inf, start))
    printing: Array = np.searchsorted(selects, start) > np.searchsorted(selects, last_read)
    return printing


def _is_numpy_reading(table: EventTable, rows: Array) -> Array:
    """Where JAX's plain waits are marked, any other in the user's code is NumPy reading a value."""
    if not table.named(re.escape(_labels.BLOCK)).any():
        return np.zeros(len(rows), bool)
    waits = table.named(event_names.BUFFER_WAIT)
    in_framework = table.inside(table.of_kind(Kind.RUNTIME, Kind.CALL), among=waits)
    reading: Array = waits[rows] & ~in_framework[rows]
    return reading


def _measure(
    table: EventTable,
    steps: Steps,
    rows: Array,
    *,
    gaps: Array,
    is_read: Array,
    explained: Intervals,
) -> _PerStep:
    """Work out what syncs cost, given for each the gap in which it ends and whether it reads."""
    busy = table.busy
    gaps, first_in_gap, gap_of_sync = np.unique(gaps, return_index=True, return_inverse=True)
    gap_start, gap_end = busy.end[gaps - 1], np.append(busy.start, busy.end[-1])[gaps]
    first_syncs = rows[first_in_gap]

    # Without the sync, the host would run ahead, and the gap would hide behind the work since the
    # previous sync. It can hide no more than that: a gap of 9 ms after 1 ms of work costs 1 ms.
    sync_end = table.end[first_syncs]
    hidable = busy.within(np.append(steps.start[0], sync_end[:-1]), sync_end)
    hidable += np.bincount(gap_of_sync, table.duration(rows))
    cost = np.minimum(gap_end - gap_start, hidable)
    # Where the host goes on to stall, that is the news, and what the sync costs is unknown.
    cost[explained.within(gap_start, gap_end) > 0] = 0

    at = np.maximum(table.start[first_syncs], gap_start)  # the host may be steps ahead
    has_read = np.bincount(gap_of_sync, is_read) > 0
    lost = steps.totals(at, cost)
    return _PerStep(
        gaps=steps.median_count(at),
        reads=steps.median_count(at[has_read]),
        share=steps.median_share(lost),
        lost=lost,
        gaps_by_step=steps.totals(at, np.ones(len(at))),
    )


def _matters(syncs: _PerStep, *, on_cpu: bool, queued: bool) -> bool:
    if on_cpu and syncs.gaps >= _MANY_ON_CPU:
        return True
    if not queued:
        return False
    if syncs.gaps >= _SEVERAL and syncs.share >= _SHARE_OF_SEVERAL:
        return True
    least_share = _SHARE_OF_ONE_READ_ON_CPU if on_cpu else _SHARE_OF_ONE_READ
    return syncs.reads >= 1 and syncs.share >= least_share


def _commonest_call(table: EventTable, rows: Array) -> str:
    name = table.names[int(np.argmax(np.bincount(table.name[rows])))]
    if re.match(event_names.TORCH_TO_NUMPY, name):
        return ".numpy()"
    return name.removeprefix(_labels.READ)


def _commonest_annotation(table: EventTable, rows: Array) -> str | None:
    around = table.enclosing(table.of_kind(Kind.ANNOTATION))[rows]
    # The codes are shifted by one, so that 0 can count the syncs outside any annotation.
    counts = np.bincount(np.where(around >= 0, table.name[around] + 1, 0))
    code = int(np.argmax(counts)) - 1
    return table.names[code] if code >= 0 else None


def _finding(
    syncs: _PerStep, call: str, annotation: str | None, when: str, *, queued: bool
) -> Finding:
    times = "once" if round(syncs.gaps) < 2 else f"{syncs.gaps:.0f} times"
    where = f" in `{annotation}`" if annotation else ""
    how_often = f"{times} {when} (`{call}`{where})"
    percent = f"{syncs.share:.1%}" if syncs.share < 1 / 100 else f"{syncs.share:.0%}"
    whole = "the loop" if when == _EVERY_STEP else "those steps"
    cost = f"{time_text(float(np.median(syncs.lost)))} a step, {percent} of {whole}"
    if queued:
        message = (
            f"the host waits for the device {how_often}, and the queue runs dry each time: {cost}"
        )
    else:
        message = (
            f"the host reads a result {how_often}: {cost} on this CPU, "
            "and on an accelerator each read would drain the queue"
        )
    evidence = {
        "call": call,
        "annotation": annotation,
        "per_step": syncs.gaps,
        "share": syncs.share,
    }
    return Finding("host_sync", message, _ADVICE, float(syncs.lost.sum()), evidence)
