"""A summary as one HTML page that loads nothing else."""

import base64
import hashlib
import html
import re
from importlib import resources
from pathlib import Path
from typing import Any

from .chart import step_chart
from .layout import TABLES, Row, Table, cell, loops
from .wording import printable, time_text

_MOST_ROWS = 1000


def page(summary: dict[str, Any]) -> str:
    """Return the whole document."""
    folder = resources.files(__package__)
    style = (folder / "report.css").read_text("utf-8")
    script = (folder / "report.js").read_text("utf-8")
    # Should a name ever escape its quoting, the browser still runs only this script.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    title = _escape(_title(summary["traces"]))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f"<title>Profile of {title}</title><style>{style}</style></head>\n"
        f"<body><h1>{title}</h1>{_body(summary)}\n<script>{script}</script></body></html>\n"
    )


def _title(traces: list[Row]) -> str:
    if len(traces) == 1:
        return Path(traces[0]["path"]).name
    return f"{len(traces)} traces"


def _body(summary: dict[str, Any]) -> str:
    events = sum(trace["events"] for trace in summary["traces"])
    duration = max(trace["duration_us"] for trace in summary["traces"])
    parts = [_muted(f"{events:,} events over {time_text(duration)}"), "<h2>Findings</h2>"]
    parts.append("".join(map(_finding, summary["findings"])) or "<p>No findings.</p>")
    for warning in summary["warnings"]:
        parts.append(_muted(f"Note: {_prose(warning)}"))

    if summary["steps"]:
        parts.append("<h2>Steps</h2>")
    for loop in loops(summary):
        caption = f"<figcaption>{_prose(loop.sentence)}</figcaption>"
        parts.append(f"<figure>{caption}{step_chart(loop.steps)}</figure>")

    for table in TABLES:
        if summary[table.key]:
            parts.append(_table(table, summary[table.key]))
    return "".join(parts)


def _escape(text: str) -> str:
    return html.escape(printable(text))


def _prose(text: str) -> str:
    """Escape a sentence, and set what it has in backticks as code."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", _escape(text))


def _muted(markup: str) -> str:
    return f'<p class="muted">{markup}</p>'


def _finding(finding: Row) -> str:
    cost = f"<span>costs {time_text(finding['cost_us'])}</span>" if finding["cost_us"] else ""
    return (
        f'<article class="finding"><h3>{finding["kind"]} {cost}</h3>'
        f"<p>{_prose(finding['message'])}</p>{_muted(_prose(finding['advice']))}</article>"
    )


def _table(table: Table, rows: list[Row]) -> str:
    columns = {table.title: "name", **table.columns}
    header = ""
    for heading, key in columns.items():
        # The script sorts a column by this class.
        kind = "name" if isinstance(rows[0][key], str) else "number"
        header += f'<th class="{kind}"><button>{heading}</button></th>'

    body = []
    for row in rows[:_MOST_ROWS]:
        cells = [_cell(key, row[key]) for key in columns.values()]
        body.append(f"<tr>{''.join(cells)}</tr>")

    markup = (
        f'<h2>{table.title}s</h2><div class="scroll"><table id="{table.key}">'
        f"<thead><tr>{header}</tr></thead><tbody>{''.join(body)}</tbody></table></div>"
    )
    if len(rows) > _MOST_ROWS:
        markup += _muted(f"The largest {_MOST_ROWS:,} of {len(rows):,}; summary --json has all.")
    return markup


def _cell(key: str, value: Any) -> str:
    """A name shows in full on hover, and a figure keeps its exact value for sorting."""
    if isinstance(value, str):
        shown = _escape(cell(key, value))
        return f'<td class="name"><div title="{_escape(value)}">{shown}</div></td>'
    return f'<td data-value="{value}">{cell(key, value)}</td>'
