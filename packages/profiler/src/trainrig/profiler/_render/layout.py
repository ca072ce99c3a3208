"""The tables and loops of a summary, as both the terminal and the HTML page show them."""

import re
from typing import Any, NamedTuple

import numpy as np

from .wording import time_text

Row = dict[str, Any]


class Table(NamedTuple):
    """One table. Its first column is always the rows' "name", under the title."""

    key: str  # in the summary's JSON
    title: str
    columns: dict[str, str]  # the other columns' headings, and their keys in a row


_DEVICE_TIMES = {
    "busy": "busy_us",
    "idle": "idle_us",
    "compute": "compute_us",
    "communication": "communication_us",
    "overlap": "overlap_us",
}
_CALLS = {"calls": "count", "total": "total_us", "self": "self_us"}
_DIRECTIONS = {"total": "total_us", "forward": "forward_us", "backward": "backward_us"}
TABLES = (
    Table("devices", "Device", _DEVICE_TIMES),
    Table("ops", "Op", {**_CALLS, "scope": "scope"}),
    Table("annotations", "Annotation", _CALLS),
    Table("scopes", "Scope", _DIRECTIONS),
    Table("sources", "Source line", _DIRECTIONS),
)


def cell(key: str, value: Any) -> str:
    """Return the text for one field of a row.

    >>> cell("self_us", 1500), cell("count", 1500), cell("name", "%fusion.3 = f32[8] fusion(...)")
    ('1.5 ms', '1,500', 'fusion.3')
    """
    if key.endswith("_us"):
        return time_text(value) if value else "-"
    if key == "name":  # a TPU op's name is its whole line of HLO
        return re.sub(r"^%(\S+) = .*", r"\1", value, flags=re.S)
    if key == "count":
        return f"{value:,}"
    return str(value)


class Loop(NamedTuple):
    """The steps of one name in one trace, and a sentence about them."""

    sentence: str
    steps: list[Row]


def loops(summary: dict[str, Any]) -> list[Loop]:
    """Return each of a summary's loops."""
    steps_by_loop: dict[tuple[str, str], list[Row]] = {}
    for step in summary["steps"]:
        steps_by_loop.setdefault((step["trace"], step["name"]), []).append(step)
    found = []
    for (trace, name), steps in steps_by_loop.items():
        sentence = _describe(name, steps)
        if len(summary["traces"]) > 1:
            sentence = f"{trace}: {sentence}"
        found.append(Loop(sentence, steps))
    return found


def _describe(name: str, steps: list[Row]) -> str:
    times = [step["duration_us"] for step in steps]
    median = float(np.median(times))  # `statistics` would add to the time of every summary
    noun = "steps" if len(steps) > 1 else "step"
    relation = "inferred from" if steps[0]["inferred"] else "of"
    return (
        f"{len(steps)} {noun} {relation} `{name}`: median {time_text(median)}, "
        f"from {time_text(min(times))} to {time_text(max(times))}"
    )
