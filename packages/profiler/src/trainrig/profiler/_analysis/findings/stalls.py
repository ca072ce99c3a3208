"""Finding `input_stall`: no device runs while the host is in its own code or in a data loader."""

from typing import NamedTuple

import numpy as np

from ..._model import event_names
from ..._model.columns import Array
from ..._model.intervals import Intervals
from ..._model.table import EventTable, Kind
from ..._render.wording import time_text
from ..steps import Steps
from .finding import Finding
from .launches import LONG_GAP_US


class _Threshold(NamedTuple):
    """What the median step must lose: both this share of its time, and this much."""

    share: float
    least_us: float


_IN_ONE_ANNOTATION = _Threshold(share=0.25, least_us=1000)
_ANYWHERE = _Threshold(share=0.35, least_us=2000)

# A loader with workers stalls only every few steps. That counts if those stalls are this many times
# the threshold, come often, and take this share of the loop without the two worst steps.
_PERIODIC_TIMES_LONGER = 10
_PERIODIC_SHARE = 0.4
# "Often" is in one step of ten, and in four at least.
_OFTEN_ONE_IN = 10
_OFTEN_AT_LEAST = 4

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


def stalled_time(table: EventTable, steps: Steps, loop: Array, idle: Intervals) -> Intervals:
    """Return the idle time that the host spends in its own code or loading, if that is habitual."""
    if len(steps) < 2:
        return Intervals.empty()
    framework = table.of_kind(Kind.RUNTIME, Kind.CALL, Kind.COMPILE, Kind.READ, Kind.WAIT)
    in_own_code = idle - table.cover(loop & framework)
    gaps = in_own_code.select(in_own_code.lengths >= LONG_GAP_US)
    in_loaders = table.cover(table.named(event_names.INPUT))
    loading = idle & (in_loaders | _preparing_tensors(table, loop, framework))
    if not _is_habitual(gaps | loading, steps, _IN_ONE_ANNOTATION):
        return Intervals.empty()
    return _recurring(table, steps, gaps, landmarks=loop & (framework | table.is_op())) | loading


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
    return bool(lost[all_but_worst].sum() >= _PERIODIC_SHARE * steps.period[all_but_worst].sum())


def _preparing_tensors(table: EventTable, loop: Array, framework: Array) -> Intervals:
    """Return the time in annotations that launch nothing, and only make or copy tensors.

    Say that "load" calls `torch.tensor` for each of 100 samples. Those calls chop its 20 ms into
    gaps that are too short to count on their own, and yet all of it is loading.
    """
    rows = np.flatnonzero(table.of_kind(Kind.ANNOTATION) & loop)
    rows = rows[table.duration(rows) >= LONG_GAP_US]
    if not len(rows):
        return Intervals.empty()
    start, end = table.start[rows], table.end[rows]

    syncs = table.of_kind(Kind.READ, Kind.WAIT)
    copies = table.named(event_names.COPY_TO_DEVICE)
    harmless = syncs | copies | table.inside(copies, among=loop)
    harmless |= table.named(event_names.HOST_WORK)
    launches = table.cover(loop & framework & ~harmless).within(start, end) > 0
    in_ops = table.cover(loop & table.is_op()).within(start, end)
    computes = in_ops > _OPS_IN_A_LOADER * (end - start)
    return table.cover(rows[~launches & ~computes]) - table.cover(loop & syncs)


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


def find_input_stalls(
    table: EventTable, steps: Steps, loop: Array, stalled: Intervals
) -> list[Finding]:
    """Say what the host does in the `stalled_time`, as exactly as the annotations allow."""
    if not len(stalled.start):
        return []
    annotations, loaders = table.of_kind(Kind.ANNOTATION), table.named(event_names.INPUT)

    # The program's own name for the code is the most useful, and then the framework's.
    for candidates in (annotations & loop & ~loaders, loaders):
        if suspects := _suspects(table, steps, stalled, candidates):
            return [_finding(steps, part, name, f"`{name}`") for name, part in suspects]

    if not _is_habitual(stalled, steps, _ANYWHERE):
        return []
    # The loop may be waiting for a thread that prefetches.
    if suspects := _suspects(table, steps, stalled, annotations & ~loop):
        name, part = suspects[0]
        return [_finding(steps, part, name, f"host code while another thread is in `{name}`")]
    if (stalled & table.cover(annotations & loop)).total > stalled.total / 2:
        return [_finding(steps, stalled, None, "host code spread over several annotations")]
    return [_finding(steps, stalled, None, "host code outside any annotation")]


def _suspects(
    table: EventTable, steps: Steps, stalled: Intervals, candidates: Array
) -> list[_Suspect]:
    """Return the candidates' names that are a habitual stall on their own, costliest first.

    Of nested ones, only the innermost that accounts for most of the time is kept. If "input" stalls
    for 10 ms, and 9 of those are in "decode" inside it, the answer is "decode".
    """
    rows = np.flatnonzero(candidates)
    names = table.name[rows]
    stalled_by_name = np.bincount(names, stalled.within(table.start[rows], table.end[rows]))
    suspects = []
    for code in np.argsort(-stalled_by_name, kind="stable")[:_MOST_SUSPECTS].tolist():
        part = stalled & table.cover(rows[names == code])
        if _is_habitual(part, steps, _IN_ONE_ANNOTATION):
            suspects.append(_Suspect(table.names[code], part))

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
    advice = _ADVICE
    if annotation is None:
        advice = f"Put the loop's parts in TraceContext to see which are slow. {advice}"
    evidence = {"annotation": annotation, "steps_affected": affected, "share": share}
    return Finding("input_stall", message, advice, float(lost.sum()), evidence)
