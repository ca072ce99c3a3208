"""A diff for a terminal."""

from typing import Any

from .layout import Row, cell
from .terminal import join, notes, table, wrap
from .wording import bytes_text, flops_text, time_text

_TITLES = {"ops": "Op", "scopes": "Scope", "annotations": "Annotation"}
# What moves a step by less than one part in this many is not worth a line.
_WORTH_A_LINE_ONE_IN = 1000


def diff_text(diff: dict[str, Any], top: int) -> str:
    """Return the verdict, the totals, and at most `top` significant changes from each table."""
    sections = [wrap(_verdict(diff)), _changes("Per step", diff["totals"], left_out=0)]
    least_us = max(row["before_us"] for row in diff["totals"]) / _WORTH_A_LINE_ONE_IN
    if diff["work"]:
        sections.append(_work(diff["work"]["totals"]))
        rows = [row for row in diff["work"]["ops"] if abs(row["expected_us"]) > least_us]
        sections.append(_work_by_op(rows[:top], left_out=len(rows) - top))
    for key, title in _TITLES.items():
        rows = [row for row in diff[key] if row["significant"] and abs(row["change_us"]) > least_us]
        if rows[:top]:
            sections.append(_changes(title, rows[:top], left_out=len(rows) - top))
    # The first line has said why it is inconclusive.
    sections.append(notes([note for note in diff["warnings"] if not note.startswith("inconcl")]))
    return join(sections)


def _verdict(diff: dict[str, Any]) -> str:
    step, limit = diff["totals"][0], diff["fail_above"]
    change = f"step went from {time_text(step['before_us'])} to {time_text(step['after_us'])}"
    if mean := diff["mean_step"]:
        change = f"median {change}, and the mean from {time_text(mean['before_us'])} to "
        change += time_text(mean["after_us"])
    if diff["regression"]:
        culprits = [row["name"] for row in diff["totals"] if row["regression"]]
        for name, key in (("the mean step", "mean_step"), ("counted work", "work")):
            if diff[key] and diff[key]["regression"]:
                culprits.append(name)
        return f"Regression above {limit:g}% in {' and '.join(culprits)}: the {change}."

    if limit is None:
        if diff["verdict"] == "regression":
            return f"The {change}. That is a regression, which --fail-above would fail."
        return f"The {change}." + ("" if step["significant"] else " The medians are within noise.")
    if diff["doubts"]:
        doubts = "; ".join(diff["doubts"])
        return f"Inconclusive about a regression above {limit:g}%: {doubts}. The {change}."
    return f"No regression above {limit:g}%: the {change}."


def _changes(title: str, rows: list[Row], *, left_out: int) -> str:
    cells = []
    for row in rows:
        line = [cell(key, row[key]) for key in ("name", "before_us", "after_us", "change_us")]
        percent = "new" if row["change_percent"] is None else f"{row['change_percent']:+.0f}%"
        cells.append([*line, percent, cell("noise_us", row["noise_us"])])
    return table([title, "before", "after", "change", "%", "noise"], cells, left_out=left_out)


def _calls_text(count: float) -> str:
    return f"{count:,.1f}".removesuffix(".0")


def _work(rows: list[Row]) -> str:
    formats = {"calls": _calls_text, "FLOPs": flops_text, "bytes": bytes_text}
    cells = []
    for row in rows:
        before, after = map(formats[row["name"]], (row["before"], row["after"]))
        cells.append([row["name"], before, after, f"{row['change_percent']:+.0f}%"])
    return table(["Work per step", "before", "after", "%"], cells, left_out=0) if cells else ""


def _work_by_op(rows: list[Row], *, left_out: int) -> str:
    cells = []
    for row in rows:
        line = [row["name"], *(_calls_text(row[key]) for key in ("before_calls", "after_calls"))]
        for measure in ("flops", "bytes"):
            before, after = row[f"before_{measure}"], row[f"after_{measure}"]
            line.append(f"{after / before - 1:+.0%}" if before and after else "")
        cells.append([*line, cell("change_us", row["expected_us"])])
    header = ["Op whose work changed", "calls before", "after", "FLOPs", "bytes", "expected"]
    return table(header, cells, left_out=left_out) if cells else ""
