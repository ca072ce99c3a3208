"""Finding `input_stall`: no device runs while the host is in its own code or in a data loader."""

import functools
import operator
import re
from typing import NamedTuple

import numpy as np

from ..._model import event_names
from ..._model.columns import Array
from ..._model.intervals import Intervals
from ..._model.table import EventTable, Kind
from ..._render.wording import time_text
from ..host import LONG_GAP_US, Host
from ..steps import Steps
from .finding import Finding
from .intermittent import LEAST_SHARE, recurs


class _Threshold(NamedTuple):
    """What the median step must lose: both this share of its time, and this much.

    Or else, stalls that come every few steps must take `periodic_share` of the loop.
    """

    share: float
    least_us: float
    periodic_share: float


class _Thresholds(NamedTuple):
    in_one_annotation: _Threshold
    anywhere: _Threshold


# A CPU shares its cores with the host's code, and with whatever else the machine runs.
_ON_CPU = _Thresholds(_Threshold(0.25, 1000, 0.4), _Threshold(0.35, 2000, 0.4))
_ON_ACCELERATOR = _Thresholds(_Threshold(0.15, 1000, 0.15), _Threshold(0.15, 1000, 0.15))

# A periodic stall must be this many times the threshold, and come often. Its share of the loop is
# taken without the two worst steps.
_PERIODIC_TIMES_LONGER = 5
# "Often" is in one step of ten, and in four at least.
_OFTEN_ONE_IN = 10
_OFTEN_AT_LEAST = 4

# An annotation that launches nothing is also judged by its own calls, whatever steps they are in.
# A call counts if it stalls for this long. Unless it is a loader, it must cost this share.
_STALLED_CALL_US = 1000
_SHARE_IF_NO_LOADER = 0.2

# On a CPU a loader's own ops count as the device's, so it may spend this share of its time on them.
_OPS_IN_A_LOADER = 0.15
# An annotation gives way to a smaller one that holds this share of its stalled time.
_HELD_BY_INNER = 0.7
_MOST_SUSPECTS = 10
# The message counts the steps that lose this share of their time.
_AFFECTED_SHARE = 0.1

_ADVICE = "Prepare the next batch while this one runs: prefetch in a thread or worker processes."


class _Suspect(NamedTuple):
    """The name of an annotation or a loader, and the stalled time within its events."""

    name: str
    stalled: Intervals


def find_input_stalls(host: Host, idle: Intervals) -> tuple[list[Finding], Intervals]:
    """Return the findings, and the part of the idle time that they are about."""
    thresholds = _ON_CPU if host.table.on_cpu else _ON_ACCELERATOR
    host_only = _launching_nothing(host)
    stalled = _stalled_time(host, idle, host_only, thresholds.in_one_annotation)
    if findings := _by_step(host, stalled, thresholds):
        return findings, stalled
    return _by_call(host, idle, host_only)


def _stalled_time(
    host: Host, idle: Intervals, host_only: Array, threshold: _Threshold
) -> Intervals:
    """Return the idle time that the host spends in its own code or loading, if that is habitual."""
    table, steps, loop = host.table, host.steps, host.loop
    if len(steps) < 2:
        return Intervals.empty()
    in_own_code = idle.select(idle.lengths >= LONG_GAP_US) - table.cover(host.framework)
    gaps = in_own_code.select(in_own_code.lengths >= LONG_GAP_US)
    in_loaders = table.cover(table.named(event_names.INPUT))
    loading = idle & (in_loaders | (table.cover(host_only) - _waiting(host)))
    if not _is_habitual(gaps | loading, steps, threshold):
        return Intervals.empty()
    landmarks = host.framework | (loop & table.is_op())
    return _recurring(table, steps, gaps, landmarks=landmarks) | loading


def _waiting(host: Host) -> Intervals:
    return host.table.cover(host.loop & host.table.of_kind(Kind.READ, Kind.WAIT))


