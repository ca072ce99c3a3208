"""How devices spend their time, and the findings `exposed_communication` and `straggler`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ._finding import Finding, time_text
from ._raw import Array
from ._steps import Steps
from ._trace import Kind, Trace


def device_rows(trace: Trace) -> list[dict[str, Any]]:
    """Return each device's times between the start of its first op and the end of its last."""
    table = []
    for index, name in enumerate(trace._devices):
        rows = np.flatnonzero(trace._device == index)
        busy = trace._cover(rows)
        compute = trace._cover(rows[trace._kind[rows] == Kind.COMPUTE])
        communication = trace._cover(rows[trace._kind[rows] == Kind.COMMUNICATION])
        span = float(busy.end[-1] - busy.start[0])
        table.append(
            {
                "name": name,
                "events": len(rows),
                "span_us": span,
                "busy_us": busy.total,
                "idle_us": max(span - busy.total, 0.0),
                "compute_us": compute.total,
                "communication_us": communication.total,
                "overlap_us": float(compute.within(communication.start, communication.end).sum()),
            }
        )
    return table


def find_exposed_communication(devices: list[dict[str, Any]]) -> list[Finding]:
    def exposed(device: dict[str, Any]) -> float:
        return float(device["communication_us"] - device["overlap_us"])

    affected = [device for device in devices if exposed(device) > 0.1 * device["span_us"]]
    if not affected:
        return []
    worst = max(affected, key=exposed)
    share = exposed(worst) / worst["span_us"]
    message = (
        f"{worst['name']} spends {share:.0%} of its time communicating with no compute under way; "
        f"compute hides {worst['overlap_us'] / worst['communication_us']:.0%} of its communication"
    )
    if len(affected) > 1:
        message += f" ({len(affected)} devices are affected)"
    advice = (
        "Overlap it with compute (gradient buckets, prefetched gathers), or send less (gradient "
        "accumulation, bf16). A slower rank looks the same: summarise all ranks together."
    )
    evidence = {"devices": [device["name"] for device in affected], "share": share}
    return [Finding("exposed_communication", message, advice, exposed(worst), evidence)]


def _own_time(trace: Trace, steps: Steps) -> Array:
    """Return each step's time less that spent only communicating, which includes waiting."""
    communication = trace._cover(trace._of(Kind.COMMUNICATION))
    waiting = communication - trace._cover(trace._of(Kind.COMPUTE))
    own: Array = steps.period - waiting.within(steps.start, steps.until)
    return own


def find_stragglers(ranks: Sequence[tuple[str, Trace, Steps]]) -> list[Finding]:
    """In a synchronous job all ranks' steps take equally long, so compare their own work."""
    own = {label: _own_time(trace, steps) for label, trace, steps in ranks if len(steps)}
    findings = []
    for label, times in own.items():
        if not (others := [other for name, other in own.items() if name != label]):
            break
        usual = float(np.median([np.median(other) for other in others]))
        slow_end = np.median([np.quantile(other, 0.75) for other in others])
        median = float(np.median(times))
        if median > 1.2 * usual > 0 and np.quantile(times, 0.25) > 1.1 * slow_end:
            message = (
                f"{label} works for {time_text(median)} a step outside communication, "
                f"{median / usual:.1f}x the {time_text(usual)} of the other ranks"
            )
            advice = (
                "Every rank waits for the slowest. Compare its trace with another rank's (diff), "
                "and check its share of the data, its input pipeline and its hardware."
            )
            evidence = {"rank": label, "own_us": median, "others_us": usual}
            cost = (median - usual) * len(times)
            findings.append(Finding("straggler", message, advice, cost, evidence))
    return findings
