"""Summaries and diffs for a terminal: sections of text, with a blank line between them."""

import textwrap
from typing import Any

from .layout import TABLES, Row, Table, cell, loops
from .wording import printable, shorten, shorten_path, time_text

_WIDTH = 100
_COLUMN_GAP = "  "
_SCOPE_WIDTH = 28
# The tables whose names are paths.
_PATH_TITLES = ("Scope", "Source line", "Device")

_MOST_OUTLIERS = 5
# An outlier is said to be compiling if that took this share of it.
_COMPILING_SHARE = 0.25
# What moves a step by less than one part in this many is not worth a line in a diff.
_WORTH_A_LINE_ONE_IN = 1000


def summary_text(summary: dict[str, Any], top: int) -> str:
    """Return the findings, the steps, and each table with at most `top` rows."""
    sections = [_findings(summary["findings"]), _steps(summary, top)]
    for table in TABLES:
        sections.append(_summary_table(table, summary[table.key], top))
    sections.append(_notes(summary["warnings"]))
    return _join(sections)


def diff_text(diff: dict[str, Any], top: int) -> str:
    """Return the verdict, the totals, and at most `top` significant changes from each table."""
    sections = [_wrap(_verdict(diff)), _changes("Per step", diff["totals"], left_out=0)]
    least_us = max(row["before_us"] for row in diff["totals"]) / _WORTH_A_LINE_ONE_IN
    for table in TABLES:
        rows = diff.get(table.key, ())
        rows = [row for row in rows if row["significant"] and abs(row["change_us"]) > least_us]
        if rows[:top]:
            sections.append(_changes(table.title, rows[:top], left_out=len(rows) - top))
    sections.append(_notes(diff["warnings"]))
    return _join(sections)


def _join(sections: list[str]) -> str:
    return "\n\n".join(filter(None, sections))


def _wrap(text: str, *, lead: str = "") -> str:
    return textwrap.fill(
        printable(text), _WIDTH, initial_indent=lead, subsequent_indent="  ", break_on_hyphens=False
    )


def _notes(warnings: list[str]) -> str:
    return "\n".join(_wrap(warning, lead="Note: ") for warning in warnings)


def _findings(findings: list[Row]) -> str:
    if not findings:
        return "No findings."
    lines = ["Findings"]
    for finding in findings:
        advice = finding["advice"]
        if finding["cost_us"]:
            advice = f"Cost: {time_text(finding['cost_us'])}. {advice}"
        lines.append(_wrap(f"[{finding['kind']}] {finding['message']}"))
        lines.append(_wrap(advice, lead="  "))
    return "\n".join(lines)


def _steps(summary: dict[str, Any], top: int) -> str:
    lines = []
    for loop in loops(summary):
        lines.append(_wrap(loop.sentence))
        if outliers := _outliers(loop.steps, min(top, _MOST_OUTLIERS)):
            lines.append(_wrap(outliers, lead="  outliers: "))
    return "\n".join(lines)


def _outliers(steps: list[Row], most: int) -> str:
    outliers = [step for step in steps if step["outlier"]]
    outliers.sort(key=lambda step: -step["duration_us"])
    shown = []
    for step in outliers[:most]:
        text = f"step {step['number']} {time_text(step['duration_us'])}"
        if step["compile_us"] > _COMPILING_SHARE * step["duration_us"]:
            text += " (compiling)"
        shown.append(text)
    text = ", ".join(shown)
    if shown and len(outliers) > len(shown):
        text += f" and {len(outliers) - len(shown)} more"
    return text


def _summary_table(table: Table, rows: list[Row], top: int) -> str:
    shown = rows if table.key == "devices" else rows[:top]
    if not shown:
        return ""
    keys = ["name", *table.columns.values()]
    cells = []
    for row in shown:
        cells.append([cell(key, row[key]) for key in keys])
    return _table([table.title, *table.columns], cells, left_out=len(rows) - len(shown))


def _verdict(diff: dict[str, Any]) -> str:
    step = diff["totals"][0]
    change = f"step went from {time_text(step['before_us'])} to {time_text(step['after_us'])}"
    if diff["regression"]:
        culprits = " and ".join(row["name"] for row in diff["totals"] if row["regression"])
        return f"Regression above {diff['fail_above']:g}% in {culprits}: a {change}."

    if not step["significant"]:
        change += ", which is within noise"
    elif step["change_us"] > 0:
        change += f", and {time_text(step['noise_us'])} of that change may be noise"
    if diff["fail_above"] is None:
        return f"A {change}."
    return f"No regression above {diff['fail_above']:g}%: a {change}."


def _changes(title: str, rows: list[Row], *, left_out: int) -> str:
    cells = []
    for row in rows:
        line = [cell(key, row[key]) for key in ("name", "before_us", "after_us", "change_us")]
        percent = "new" if row["change_percent"] is None else f"{row['change_percent']:+.0f}%"
        cells.append([*line, percent, cell("noise_us", row["noise_us"])])
    return _table([title, "before", "after", "change", "%", "noise"], cells, left_out=left_out)


def _table(header: list[str], rows: list[list[str]], *, left_out: int) -> str:
    """Align names to the left and figures to the right. Names give way if a line is too long."""
    lines = [header]
    for row in rows:
        lines.append(list(map(printable, row)))
    ends_in_scope = header[-1] == "scope"
    if ends_in_scope:
        for line in lines:
            line[-1] = shorten_path(line[-1], _SCOPE_WIDTH)

    name_width, *widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    name_width = min(name_width, _WIDTH - sum(widths) - len(_COLUMN_GAP) * len(widths))
    fit_name = shorten_path if header[0] in _PATH_TITLES else shorten
    if ends_in_scope:
        widths[-1] = 0  # with no padding before it, it is aligned to the left

    text = []
    for name, *figures in lines:
        cells = [fit_name(name, name_width).ljust(name_width), *map(str.rjust, figures, widths)]
        text.append(_COLUMN_GAP.join(cells).rstrip())
    if left_out > 0:
        text.append(f"and {left_out:,} more")
    return "\n".join(text)