def _by_call(host: Host, idle: Intervals, host_only: Array) -> tuple[list[Finding], Intervals]:
    """Find a loader, or other code that launches nothing, whose calls often stall the device."""
    table, steps = host.table, host.steps
    rows = np.union1d(table.rows_named(event_names.INPUT), host_only)
    rows = rows[~table.named(event_names.TORCH_OPTIMIZER)[rows]]
    if not len(rows):
        return [], Intervals.empty()
    idle -= host.compiling
    lost = idle.within(table.start[rows], table.end[rows])
    rows, lost = rows[lost >= _STALLED_CALL_US], lost[lost >= _STALLED_CALL_US]
    names = table.name[rows]

    suspects = []
    for code in np.argsort(-np.bincount(names, lost), kind="stable")[:_MOST_SUSPECTS].tolist():
        own = rows[names == code]
        share = LEAST_SHARE if host.loaders[own].any() else _SHARE_IF_NO_LOADER
        if recurs(lost[names == code], steps.period.sum(), share=share):
            suspects.append(_Suspect(table.names[code], idle & table.cover(own)))
    suspects = _innermost(suspects)
    findings = [_finding(steps, part, name, f"`{name}`") for name, part in suspects]
    return findings, functools.reduce(
        operator.or_, (s.stalled for s in suspects), Intervals.empty()
    )


def _is_habitual(stalled: Intervals, steps: Steps, threshold: _Threshold) -> bool:
    """Whether most steps stall, or every few steps stall for long."""
    lost = steps.covered_by(stalled)
    # With two steps the median is their mean, which one pause could raise. So both must stall.
    typical = min(np.median(lost), np.sort(lost)[-2])
    if typical >= threshold.least_us and steps.median_share(lost) >= threshold.share:
        return True

    long_stalls = np.count_nonzero(lost >= _PERIODIC_TIMES_LONGER * threshold.least_us)
    if long_stalls < max(_OFTEN_AT_LEAST, len(lost) / _OFTEN_ONE_IN):
        return False
    all_but_worst = np.argsort(lost)[:-2]
    limit = threshold.periodic_share * steps.period[all_but_worst].sum()
    return bool(lost[all_but_worst].sum() >= limit)


def _launching_nothing(host: Host) -> Array:
    """Return the rows of the annotations that at most make or copy tensors.

    Say that "load" calls `torch.tensor` for each of 100 samples. Those calls chop its 20 ms into
    gaps that are too short to count on their own, and yet all of it is loading.
    """
    table, loop = host.table, host.loop
    rows = np.flatnonzero(table.of_kind(Kind.ANNOTATION) & loop)
    rows = rows[table.duration(rows) >= LONG_GAP_US]
    if not len(rows):
        return rows
    start, end = table.start[rows], table.end[rows]

    syncs = table.of_kind(Kind.READ, Kind.WAIT)
    copies = table.named(event_names.COPY_TO_DEVICE)
    harmless = syncs | copies | table.inside(copies, among=loop)
    harmless |= table.named(event_names.HOST_WORK)
    launches = table.cover(host.framework & ~harmless).within(start, end) > 0
    in_ops = table.cover(loop & table.is_op()).within(start, end)
    computes = in_ops > _OPS_IN_A_LOADER * (end - start)
    host_only: Array = rows[~launches & ~computes]
    return host_only


