"""Say what a summary could not see or explain, so that no findings is not taken for health."""

from .._render.wording import percent_text, time_text
from .budget.causes import Rank
from .findings import truncation
from .findings.finding import Finding
from .host import Host
from .tables import Row

NO_OPS = "no ops were recorded, so stalls were not looked for, and a budget shows only the host"

# Threads that wait for a core for this share of the time that they run have unreliable times.
_BUSY_MACHINE = 0.25

# From this share of an accelerator's step, a cause should have one of its findings.
_NOTABLE_SHARE = 0.15
_HOST_FINDINGS = ("input_stall", "host_sync", "launch_bound")
_FINDINGS_BY_CAUSE = {
    "communication": ("exposed_communication",),
    "waiting_for_ranks": ("straggler",),
    "copies": (),
    "compile": ("recompile",),
    **dict.fromkeys(("input", "launch", "host_sync", "other_host"), _HOST_FINDINGS),
}

# It needs explaining if compute takes this share of a step, and its gain is this part of its time.
_MOSTLY_COMPUTE = 0.5
_LITTLE_GAIN = 0.25


def of_trace(host: Host) -> list[str]:
    """Return the limits of one trace."""
    if not host.table.devices:
        return [NO_OPS]
    notes = []
    if len(host.steps) < 2:
        notes.append(
            "fewer than two steps, so a stall could be missed; mark each step with StepTraceContext"
        )
    if host.runs_ahead and not host.steps.inferred:
        notes.append(
            "the host runs ahead of the device, so a step's span shows only its dispatch, "
            f"{time_text(host.spans.duration.mean())} on average; the budget follows the device, "
            f"which takes {time_text(host.steps.period.mean())} a step"
        )
    if (waited := host.table.columns.cpu_wait or 0) > _BUSY_MACHINE:
        notes.append(
            f"the machine was busy: threads waited for a core for {percent_text(waited)} of the "
            "time that they ran, which lengthens whatever they were doing"
        )
    return notes


def of_job(job: list[Rank]) -> list[str]:
    """Return a note if some of a job's ranks are missing."""
    world_size = job[0].host.table.columns.world_size or 0
    present = len({rank.trace for rank in job})
    if present >= world_size or (present == 1 and not any(rank.communication for rank in job)):
        return []
    return [
        f"only {present} of the job's {world_size} ranks can be seen, so waiting for any other "
        "counts as `communication`; summarise all ranks together"
    ]


def unexplained(budget: list[Row], findings: list[Finding]) -> list[str]:
    """Return a note for each large cause, other than compute, that no finding is about."""
    kinds = {finding.kind for finding in findings}
    if truncation.KIND in kinds:  # the missing events would explain any of them
        return []
    notes = []
    for row in budget:
        expected = _FINDINGS_BY_CAUSE.get(row["cause"])
        if expected is not None and row["share"] >= _NOTABLE_SHARE and kinds.isdisjoint(expected):
            notes.append(
                f"`{row['cause']}` takes {percent_text(row['share'])} of the mean step, in a "
                "pattern that no finding covers; the budget says what it would gain to remove it"
            )
    return notes


def hidden_host(budget: list[Row], what_if: list[Row]) -> list[str]:
    """Return a note if the device mostly computes, and yet a faster one would gain little."""
    compute = next((row for row in budget if row["cause"] == "compute"), None)
    gain_us = next((row["gain_us"] for row in what_if if row["cause"] == "compute"), None)
    if compute is None or gain_us is None:
        return []
    if compute["share"] < _MOSTLY_COMPUTE or gain_us > _LITTLE_GAIN * compute["us"]:
        return []
    return [
        f"`compute` takes {percent_text(compute['share'])} of the mean step and gains little, "
        "since the host or a transfer seems busy for as long; if the host really waits for the "
        "device, in a call that is not known as a wait, the gain is larger"
    ]
