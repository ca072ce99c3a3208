"""Explain a device that waits for the host, by `input_stall`, `host_sync` or `launch_bound`.

Each must hold for the median step, so a pause of the whole machine does not produce one.
"""

import numpy as np

from ..._model import event_names
from ..._model.columns import Array
from ..._model.intervals import Intervals
from ..._model.table import EventTable, Kind
from ..steps import DERIVED_LINE, Steps
from .finding import Finding
from .launches import find_launch_bound
from .stalls import find_input_stalls, stalled_time
from .syncs import find_host_syncs

# Syncs leave many short gaps too. Launches are reported beside them only at this many times their
# cost.
_LAUNCHES_OVER_SYNCS = 2


def explain_idle_time(table: EventTable, steps: Steps) -> list[Finding]:
    """Return the findings about the time in one loop's steps when no device runs an op."""
    if not table.devices:
        return []
    if not len(steps):
        return _explain_without_steps(table)
    loop = _loop_events(table, steps)
    idle = Intervals.union(steps.start, steps.until) - table.busy

    stalled = stalled_time(table, steps, loop, idle)
    stalls = find_input_stalls(table, steps, loop, stalled)
    syncs = find_host_syncs(table, steps, loop, explained=stalled if stalls else Intervals.empty())

    findings = [*stalls, *syncs]
    cost_of_syncs = sum(finding.cost_us for finding in syncs)
    for finding in find_launch_bound(table, steps, loop, idle):
        if finding.cost_us > _LAUNCHES_OVER_SYNCS * cost_of_syncs:
            findings.append(finding)
    return findings


def _loop_events(table: EventTable, steps: Steps) -> Array:
    """Return a mask of the events on the threads that drive the device."""
    if table.track_of(steps.rows[0]).thread == DERIVED_LINE:  # the steps are on no thread
        drivers = np.flatnonzero(table.of_kind(Kind.CALL, Kind.ANNOTATION))
    else:
        # On a GPU, torch runs the backward pass on a thread of its own.
        drivers = np.append(steps.rows, table.rows_named(event_names.TORCH_BACKWARD))
    return np.isin(table.track, np.unique(table.track[drivers]))


def _explain_without_steps(table: EventTable) -> list[Finding]:
    """Only many tiny launches can be told from a stretch of work that has no steps."""
    start, end = table.busy.start[:1], table.busy.end[-1:]
    whole = Steps(
        rows=np.zeros(1, int),
        names=[""],
        numbers=[0],
        start=start,
        end=end,
        until=end,
        inferred=True,
    )
    outside_pools = table.where_track(lambda track: not track.thread.startswith("tf_"))
    return find_launch_bound(table, whole, outside_pools, Intervals(start, end) - table.busy)
