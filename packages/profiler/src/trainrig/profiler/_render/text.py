"""A summary for a terminal: sections of text, with a blank line between them."""

from typing import Any

from . import layout, terminal
from .layout import Row, Table, cell
from .wording import time_text

_MOST_OUTLIERS = 5
_MOST_HOLDERS = 5
# An outlier is said to be compiling if that took this share of it.
_COMPILING_SHARE = 0.25
# So that the table of ranks fits, it has the largest causes only.
_MOST_CAUSES_BY_RANK = 5


def summary_text(summary: dict[str, Any], top: int) -> str:
    """Return the budget, the findings, the steps, and each table with at most `top` rows."""
    sections = [_budget(summary), _findings(summary), _steps(summary, top), _ranks(summary, top)]
    sections.append(_memory(summary, top))
    sections.append("\n".join(map(terminal.wrap, layout.flops_sentences(summary))))
    for table in layout.tables(summary):
        rows = summary[table.key]
        sections.append(_table(table, rows, len(rows) if table.key == "devices" else top))
    sections.append(terminal.notes(summary["warnings"]))
    return terminal.join(sections)


def _budget(summary: dict[str, Any]) -> str:
    if not (rows := layout.budget_rows(summary)):
        return ""
    table = layout.filled(layout.BUDGET, rows)
    lines = [terminal.wrap(layout.budget_sentence(summary)), _table(table, rows, len(rows))]
    if long_steps := layout.long_steps_sentence(summary):
        lines.append(terminal.wrap(long_steps))
    return "\n".join(lines)


def _findings(summary: dict[str, Any]) -> str:
    if not summary["findings"]:
        return terminal.wrap(layout.no_findings(summary))
    lines = ["Findings"]
    for finding in summary["findings"]:
        advice = finding["advice"]
        if finding["cost_us"]:
            advice = f"Cost: {time_text(finding['cost_us'])}. {advice}"
        lines.append(terminal.wrap(f"[{finding['kind']}] {finding['message']}"))
        lines.append(terminal.wrap(advice, lead="  "))
    return "\n".join(lines)


def _steps(summary: dict[str, Any], top: int) -> str:
    lines = []
    loops, left_out = layout.loops(summary)
    for loop in loops:
        lines.append(terminal.wrap(loop.sentence))
        if outliers := _outliers(loop.steps, min(top, _MOST_OUTLIERS)):
            lines.append(terminal.wrap(outliers, lead="  outliers: "))
    if left_out:
        lines.append(f"and {left_out:,} more loops")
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


def _ranks(summary: dict[str, Any], top: int) -> str:
    """The ranks that wait least come first, since they hold up the others."""
    ranks = summary["rank_budgets"]
    if len(ranks) < 2:
        return ""
    causes = [row["name"] for row in layout.budget_rows(summary)][:_MOST_CAUSES_BY_RANK]
    columns = {"step": "step_us", **{cause: f"{cause}_us" for cause in causes}}
    ranks = sorted(ranks, key=lambda row: row["waiting_for_ranks_us"])
    return _table(Table("rank_budgets", "Rank", columns), ranks, top)


def _memory(summary: dict[str, Any], top: int) -> str:
    """Give a line to each pool, and list the holders of the largest."""
    pools = layout.largest_pools(summary, max(top, 1))
    if not pools:
        return ""
    lines = [terminal.wrap(layout.memory_sentence(pool)) for pool in pools]
    lines.insert(1, _table(layout.HOLDERS, pools[0]["holders"], min(top, _MOST_HOLDERS)))
    return "\n".join(filter(None, lines))


def _table(table: Table, rows: list[Row], most: int) -> str:
    shown = rows[:most]
    if not shown:
        return ""
    keys = ["name", *table.columns.values()]
    cells = []
    for row in shown:
        cells.append([cell(key, row[key]) for key in keys])
    return terminal.table([table.title, *table.columns], cells, left_out=len(rows) - len(shown))
