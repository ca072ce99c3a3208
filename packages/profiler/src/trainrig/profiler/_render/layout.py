"""The tables and sentences of a summary, as both the terminal and the HTML page show them."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .wording import bytes_text, flops_text, percent_text, time_text

Row = dict[str, Any]

_MOST_LOOPS = 16
# A cause is left out if neither its time nor its gain reaches this share of the step, and so is a
# pool of memory that is this small beside the largest.
_SHOWN_SHARE = 0.0005
# From this share of the mean step, a gain or the excess of a few long steps is put in words.
_NOTABLE_SHARE = 0.15
_LONG_OVER_MEDIAN = 2
_MOST_LONG_STEPS = 5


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
_SPEED = {"FLOPs": "flops", "speed": "flops_per_second", "of peak": "share_of_peak"}
TABLES = (
    Table("devices", "Device", _DEVICE_TIMES),
    Table("modules", "Module", {**_DIRECTIONS, "self": "self_us"}),
    Table("framework_ops", "Framework op", {**_CALLS, **_SPEED}),
    Table("ops", "Op", {**_CALLS, "scope": "scope"}),
    Table("annotations", "Annotation", _CALLS),
    Table("scopes", "Scope", _DIRECTIONS),
    Table("sources", "Source line", _DIRECTIONS),
)
BUDGET = Table(
    "budget",
    "Cause",
    {
        "time": "time_us",
        "share": "share",
        "step without it": "step_us",
        "gain": "gain_share",
        "mostly in": "annotation",
    },
)
HOLDERS = Table("holders", "Held by", {"size": "bytes", "op": "op"})
# The columns that are left out if no row has a value for them.
_OPTIONAL = (*_SPEED.values(), "step_us", "gain_share", "annotation")


def filled(table: Table, rows: list[Row]) -> Table:
    """Return a table without the optional columns that these rows leave empty."""
    columns = {}
    for heading, key in table.columns.items():
        if key not in _OPTIONAL or any(row[key] for row in rows):
            columns[heading] = key
    return table._replace(columns=columns)


def tables(summary: dict[str, Any]) -> list[Table]:
    """Return the tables that have something to say."""
    # On a CPU, torch's ops are the device's own, so the two tables differ only in their FLOPs.
    own_ops = {row["name"] for row in summary["ops"]} | {"(no op)"}
    adds_to_ops = any(
        row["flops"] or row["name"] not in own_ops for row in summary["framework_ops"]
    )
    shown = [table for table in TABLES if adds_to_ops or table.key != "framework_ops"]
    return [filled(table, summary[table.key]) for table in shown if summary[table.key]]


def cell(key: str, value: Any) -> str:
    """Return the text for one field of a row.

    >>> cell("self_us", 1500), cell("count", 1500), cell("name", "%fusion.3 = f32[8] fusion(...)")
    ('1.5 ms', '1,500', 'fusion.3')
    """
    if key.endswith("_us"):
        return time_text(value) if value else "-"
    if key == "name":  # a TPU op's name is its whole line of HLO
        return re.sub(r"^%(\S+) = .*", r"\1", value, flags=re.S)
    if key not in _WRITERS:
        return str(value)
    return _WRITERS[key](value) if value else "-"


_WRITERS: dict[str, Callable[[float], str]] = {
    "count": "{:,}".format,
    "bytes": bytes_text,
    "flops": flops_text,
    "flops_per_second": lambda speed: f"{flops_text(speed)}/s",
    **dict.fromkeys(("share", "gain_share", "share_of_peak"), percent_text),
}


def budget_rows(summary: dict[str, Any]) -> list[Row]:
    """Join the budget and the what-ifs, largest cause first, without the negligible ones."""
    step_us = sum(row["us"] for row in summary["budget"])
    what_if = {row["cause"]: row for row in summary["what_if"]}
    rows = []
    for row in sorted(summary["budget"], key=lambda row: -row["us"]):
        without = what_if.get(row["cause"], {"step_us": 0.0, "gain_us": 0.0})
        if max(row["us"], without["gain_us"]) <= _SHOWN_SHARE * step_us:
            continue
        gain_share = without["gain_us"] / step_us
        shown = {
            "name": row["cause"],
            "time_us": row["us"],
            "share": row["share"],
            "step_us": without["step_us"],
            "gain_share": gain_share if gain_share > _SHOWN_SHARE else 0.0,
            "annotation": row["annotation"] or "",
        }
        rows.append(shown)
    return rows


def budget_sentence(summary: dict[str, Any]) -> str:
    """Say what the budget adds up to."""
    step = time_text(sum(row["us"] for row in summary["budget"]))
    last = summary["rank_budgets"][-1]  # the budget is that of the last job
    if not last["loop"]:
        sentence = f"Budget of the whole trace, which has no steps: {step}"
    elif last["steps"] == 1:
        sentence = f"Budget of the only step: {step}"
    else:
        sentence = f"Budget of the mean step: {step}, over {last['steps']:,} steps"
    if not summary["what_if"]:
        return f"{sentence}. It shows only the host, since the trace has no ops."
    return sentence


def long_steps_sentence(summary: dict[str, Any]) -> str:
    """Say so if a few steps, such as those with an evaluation, make much of the mean. Else ""."""
    trace = summary["rank_budgets"][-1]["trace"]
    steps = [step for step in summary["step_budgets"] if step["trace"] == trace]
    times = np.array([step["step_us"] for step in steps])
    is_long = times > _LONG_OVER_MEDIAN * np.median(times)
    others_us = times[~is_long].mean()
    if others_us >= (1 - _NOTABLE_SHARE) * times.mean():
        return ""
    numbers = [str(steps[index]["number"]) for index in np.flatnonzero(is_long)]
    which = f"step {numbers[0]}" if len(numbers) == 1 else f"steps {', '.join(numbers)}"
    if len(numbers) > _MOST_LONG_STEPS:
        which = f"its {len(numbers):,} longest steps"
    return (
        f"Without {which}, the mean is {time_text(others_us)}. A step lasts until the next, so it "
        "holds any evaluation, checkpoint or compilation in between."
    )


def no_findings(summary: dict[str, Any]) -> str:
    """An all-clear covers only what was checked, and does not hide a large gain."""
    if not summary["what_if"]:
        return "No findings, since the trace has no ops to judge by. See the notes."
    sentence = "No findings."
    overheads = [row for row in budget_rows(summary) if row["name"] != "compute"]
    largest = max(overheads, key=lambda row: row["gain_share"], default=None)
    if largest is not None and largest["gain_share"] >= _NOTABLE_SHARE:
        sentence = (
            f"No findings of a known pattern, but the step would be "
            f"{percent_text(largest['gain_share'])} shorter without `{largest['name']}`."
        )
    if summary["warnings"]:
        sentence += " The notes say what that does not cover."
    if not summary["memory"]:
        sentence += " Memory was not recorded, so a leak would not show."
    return sentence


def largest_pools(summary: dict[str, Any], most: int) -> list[Row]:
    """Return the rows of the memory table with the highest peaks, and any that ran out."""
    pools = sorted(summary["memory"], key=lambda pool: -pool["peak_bytes"])
    least = _SHOWN_SHARE * pools[0]["peak_bytes"] if pools else 0
    return [pool for pool in pools if pool["peak_bytes"] >= least or pool["out_of_memory"]][:most]


def memory_sentence(pool: Row) -> str:
    """Say what a row of the memory table holds."""
    sentence = f"Memory on {pool['name']}: a peak of {bytes_text(pool['peak_bytes'])}"
    if pool["peak_step"] is not None:
        sentence += f" in step {pool['peak_step']}"
    if pool["counted_from_start"]:
        sentence += ", of what was allocated or released during the trace"
    growth = pool["growth_bytes_per_step"]
    if growth is None:
        return f"{sentence}; too few steps to tell whether it grows"
    if not growth:
        return f"{sentence}; it does not grow"
    return (
        f"{sentence}; it {'grows' if growth > 0 else 'falls'} by {bytes_text(abs(growth))} a step"
    )


def flops_sentences(summary: dict[str, Any]) -> list[str]:
    """Say for each trace how much arithmetic a step does, and how fast."""
    sentences = []
    for row in summary["flops"][:_MOST_LOOPS]:
        bound = "at least " if row["uncounted"] else ""
        sentence = f"FLOPs: {bound}{cell('flops', row['flops_per_step'])}"
        sentence += f" a step on each device, {cell('flops_per_second', row['flops_per_second'])}"
        if row["share_of_peak"]:
            sentence += f", {percent_text(row['share_of_peak'])} of the peak"
        if row["uncounted"]:
            sentence += ". Not counted: " + ", ".join(f"`{name}`" for name in row["uncounted"])
        sentences.append(f"{row['trace']}: {sentence}" if len(summary["traces"]) > 1 else sentence)
    return sentences


class Loop(NamedTuple):
    """The steps of one name in one trace, and a sentence about them."""

    sentence: str
    steps: list[Row]


def loops(summary: dict[str, Any]) -> tuple[list[Loop], int]:
    """Return a summary's first loops, and the number of the others."""
    steps_by_loop: dict[tuple[str, str], list[Row]] = {}
    for step in summary["steps"]:
        steps_by_loop.setdefault((step["trace"], step["name"]), []).append(step)
    found = []
    for (trace, name), steps in list(steps_by_loop.items())[:_MOST_LOOPS]:
        sentence = _describe(name, steps)
        if len(summary["traces"]) > 1:
            sentence = f"{trace}: {sentence}"
        found.append(Loop(sentence, steps))
    return found, len(steps_by_loop) - len(found)


def _describe(name: str, steps: list[Row]) -> str:
    times = [step["duration_us"] for step in steps]
    median = float(np.median(times))  # `statistics` would add to the time of every summary
    noun = "steps" if len(steps) > 1 else "step"
    relation = "inferred from" if steps[0]["inferred"] else "of"
    return (
        f"{len(steps)} {noun} {relation} `{name}`: median {time_text(median)}, "
        f"from {time_text(min(times))} to {time_text(max(times))}"
    )
