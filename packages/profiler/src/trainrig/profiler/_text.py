"""Summaries and diffs for a terminal."""

import textwrap
from typing import Any

from ._finding import printable, shorten, time_text
from ._layout import TABLES, cell, loops

_WIDTH = 100


def _wrap(text: str, first: str = "", rest: str = "  ") -> str:
    return textwrap.fill(
        printable(text),
        _WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_on_hyphens=False,
    )


def _table(header: list[str], rows: list[list[str]], more: int) -> str:
    """The first column is a name, which gives way when the line is too long."""
    left = header[-1] == "scope"
    lines = [header, *([printable(text) for text in row] for row in rows)]
    for line in lines if left else ():
        line[-1] = _tail(line[-1], 28)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    widths[0] = min(widths[0], _WIDTH - sum(widths[1:]) - 2 * len(widths[1:]))
    fit = _tail if header[0] in ("Scope", "Source line", "Device") else shorten
    out = []
    for name, *rest in lines:
        cells = [text.rjust(width) for text, width in zip(rest, widths[1:], strict=True)]
        cells[-1] = rest[-1] if left else cells[-1]
        out.append("  ".join([fit(name, widths[0]).ljust(widths[0]), *cells]).rstrip())
    return "\n".join(out + [f"and {more:,} more"] * (more > 0))


def _tail(path: str, width: int) -> str:
    return path if len(path) <= width else "..." + path[3 - width :]


def _notes(warnings: list[str]) -> list[str]:
    return ["\n".join(_wrap(warning, "Note: ") for warning in warnings)] if warnings else []


def _outliers(steps: list[dict[str, Any]], top: int) -> list[str]:
    slow = sorted((step for step in steps if step["outlier"]), key=lambda s: -s["duration_us"])
    parts = [
        f"step {step['number']} {time_text(step['duration_us'])}"
        + (" (compiling)" if step["compile_us"] > step["duration_us"] / 4 else "")
        for step in slow[: min(top, 5)]
    ]
    more = f" and {len(slow) - len(parts)} more" if len(slow) > len(parts) else ""
    return [_wrap(", ".join(parts) + more, "  outliers: ")] if parts else []


def summary_text(summary: dict[str, Any], top: int) -> str:
    findings = []
    for finding in summary["findings"]:
        cost = f"Cost: {time_text(finding['cost_us'])}. " if finding["cost_us"] else ""
        findings.append(_wrap(f"[{finding['kind']}] {finding['message']}"))
        findings.append(_wrap(cost + finding["advice"], "  "))
    sections = ["\n".join(["Findings", *findings]) if findings else "No findings."]
    steps = [line for text, rows in loops(summary) for line in (_wrap(text), *_outliers(rows, top))]
    if steps:
        sections.append("\n".join(steps))
    for table in TABLES:
        rows = summary[table.key]
        shown = rows if table.key == "devices" else rows[:top]
        keys = ["name", *table.columns.values()]
        if shown:
            cells = [[cell(key, row[key]) for key in keys] for row in shown]
            sections.append(_table([table.title, *table.columns], cells, len(rows) - len(shown)))
    return "\n\n".join(sections + _notes(summary["warnings"]))


def _changes(title: str, rows: list[dict[str, Any]], more: int) -> str:
    cells = [
        [
            cell("name", row["name"]),
            *(cell(key, row[key]) for key in ("before_us", "after_us", "change_us")),
            "new" if row["change_percent"] is None else f"{row['change_percent']:+.0f}%",
            cell("noise_us", row["noise_us"]),
        ]
        for row in rows
    ]
    return _table([title, "before", "after", "change", "%", "noise"], cells, more)


def diff_text(diff: dict[str, Any], top: int) -> str:
    step = diff["totals"][0]
    verdict = f"a step went from {time_text(step['before_us'])} to {time_text(step['after_us'])}"
    if not step["significant"] and not diff["regression"]:
        verdict += ", which is within noise"
    elif not diff["regression"] and step["change_us"] > 0:
        verdict += f", and {time_text(step['noise_us'])} of that change may be noise"
    if diff["regression"]:
        over = " and ".join(row["name"] for row in diff["totals"] if row["regression"])
        verdict = f"Regression above {diff['fail_above']:g}% in {over}: {verdict}."
    elif diff["fail_above"] is not None:
        verdict = f"No regression above {diff['fail_above']:g}%: {verdict}."
    else:
        verdict = f"A{verdict[1:]}."
    sections = [_wrap(verdict), _changes("Per step", diff["totals"], 0)]
    for table in TABLES:
        # What moves a step by less than a thousandth is not worth a line.
        least = max(row["before_us"] for row in diff["totals"]) / 1000
        rows = [r for r in diff.get(table.key, ()) if r["significant"]]
        rows = [r for r in rows if abs(r["change_us"]) > least]
        if rows[:top]:
            sections.append(_changes(table.title, rows[:top], len(rows) - top))
    return "\n\n".join(sections + _notes(diff["warnings"]))
