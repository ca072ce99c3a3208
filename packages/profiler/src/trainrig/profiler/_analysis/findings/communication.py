"""Findings about a distributed job: `exposed_communication` and `straggler`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..._model.columns import Array
from ..._model.table import Kind
from ..._render.wording import time_text
from ..host import Host
from ..steps import common_steps
from .finding import Finding
from .intermittent import recurs

# The share of a device's time in which it may communicate with no compute under way.
_EXPOSED_SHARE = 0.1

# A straggler's median step is this many times the other ranks'.
_STRAGGLER_RATIO = 1.2
# To rule out noise, its faster steps must also be this many times their slower ones.
_BEYOND_SPREAD_RATIO = 1.1
_FASTER_QUANTILE = 0.25
_SLOWER_QUANTILE = 0.75
# A rank that is slow only in some steps must lose this many times as much as the typical rank does.
_TIMES_OTHERS_EXCESS = 3
# Of its slow steps, those that lose under this share of their mean are only noise.
_SHARE_OF_MEAN_EXCESS = 0.1

_EXPOSED_ADVICE = (
    "Overlap it with compute (gradient buckets, prefetched gathers), or send less (gradient "
    "accumulation, bf16). A slower rank looks the same: summarise all ranks together."
)
_STRAGGLER_ADVICE = (
    "Every rank waits for the slowest. Compare its trace with another rank's (diff), "
    "and check its share of the data, its input pipeline and its hardware."
)


def find_exposed_communication(
    devices: list[dict[str, Any]], waiting_us: Mapping[str, float]
) -> list[Finding]:
    """Return one finding for all the rows of the devices table, which names the worst.

    `waiting_us` is each device's wait for slower ranks, which no faster network would shorten.
    """

    def exposed_us(device: dict[str, Any]) -> float:
        alone_us = device["communication_us"] - device["overlap_us"]
        return float(alone_us - waiting_us.get(device["name"], 0))

    affected = [row for row in devices if exposed_us(row) > _EXPOSED_SHARE * row["span_us"]]
    if not affected:
        return []
    worst = max(affected, key=exposed_us)
    share = exposed_us(worst) / worst["span_us"]
    hidden = worst["overlap_us"] / (worst["overlap_us"] + exposed_us(worst))
    message = (
        f"{worst['name']} spends {share:.0%} of its time communicating with no compute under way; "
        f"compute hides {hidden:.0%} of its communication"
    )
    if len(affected) > 1:
        message += f" ({len(affected)} devices are affected)"
    evidence = {"devices": [device["name"] for device in affected], "share": share}
    return [Finding("exposed_communication", message, _EXPOSED_ADVICE, exposed_us(worst), evidence)]


def find_stragglers(ranks: Mapping[str, Host]) -> list[Finding]:
    """In a synchronous job all ranks' steps take equally long, so compare their own work.

    Say that each step takes 15 ms. Rank 2 computes for 14 ms and all-reduces for 1. The others
    compute for 10 ms, and then sit in the all-reduce for 5, waiting for rank 2.
    """
    hosts = {label: host for label, host in ranks.items() if host.has_steps}
    if len(hosts) < 2:
        return []
    own_times = {label: _own_time(host) for label, host in hosts.items()}
    findings = _always_slow(own_times)
    shared = common_steps([host.steps for host in hosts.values()])
    if shared is None:
        return findings
    aligned = np.array([own[kept] for own, kept in zip(own_times.values(), shared, strict=True)])
    named = {finding.evidence["rank"] for finding in findings}
    at_times = _slow_at_times(list(hosts), aligned)
    return findings + [finding for finding in at_times if finding.evidence["rank"] not in named]


def _always_slow(times_by_rank: dict[str, Array]) -> list[Finding]:
    own_times = list(times_by_rank.values())
    medians = np.array(list(map(np.median, own_times)))
    slower_steps = np.array([np.quantile(times, _SLOWER_QUANTILE) for times in own_times])

    findings = []
    for index, (label, times) in enumerate(times_by_rank.items()):
        own = float(medians[index])
        others = float(np.median(np.delete(medians, index)))
        others_when_slow = np.median(np.delete(slower_steps, index))
        is_slower = own > _STRAGGLER_RATIO * others > 0
        is_steady = np.quantile(times, _FASTER_QUANTILE) > _BEYOND_SPREAD_RATIO * others_when_slow
        if is_slower and is_steady:
            findings.append(_straggler(label, own, others, len(times), "a step"))
    return findings


def _slow_at_times(labels: list[str], own: Array) -> list[Finding]:
    """`own` has each rank's time in each step. Compare a rank with the others in the same step."""
    typical = np.quantile(own, 0.5, axis=0, method="lower")
    is_slow = (own > _STRAGGLER_RATIO * typical) & (typical > 0)
    excess = np.where(is_slow, own - typical, 0)
    loop_us = own.max(axis=0).sum()
    # Noise makes every rank the slowest now and then.
    usual_excess = np.quantile(excess.sum(axis=1), 0.5, method="lower")

    findings = []
    for label, times, lost in zip(labels, own, excess, strict=True):
        losses = lost[lost > 0]
        if recurs(losses, loop_us) and lost.sum() > _TIMES_OTHERS_EXCESS * usual_excess:
            slow = lost > _SHARE_OF_MEAN_EXCESS * losses.mean()
            when = f"in {slow.sum()} of {len(slow)} steps"
            own_us, others_us = float(times[slow].mean()), float(typical[slow].mean())
            findings.append(_straggler(label, own_us, others_us, int(slow.sum()), when))
    return findings


def _own_time(host: Host) -> Array:
    """Return each step's time less that spent only communicating, which includes waiting."""
    table = host.table
    communicating = table.cover(table.of_kind(Kind.COMMUNICATION))
    computing = table.cover(table.of_kind(Kind.COMPUTE))
    own: Array = host.steps.period - host.steps.covered_by(communicating - computing)
    return own


def _straggler(label: str, own_us: float, others_us: float, steps: int, when: str) -> Finding:
    message = (
        f"{label} works for {time_text(own_us)} {when} outside communication, "
        f"{own_us / others_us:.1f}x the {time_text(others_us)} of the other ranks"
    )
    evidence = {"rank": label, "own_us": own_us, "others_us": others_us, "steps_affected": steps}
    return Finding("straggler", message, _STRAGGLER_ADVICE, (own_us - others_us) * steps, evidence)
