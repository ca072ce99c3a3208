"""A summary as one HTML page that loads nothing else."""

import base64
import hashlib
import html
import re
from importlib import resources
from pathlib import Path
from typing import Any

from . import chart, layout
from .layout import Row, Table, cell
from .wording import bytes_text, printable, time_text

_MOST_ROWS = 1000
_MOST_CHARTS = 16  # of one kind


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
    parts = [_muted(f"{events:,} events over {time_text(duration)}"), *_budget(summary)]
    parts.append("<h2>Findings</h2>")
    findings = "".join(map(_finding, summary["findings"]))
    parts.append(findings or f"<p>{_prose(layout.no_findings(summary))}</p>")
    for warning in summary["warnings"]:
        parts.append(_muted(f"Note: {_prose(warning)}"))
    parts += [*_budget_by_rank(summary), *_budget_by_step(summary), *_memory(summary)]

    loops, left_out = layout.loops(summary)
    if loops:
        parts.append("<h2>Steps</h2>")
    parts += [_figure(loop.sentence, chart.step_chart(loop.steps)) for loop in loops]
    parts.append(_left_out(left_out))

    for table in layout.tables(summary):
        parts.append(f"<h2>{table.title}s</h2>")
        if table.key == "framework_ops":
            parts += [f"<p>{_prose(sentence)}</p>" for sentence in layout.flops_sentences(summary)]
        parts.append(_table(table, summary[table.key], table.key))
    return "".join(parts)


def _budget(summary: dict[str, Any]) -> list[str]:
    if not (rows := layout.budget_rows(summary)):
        return []
    bar = chart.mean_step_chart(summary["budget"]) + _legend(summary)
    table = _table(layout.filled(layout.BUDGET, rows), rows, "budget")
    parts = ["<h2>Step budget</h2>", _figure(layout.budget_sentence(summary), bar), table]
    if long_steps := layout.long_steps_sentence(summary):
        parts.append(_muted(long_steps))
    return parts


def _causes(summary: dict[str, Any]) -> list[str]:
    return [row["cause"] for row in summary["budget"]]


def _legend(summary: dict[str, Any]) -> str:
    ranks = summary["rank_budgets"]
    present = [cause for cause in _causes(summary) if any(rank[f"{cause}_us"] for rank in ranks)]
    keys = "".join(f'<li><span class="{cause}"></span>{cause}</li>' for cause in present)
    return f'<ul class="legend">{keys}</ul>'


def _budget_by_rank(summary: dict[str, Any]) -> list[str]:
    ranks = summary["rank_budgets"]
    if len(ranks) < 2:
        return []
    bars = chart.rank_chart(ranks[:_MOST_ROWS], _causes(summary))
    figure = f'<div class="scroll">{bars}</div>{_legend(summary)}'
    return ["<h2>Budget by rank</h2>", figure, _left_out(len(ranks) - _MOST_ROWS)]


def _budget_by_step(summary: dict[str, Any]) -> list[str]:
    steps_by_trace: dict[str, list[Row]] = {}
    for step in summary["step_budgets"]:
        steps_by_trace.setdefault(step["trace"], []).append(step)
    if len(steps_by_trace) == len(summary["step_budgets"]):  # no trace has more than one step
        return []
    parts = ["<h2>Budget by step</h2>", _legend(summary)]
    for trace, steps in list(steps_by_trace.items())[:_MOST_CHARTS]:
        caption = trace if len(steps_by_trace) > 1 else ""
        parts.append(_figure(caption, chart.step_budget_chart(steps, _causes(summary))))
    return [*parts, _left_out(len(steps_by_trace) - _MOST_CHARTS)]


def _memory(summary: dict[str, Any]) -> list[str]:
    if not summary["memory"]:
        return []
    parts = ["<h2>Memory</h2>"]
    pools = layout.largest_pools(summary, _MOST_CHARTS)
    for number, pool in enumerate(pools):
        parts.append(_figure(layout.memory_sentence(pool), chart.memory_chart(pool)))
        holders = {"peak": ("At the peak", pool["holders"])}
        for failure in pool["out_of_memory"][:1]:
            size = bytes_text(failure["requested_bytes"])
            holders["failure"] = f"When a request for {size} failed", failure["holders"]
        for moment, (caption, rows) in holders.items():
            if rows:
                table = _table(layout.HOLDERS, rows, f"{moment}-{number}")
                opened = "" if number else " open"
                parts.append(f"<details{opened}><summary>{caption}</summary>{table}</details>")
    return [*parts, _left_out(len(summary["memory"]) - len(pools))]


def _figure(caption: str, picture: str) -> str:
    return f"<figure><figcaption>{_prose(caption)}</figcaption>{picture}</figure>"


def _left_out(count: int) -> str:
    return _muted(f"And {count:,} more, which summary --json has.") if count > 0 else ""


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


def _table(table: Table, rows: list[Row], element_id: str) -> str:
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
        f'<div class="scroll"><table id="{element_id}">'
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
    return f'<td data-value="{value or 0}">{cell(key, value)}</td>'
