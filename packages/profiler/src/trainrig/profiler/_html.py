"""A summary as one HTML page that loads nothing else."""

import base64
import hashlib
import html
import re
import statistics
from importlib import resources
from pathlib import Path
from typing import Any

from ._finding import printable, time_text
from ._layout import TABLES, Table, cell, loops

_MAX_ROWS = 1000
_MAX_BARS = 600
_PLOT_WIDTH, _PLOT_HEIGHT, _MARGIN = 860, 150, 64


def _escape(text: str) -> str:
    return html.escape(printable(text))


def _prose(text: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", _escape(text))


def _finding(finding: dict[str, Any]) -> str:
    cost = f"<span>costs {time_text(finding['cost_us'])}</span>" if finding["cost_us"] else ""
    return (
        f'<article class="finding"><h3>{finding["kind"]} {cost}</h3>'
        f"<p>{_prose(finding['message'])}</p>"
        f'<p class="muted">{_prose(finding["advice"])}</p></article>'
    )


def _chart(sentence: str, steps: list[dict[str, Any]]) -> str:
    """One bar a step, or for the slowest of each few. An outlier is cut off and labelled."""
    group = -(-len(steps) // _MAX_BARS)
    bars = [
        max(steps[first : first + group], key=lambda step: step["duration_us"])
        for first in range(0, len(steps), group)
    ]
    median = statistics.median(step["duration_us"] for step in steps)
    slowest = max(step["duration_us"] for step in bars)
    ceiling = min(slowest, 4 * median) or slowest or 1.0
    pitch = min(_PLOT_WIDTH / len(bars), 60)
    right, bottom = _MARGIN + pitch * len(bars), _PLOT_HEIGHT + 20
    marks = []
    for value, style in ((0, "grid"), (ceiling, "grid"), (median, "median")):
        y = bottom - value / ceiling * _PLOT_HEIGHT
        marks.append(f'<line class="{style}" x1="{_MARGIN}" x2="{right}" y1="{y}" y2="{y}"/>')
        if style == "grid" or 0.1 < value / ceiling < 0.9:
            label = time_text(value) if value else "0"
            marks.append(f'<text x="{_MARGIN - 6}" y="{y + 4}" text-anchor="end">{label}</text>')
    labelled = -100.0
    for index, step in enumerate(bars):
        x, took = _MARGIN + index * pitch, time_text(step["duration_us"])
        height = max(min(step["duration_us"] / ceiling, 1) * _PLOT_HEIGHT, 1)
        marks.append(
            f'<rect class="{"outlier" if step["outlier"] else "step"}" x="{x:.1f}" '
            f'y="{bottom - height:.1f}" width="{pitch * 0.82:.2f}" height="{height:.1f}">'
            f"<title>step {step['number']}: {took}</title></rect>"
        )
        middle = f'x="{x + pitch * 0.41:.1f}" text-anchor="middle"'
        if step["duration_us"] > ceiling and x - labelled > 60:
            labelled = x
            marks.append(f'<text class="over" {middle} y="14">{took}</text>')
        if index % -(-len(bars) // 15) == 0:
            marks.append(f'<text {middle} y="{bottom + 16}">{step["number"]}</text>')
    return (
        f"<figure><figcaption>{_prose(sentence)}</figcaption>"
        f'<svg role="img" aria-label="Time of each step" viewBox="0 0 960 {bottom + 22}">'
        f"{''.join(marks)}</svg></figure>"
    )


def _cell(key: str, value: Any) -> str:
    if isinstance(value, str):
        return (
            f'<td class="name"><div title="{_escape(value)}">{_escape(cell(key, value))}</div></td>'
        )
    return f'<td data-value="{value}">{cell(key, value)}</td>'


def _table(table: Table, rows: list[dict[str, Any]]) -> str:
    columns = {table.title: "name", **table.columns}
    header = "".join(
        f'<th class="{"name" if isinstance(rows[0][key], str) else "number"}">'
        f"<button>{title}</button></th>"
        for title, key in columns.items()
    )
    body = "".join(
        f"<tr>{''.join(_cell(key, row[key]) for key in columns.values())}</tr>"
        for row in rows[:_MAX_ROWS]
    )
    more = (
        f'<p class="muted">The largest {_MAX_ROWS:,} of {len(rows):,}; summary --json has all.</p>'
    )
    return (
        f'<h2>{table.title}s</h2><div class="scroll"><table id="{table.key}">'
        f"<thead><tr>{header}</tr></thead><tbody>{body}</tbody></table></div>"
        f"{more if len(rows) > _MAX_ROWS else ''}"
    )


def page(summary: dict[str, Any]) -> str:
    folder = resources.files(__package__)
    style, script = ((folder / f"_report.{kind}").read_text("utf-8") for kind in ("css", "js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    traces = summary["traces"]
    title = _escape(Path(traces[0]["path"]).name if len(traces) == 1 else f"{len(traces)} traces")
    events = sum(trace["events"] for trace in traces)
    duration = time_text(max(trace["duration_us"] for trace in traces))
    parts = [
        f'<h1>{title}</h1><p class="muted">{events:,} events over {duration}</p><h2>Findings</h2>',
        "".join(map(_finding, summary["findings"])) or "<p>No findings.</p>",
        *(f'<p class="muted">Note: {_prose(warning)}</p>' for warning in summary["warnings"]),
        "<h2>Steps</h2>" if summary["steps"] else "",
        *(_chart(sentence, steps) for sentence, steps in loops(summary)),
        *(_table(table, summary[table.key]) for table in TABLES if summary[table.key]),
    ]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f"<title>Profile of {title}</title><style>{style}</style></head>\n"
        f"<body>{''.join(parts)}\n<script>{script}</script></body></html>\n"
    )
