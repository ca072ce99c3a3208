"""The tables of a summary, as both the terminal and the HTML page show them."""

import re
import statistics
from typing import Any, NamedTuple

from ._finding import time_text


class Table(NamedTuple):
    key: str  # in the summary's JSON
    title: str
    columns: dict[str, str]  # heading: key


_DIRECTIONS = {"total": "total_us", "forward": "forward_us", "backward": "backward_us"}
_CALLS = {"calls": "count", "total": "total_us", "self": "self_us"}
TABLES = (
    Table(
        "devices",
        "Device",
        {
            "busy": "busy_us",
            "idle": "idle_us",
            "compute": "compute_us",
            "communication": "communication_us",
            "overlap": "overlap_us",
        },
    ),
    Table("ops", "Op", {**_CALLS, "scope": "scope"}),
    Table("annotations", "Annotation", _CALLS),
    Table("scopes", "Scope", _DIRECTIONS),
    Table("sources", "Source line", _DIRECTIONS),
)


def cell(key: str, value: Any) -> str:
    if key.endswith("_us"):
        return time_text(value) if value else "-"
    if key == "name":  # a TPU op's name is its whole line of HLO
        return re.sub(r"^%(\S+) = .*", r"\1", value, flags=re.S)
    return f"{value:,}" if key == "count" else str(value)


def loops(summary: dict[str, Any]) -> list[tuple[str, list[dict[str, Any]]]]:
    """Return a sentence about each loop, with its steps."""
    groups: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for step in summary["steps"]:
        groups.setdefault((step["trace"], step["name"]), []).append(step)
    described = []
    for (trace, name), steps in groups.items():
        times = [step["duration_us"] for step in steps]
        sentence = (
            f"{trace + ': ' if len(summary['traces']) > 1 else ''}"
            f"{len(steps)} step{'s' * (len(steps) > 1)} "
            f"{'inferred from' if steps[0]['inferred'] else 'of'} `{name}`: "
            f"median {time_text(statistics.median(times))}, "
            f"from {time_text(min(times))} to {time_text(max(times))}"
        )
        described.append((sentence, steps))
    return described
