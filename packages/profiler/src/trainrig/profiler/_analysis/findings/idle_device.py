"""Explain a device that waits for the host, by `input_stall`, `host_sync` or `launch_bound`.

Each must hold for the median step, or come again and again, so that a pause of the whole machine
does not produce one.
"""

from ..._model.intervals import Intervals
from ..host import Host
from .finding import Finding
from .launches import find_launch_bound
from .stalls import find_input_stalls
from .syncs import find_host_syncs

# Syncs leave many short gaps too. Launches are reported beside them only at this many times their
# cost.
_LAUNCHES_OVER_SYNCS = 2


def explain_idle_time(host: Host) -> list[Finding]:
    """Return the findings about the time in one loop's steps when no device runs an op."""
    if not host.table.devices:
        return []
    idle = host.steps.window - host.table.busy
    stalls, stalled = find_input_stalls(host, idle)
    syncs = []
    if host.has_steps:
        syncs = find_host_syncs(host, explained=stalled if stalls else Intervals.empty())

    findings = [*stalls, *syncs]
    cost_of_syncs = sum(finding.cost_us for finding in syncs)
    for finding in find_launch_bound(host, idle):
        if finding.cost_us > _LAUNCHES_OVER_SYNCS * cost_of_syncs:
            findings.append(finding)
    return findings
