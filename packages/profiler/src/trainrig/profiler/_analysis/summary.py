"""Run every analysis over one trace, or over the traces of a job's ranks."""

import dataclasses
from typing import Any

from .._formats.load import Source, load_all
from .._formats.trace import Trace, labels, table_of
from .._model.table import EventTable
from .._render.text import summary_text
from . import tables
from .attribution import attribute
from .findings import truncation
from .findings.communication import Rank, find_exposed_communication, find_stragglers
from .findings.finding import Finding
from .findings.idle_device import explain_idle_time
from .findings.recompiles import find_recompiles
from .steps import Steps, find_steps, only_dispatch


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """Findings, costliest first, and tables whose rows are those of `summary --json`."""

    findings: list[Finding]
    traces: list[dict[str, Any]]
    steps: list[dict[str, Any]]
    devices: list[dict[str, Any]]
    ops: list[dict[str, Any]]
    annotations: list[dict[str, Any]]
    scopes: list[dict[str, Any]]
    sources: list[dict[str, Any]]
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Return what `summary --json` prints."""
        findings = list(map(dataclasses.asdict, self.findings))
        return {"version": tables.JSON_VERSION, **vars(self), "findings": findings}

    def to_text(self, *, top: int = 10) -> str:
        """Return what `summary` prints, with at most `top` rows in each table."""
        return summary_text(self.to_dict(), top)

    def to_html(self) -> str:
        """Return the self-contained page that `report` writes."""
        # Its imports would add a tenth to the time of a small summary.
        from .._render.html import page

        return page(self.to_dict())

    def __repr__(self) -> str:
        return self.to_text()


def summarize(*traces: Source) -> Summary:
    """Analyse traces, trace files or log folders. Several are taken as the ranks of one job."""
    loaded = load_all(traces)
    if not loaded:
        raise TypeError("summarize() needs at least one trace")

    summary = Summary(**{field.name: [] for field in dataclasses.fields(Summary)})
    ranks = []
    for label, trace in zip(labels(loaded), loaded, strict=True):
        # With several traces, each message and device says which one it is about.
        prefix = f"{label}: " if len(loaded) > 1 else ""
        ranks.append(_add_trace(summary, trace, label, prefix))

    for rows in (summary.ops, summary.annotations, summary.scopes, summary.sources):
        rows[:] = tables.combine(rows)
    summary.findings.extend(find_exposed_communication(summary.devices))
    summary.findings.extend(find_stragglers(ranks))
    # A truncated trace comes first, since it puts every other finding in doubt.
    summary.findings.sort(key=lambda finding: (finding.kind != truncation.KIND, -finding.cost_us))
    return summary


def _add_trace(summary: Summary, trace: Trace, label: str, prefix: str) -> Rank:
    """Add one trace's findings, rows and warnings to a summary."""
    table = table_of(trace)
    steps, ops = find_steps(table), attribute(table)
    main_loop = steps.main()

    findings = truncation.find_truncation(table)
    recompiles = find_recompiles(table, steps)
    findings += recompiles.findings
    findings += explain_idle_time(table, main_loop)
    for finding in findings:
        summary.findings.append(dataclasses.replace(finding, message=prefix + finding.message))

    duration = float(table.end.max() - table.start.min()) if len(table) else 0.0
    summary.traces.append(
        {"name": label, "path": trace.path, "events": len(table), "duration_us": duration}
    )
    for row in tables.step_rows(table, steps):
        summary.steps.append({**row, "trace": label})
    for row in tables.device_rows(table):
        summary.devices.append({**row, "name": prefix + row["name"], "trace": label})
    summary.ops.extend(tables.op_rows(table, ops))
    summary.annotations.extend(tables.annotation_rows(table))
    summary.scopes.extend(tables.scope_rows(ops))
    summary.sources.extend(tables.source_rows(ops))

    for warning in (*trace.warnings, *recompiles.warnings, *_limits(table, steps)):
        summary.warnings.append(prefix + warning)
    return Rank(label, table, main_loop)


def _limits(table: EventTable, steps: Steps) -> list[str]:
    """Say what this trace cannot show, so that having no findings is not taken for health."""
    if not table.devices:
        return ["no ops were recorded, so stalls were not looked for"]
    if len(steps) < 2:
        return [
            "fewer than two steps, so a stall could be missed; mark each step with StepTraceContext"
        ]
    if only_dispatch(table, steps):
        return [
            "most of the work ran after the last step, so step times show only its dispatch; "
            "end each step with profiler.wait(result)"
        ]
    return []
