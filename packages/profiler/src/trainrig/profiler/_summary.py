"""Run every analysis over one trace, or over the traces of a job's ranks."""

import dataclasses
from pathlib import Path
from typing import Any

from . import _devices, _tables, _text
from ._finding import Finding
from ._load import Source, load_all
from ._recompiles import find_recompiles
from ._sites import attribute
from ._stalls import find_stalls
from ._steps import find_steps, only_dispatch
from ._trace import Trace

JSON_VERSION = 1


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
        findings = [dataclasses.asdict(finding) for finding in self.findings]
        return {"version": JSON_VERSION, **vars(self), "findings": findings}

    def to_text(self, *, top: int = 10) -> str:
        """Return what `summary` prints, with at most `top` rows in each table."""
        return _text.summary_text(self.to_dict(), top)

    def to_html(self) -> str:
        """Return the self-contained page that `report` writes."""
        from . import _html  # its imports would add a tenth to the time of a small summary

        return _html.page(self.to_dict())

    def __repr__(self) -> str:
        return self.to_text()


def labels(traces: list[Trace]) -> list[str]:
    """Name each trace by the shortest of its rank, file name and path that tells them apart."""
    choices = (
        [None if trace._raw.rank is None else f"rank {trace._raw.rank}" for trace in traces],
        [Path(trace.path).name for trace in traces],
        [trace.path for trace in traces],
    )
    for names in choices:
        if len({name for name in names if name}) == len(traces):
            return [str(name) for name in names]
    return [f"{trace.path} ({index})" for index, trace in enumerate(traces)]


def _truncation(trace: Trace) -> list[Finding]:
    if not trace._raw.losses:
        return []
    message = f"the trace is incomplete, so every figure may be too low: {trace._raw.losses[0]}"
    advice = "Read the .xplane.pb beside a trace.json.gz; otherwise record fewer steps."
    return [Finding("truncated_trace", message, advice, 0.0, {"losses": trace._raw.losses})]


def summarize(*traces: Source) -> Summary:
    """Analyse traces, trace files or log folders. Several are taken as the ranks of one job."""
    loaded = load_all(traces)
    if not loaded:
        raise TypeError("summarize() needs at least one trace")
    summary = Summary([], [], [], [], [], [], [], [], [])
    ranks = []
    for label, trace in zip(labels(loaded), loaded, strict=True):
        prefix = f"{label}: " if len(loaded) > 1 else ""
        steps, ops = find_steps(trace), attribute(trace)
        ranks.append((label, trace, steps.main()))
        found = [
            *_truncation(trace),
            *find_recompiles(trace, steps),
            *find_stalls(trace, steps.main()),
        ]
        summary.findings.extend(dataclasses.replace(f, message=prefix + f.message) for f in found)
        duration = float(trace._end.max() - trace._start.min()) if len(trace) else 0.0
        summary.traces.append(
            {"name": label, "path": trace.path, "events": len(trace), "duration_us": duration}
        )
        summary.steps.extend({**row, "trace": label} for row in _tables.step_rows(trace, steps))
        summary.devices.extend(
            {**row, "name": prefix + row["name"], "trace": label}
            for row in _devices.device_rows(trace)
        )
        summary.ops.extend(_tables.op_rows(trace, ops))
        summary.annotations.extend(_tables.annotation_rows(trace))
        summary.scopes.extend(_tables.site_rows(ops, "scope"))
        summary.sources.extend(_tables.site_rows(ops, "source"))
        summary.warnings.extend(prefix + warning for warning in trace.warnings)
        if not trace._devices:
            summary.warnings.append(f"{prefix}no ops were recorded, so stalls were not looked for")
        elif len(steps) < 2:
            summary.warnings.append(
                f"{prefix}fewer than two steps, so a stall could be missed; "
                "mark each step with StepTraceContext"
            )
        elif only_dispatch(trace, steps):
            summary.warnings.append(
                f"{prefix}most of the work ran after the last step, so step times show only its "
                "dispatch; end each step with profiler.wait(result)"
            )
    for table in (summary.ops, summary.annotations, summary.scopes, summary.sources):
        table[:] = _tables.combine(table)
    summary.findings.extend(_devices.find_exposed_communication(summary.devices))
    if len(ranks) > 1:
        summary.findings.extend(_devices.find_stragglers(ranks))
    summary.findings.sort(key=lambda f: (f.kind != "truncated_trace", -f.cost_us))
    return summary