def _recurring(table: EventTable, steps: Steps, gaps: Intervals, *, landmarks: Array) -> Intervals:
    """Keep the gaps that come at the same point in many steps, going by the event after them.

    A loader pauses before the same call in every step. A busy machine also pauses a program in most
    of its steps, but at a new point each time.
    """
    rows = table.by_start(np.flatnonzero(landmarks))
    following = np.searchsorted(table.start[rows], gaps.end)
    # The code of that event's name, plus one. 0 means that no event follows.
    point = np.append(table.name[rows] + 1, 0)[following]
    often = min(len(steps) // 2, max(_OFTEN_AT_LEAST, len(steps) // _OFTEN_ONE_IN))
    return gaps.select((np.bincount(point)[point] >= often) | (point == 0))


def _by_step(host: Host, stalled: Intervals, thresholds: _Thresholds) -> list[Finding]:
    """Say what the host does in the stalled time, as exactly as the annotations allow."""
    if not stalled:
        return []
    table, steps, loop = host.table, host.steps, host.loop
    threshold = thresholds.in_one_annotation
    annotations, loaders = table.of_kind(Kind.ANNOTATION), table.named(event_names.INPUT)

    # The program's own name for the code is the most useful, and then the framework's.
    for candidates in (annotations & loop & ~loaders, loaders):
        if suspects := _suspects(table, steps, stalled, candidates, threshold):
            return [_finding(steps, part, name, f"`{name}`") for name, part in suspects]

    if not _is_habitual(stalled, steps, thresholds.anywhere):
        return []
    # The loop may be waiting for a thread that prefetches.
    if suspects := _suspects(table, steps, stalled, annotations & ~loop, threshold):
        name, part = suspects[0]
        return [_finding(steps, part, name, f"host code while another thread is in `{name}`")]
    if (stalled & table.cover(annotations & loop)).total > stalled.total / 2:
        return [_finding(steps, stalled, None, "host code spread over several annotations")]
    return [_finding(steps, stalled, None, "host code outside any annotation")]


def _suspects(
    table: EventTable, steps: Steps, stalled: Intervals, candidates: Array, threshold: _Threshold
) -> list[_Suspect]:
    """Return the candidates' names that are a habitual stall on their own, costliest first."""
    rows = np.flatnonzero(candidates)
    names = table.name[rows]
    stalled_by_name = np.bincount(names, stalled.within(table.start[rows], table.end[rows]))
    suspects = []
    for code in np.argsort(-stalled_by_name, kind="stable")[:_MOST_SUSPECTS].tolist():
        part = stalled & table.cover(rows[names == code])
        if _is_habitual(part, steps, threshold):
            suspects.append(_Suspect(table.names[code], part))
    return _innermost(suspects)


def _innermost(suspects: list[_Suspect]) -> list[_Suspect]:
    """Of nested suspects, costliest first, keep the innermost that accounts for most of the time.

    If "input" stalls for 10 ms, and 9 of those are in "decode" inside it, the answer is "decode".
    """
    innermost = []
    for index, suspect in enumerate(suspects):
        most = _HELD_BY_INNER * suspect.stalled.total
        smaller = suspects[index + 1 :]
        if not any((suspect.stalled & other.stalled).total >= most for other in smaller):
            innermost.append(suspect)
    return innermost


def _finding(steps: Steps, stalled: Intervals, annotation: str | None, what: str) -> Finding:
    lost = steps.covered_by(stalled)
    affected = int(np.count_nonzero(lost >= _AFFECTED_SHARE * steps.period))
    share = float(lost.sum() / steps.period.sum())
    message = (
        f"compute waits on {what} in {affected} of {len(steps)} steps: "
        f"{time_text(lost.mean())} a step, {share:.0%} of the loop"
    )
    if not steps.names[0]:  # the trace has no steps
        message = f"compute waits on {what} for {time_text(lost.sum())}, {share:.0%} of the trace"
    advice = _ADVICE
    if annotation is None:
        advice = "Put the loop's parts in TraceContext to see which are slow. If one loads input: "
        advice += _ADVICE
    elif not (event_names.is_input_name(annotation) or re.match(event_names.INPUT, annotation)):
        advice = f"Do this less often, or off the loop's thread. If it loads input: {advice}"
    evidence = {"annotation": annotation, "steps_affected": affected, "share": share}
    return Finding("input_stall", message, advice, float(lost.sum()), evidence)
