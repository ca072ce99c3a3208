"""Findings about a distributed job: `exposed_communication` and `straggler`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._model.columns import Array
from ..._model.table import EventTable, Kind
from ..._render.wording import time_text
from ..steps import Steps
from .finding import Finding

# The share of a device's time in which it may communicate with no compute under way.
_EXPOSED_SHARE = 0.1

# A straggler's median step is this many times the other ranks'.
_STRAGGLER_RATIO = 1.2
# To rule out noise, its faster steps must also be this many times their slower ones.
_BEYOND_SPREAD_RATIO = 1.1
_FASTER_QUANTILE = 0.25
_SLOWER_QUANTILE = 0.75

_EXPOSED_ADVICE = (
    "Overlap it with compute (gradient buckets, prefetched gathers), or send less (gradient "
    "accumulation, bf16). A slower rank looks the same: summarise all ranks together."
)
_STRAGGLER_ADVICE = (
    "Every rank waits for the slowest. Compare its trace with another rank's (diff), "
    "and check its share of the data, its input pipeline and its hardware."
)


class Rank(NamedTuple):
    """One process of a job, with the steps of its main loop."""

    label: str
    table: EventTable
    steps: Steps


def _exposed_us(device: dict[str, Any]) -> float:
    return float(device["communication_us"] - device["overlap_us"])


def find_exposed_communication(devices: list[dict[str, Any]]) -> list[Finding]:
    """Return one finding for all the rows of the devices table, which names the worst."""
    affected = [row for row in devices if _exposed_us(row) > _EXPOSED_SHARE * row["span_us"]]
    if not affected:
        return []
    worst = max(affected, key=_exposed_us)
    share = _exposed_us(worst) / worst["span_us"]
    hidden = worst["overlap_us"] / worst["communication_us"]
    message = (
        f"{worst['name']} spends {share:.0%} of its time communicating with no compute under way; "
        f"compute hides {hidden:.0%} of its communication"
    )
    if len(affected) > 1:
        message += f" ({len(affected)} devices are affected)"
    evidence = {"devices": [device["name"] for device in affected], "share": share}
    return [
        Finding("exposed_communication", message, _EXPOSED_ADVICE, _exposed_us(worst), evidence)
    ]


def find_stragglers(ranks: Sequence[Rank]) -> list[Finding]:
    """In a synchronous job all ranks' steps take equally long, so compare their own work.

    Say that each step takes 15 ms. Rank 2 computes for 14 ms and all-reduces for 1. The others
    compute for 10 ms, and then sit in the all-reduce for 5, waiting for rank 2.
    """
    with_steps = [rank for rank in ranks if len(rank.steps)]
    if len(with_steps) < 2:
        return []
    own_times = list(map(_own_time, with_steps))
    medians = np.array(list(map(np.median, own_times)))
    slower_steps = np.array([np.quantile(times, _SLOWER_QUANTILE) for times in own_times])

    findings = []
    for index, (rank, times) in enumerate(zip(with_steps, own_times, strict=True)):
        own = float(medians[index])
        others = float(np.median(np.delete(medians, index)))
        others_when_slow = np.median(np.delete(slower_steps, index))
        is_slower = own > _STRAGGLER_RATIO * others > 0
        is_steady = np.quantile(times, _FASTER_QUANTILE) > _BEYOND_SPREAD_RATIO * others_when_slow
        if is_slower and is_steady:
            findings.append(_straggler(rank, own, others))
    return findings


def _own_time(rank: Rank) -> Array:
    """Return each step's time less that spent only communicating, which includes waiting."""
    table = rank.table
    communicating = table.cover(table.of_kind(Kind.COMMUNICATION))
    computing = table.cover(table.of_kind(Kind.COMPUTE))
    own: Array = rank.steps.period - rank.steps.covered_by(communicating - computing)
    return own


def _straggler(rank: Rank, own_us: float, others_us: float) -> Finding:
    message = (
        f"{rank.label} works for {time_text(own_us)} a step outside communication, "
        f"{own_us / others_us:.1f}x the {time_text(others_us)} of the other ranks"
    )
    evidence = {"rank": rank.label, "own_us": own_us, "others_us": others_us}
    cost_us = (own_us - others_us) * len(rank.steps)
    return Finding("straggler", message, _STRAGGLER_ADVICE, cost_us, evidence)
