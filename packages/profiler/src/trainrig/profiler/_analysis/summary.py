"""Run every analysis over one trace, or over the traces of a job's ranks."""

import dataclasses
import math
from typing import Any

from .._formats.jobs import split_into_jobs
from .._formats.load import Source, load_all
from .._formats.trace import Trace, labels, table_of
from .._render.text import summary_text
from . import limits, tables
from .attribution import attribute
from .budget.causes import Rank, ranks_of
from .budget.rows import job_budget
from .findings import truncation
from .findings.communication import find_exposed_communication, find_stragglers
from .findings.finding import Finding
from .findings.idle_device import explain_idle_time
from .findings.memory import find_memory_faults
from .findings.recompiles import find_recompiles
from .framework_ops import framework_ops, rate
from .host import Host
from .memory import memory_rows
from .steps import find_steps
from .work import has_torch_shapes

_MOST_NAMES = 4
# These come before the findings that cost time. A truncated trace puts all others in doubt, and
# memory ends a run.
_FIRST_KINDS = (truncation.KIND, "out_of_memory", "memory_growth")


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """What `summarize` returns. Printing it gives its text.

    Apart from `findings` and `warnings`, each attribute is a table: a list of dicts that are the
    rows of `trainrig-profile summary --json`. Times are in microseconds, and shares are fractions.

    Attributes:
        budget: The mean step, divided among its causes.
        what_if: The mean step without each cause, largest gain first.
        findings: Each `Finding`. Those about missing events and memory come first, and then the
            others by their cost.
        warnings: Sentences about what was not read or understood, which the findings do not cover.
        rank_budgets: The budget of each rank's mean step.
        step_budgets: The budget of each step.
        traces: The traces that were read.
        steps: Each step's times, and whether it is an outlier.
        devices: Each device's busy, idle and communication time.
        ops: The devices' time by kernel, or by XLA's instruction.
        framework_ops: Their time and FLOPs by the op that the program called.
        modules: Their time by module, including the modules inside it.
        scopes: Their time by innermost scope.
        sources: Their time by source line.
        annotations: The host's time by annotation.
        flops: For each trace, the FLOPs of a step and their rate.
        memory: For each device or allocator, its peak, what holds that, and its growth. If memory
            was not recorded, this is empty and `findings` says nothing about leaks.
    """

    findings: list[Finding]
    traces: list[dict[str, Any]]
    steps: list[dict[str, Any]]
    devices: list[dict[str, Any]]
    ops: list[dict[str, Any]]
    annotations: list[dict[str, Any]]
    scopes: list[dict[str, Any]]
    sources: list[dict[str, Any]]
    warnings: list[str]
    budget: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    what_if: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    rank_budgets: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    step_budgets: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    memory: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    framework_ops: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    modules: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    flops: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle from an earlier release lacks the tables that came later.
        vars(self).update(vars(_empty_summary()) | state)

    def to_dict(self) -> dict[str, Any]:
        """Return what `summary --json` prints."""
        head = {"version": tables.JSON_VERSION, "budget": self.budget, "what_if": self.what_if}
        return {**head, **vars(self), "findings": list(map(dataclasses.asdict, self.findings))}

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


def _empty_summary() -> Summary:
    return Summary(**{field.name: [] for field in dataclasses.fields(Summary)})


def summarize(*traces: Source, peak_tflops: float | None = None) -> Summary:
    """Divide the mean step among its causes, find known faults, and add up the time by op.

    Args:
        *traces: `Trace` objects, trace files or log folders. Those that ran together are taken as
            the ranks of one job.
        peak_tflops: What one device can do at best. It adds each speed's share of that peak.

    Raises:
        TraceError: If a trace cannot be read.
        ValueError: If `peak_tflops` is not above 0.
        TypeError: If there is no trace.
    """
    if peak_tflops is not None and not 0 < peak_tflops < math.inf:
        raise ValueError(f"peak_tflops must be a number above 0, such as 312, got {peak_tflops}")
    loaded = load_all(traces)
    if not loaded:
        raise TypeError("summarize() needs at least one trace")

    summary = _empty_summary()
    names = labels(loaded)
    ranks = []
    for label, trace in zip(names, loaded, strict=True):
        # With several traces, each message and device says which one it is about.
        prefix = f"{label}: " if len(loaded) > 1 else ""
        ranks.append(_add_trace(summary, trace, label, prefix, peak_tflops))

    jobs = [[ranks[index] for index in job] for job in split_into_jobs(loaded)]
    _add_jobs(summary, [[rank for own in job for rank in own] for job in jobs])

    for key in ("ops", "annotations", "scopes", "sources", "framework_ops", "modules"):
        rows = getattr(summary, key)
        rows[:] = tables.combine(rows)
    summary.framework_ops.sort(key=lambda row: -row["self_us"])
    for row in summary.framework_ops:
        row.update(rate(row["flops"], row["total_us"], peak_tflops))
    summary.findings.extend(find_memory_faults(summary.memory))
    if any(table_of(trace).devices and not table_of(trace).on_cpu for trace in loaded):
        summary.warnings.extend(limits.unexplained(summary.budget, summary.findings))
        summary.warnings.extend(limits.hidden_host(summary.budget, summary.what_if))
    summary.findings.sort(key=_urgency)
    return summary


def _urgency(finding: Finding) -> tuple[int, float]:
    place = _FIRST_KINDS.index(finding.kind) if finding.kind in _FIRST_KINDS else len(_FIRST_KINDS)
    return place, -finding.cost_us


def _add_trace(
    summary: Summary, trace: Trace, label: str, prefix: str, peak_tflops: float | None
) -> list[Rank]:
    """Add one trace's findings, rows and warnings to a summary, and return its devices' ranks."""
    table = table_of(trace)
    duration = float(table.end.max() - table.start.min()) if len(table) else 0.0
    summary.traces.append(
        {"name": label, "path": trace.path, "events": len(table), "duration_us": duration}
    )
    summary.warnings.extend(prefix + warning for warning in trace.warnings)
    findings = truncation.find_truncation(table)
    ranks = []
    if len(table):
        steps = find_steps(table)
        host = Host(table, steps.main())
        recompiles = find_recompiles(table, steps)
        findings += [*recompiles.findings, *explain_idle_time(host)]
        summary.warnings.extend(
            prefix + note for note in (*recompiles.warnings, *limits.of_trace(host))
        )

        summary.steps.extend({**row, "trace": label} for row in tables.step_rows(host, steps))
        for rows, own in (
            (summary.devices, tables.device_rows(table)),
            (summary.memory, memory_rows(host)),
        ):
            rows.extend({**row, "name": prefix + row["name"], "trace": label} for row in own)
        ranks = ranks_of(label, host)
        _add_ops(summary, ranks, prefix, peak_tflops)
    else:
        summary.warnings.append(prefix + limits.NO_OPS)
    for finding in findings:
        summary.findings.append(dataclasses.replace(finding, message=prefix + finding.message))
    return ranks


def _add_ops(summary: Summary, ranks: list[Rank], prefix: str, peak_tflops: float | None) -> None:
    """Add one trace's time by op and by place, and its FLOPs."""
    host, table = ranks[0].host, ranks[0].host.table
    ops = attribute(table)
    summary.ops.extend(tables.op_rows(table, ops))
    summary.annotations.extend(tables.annotation_rows(table))
    summary.scopes.extend(tables.scope_rows(ops))
    summary.sources.extend(tables.source_rows(ops))
    summary.modules.extend(tables.module_rows(ops))

    rows, flops, uncounted = framework_ops(host, ops)
    summary.framework_ops.extend(rows)
    if flops:
        per_step = flops / len(host.steps) / len(ranks)
        speed = rate(per_step, float(host.steps.period.mean()), peak_tflops)
        row = {"trace": ranks[0].trace, "flops_per_step": per_step, **speed, "uncounted": uncounted}
        summary.flops.append(row)
    elif uncounted and has_torch_shapes(table):
        names = ", ".join(f"`{name}`" for name in uncounted[:_MOST_NAMES])
        summary.warnings.append(
            f"{prefix}no FLOPs could be counted: {names} had no formula, or no readable shapes"
        )
    elif peak_tflops:
        summary.warnings.append(
            f"{prefix}no FLOPs could be counted, so there is no share of the peak; in torch, "
            "record the shapes (record_shapes=True)"
        )


def _add_jobs(summary: Summary, jobs: list[list[Rank]]) -> None:
    """Compare the ranks within each job. The budget is that of the last."""
    jobs = [job for job in jobs if job]
    prefixed = len(summary.traces) > 1

    def name_of(trace: str, device: str) -> str:
        return f"{trace}: {device}" if prefixed else device

    waiting_us = {}
    for job in jobs:
        summary.findings.extend(find_stragglers({rank.trace: rank.host for rank in job}))
        budget = job_budget(job)
        for row in budget.ranks:
            summary.rank_budgets.append({**row, "name": name_of(row["trace"], row["name"])})
        for rank in job:
            waiting_us[name_of(rank.trace, rank.device)] = (rank.waiting - rank.compute).total
        summary.step_budgets.extend(budget.steps)
        summary.budget[:], summary.what_if[:] = budget.causes, budget.what_if
        summary.warnings.extend([*budget.warnings, *limits.of_job(job)])
    summary.findings.extend(find_exposed_communication(summary.devices, waiting_us))
    if len(jobs) > 1:
        last = list(dict.fromkeys(rank.trace for rank in jobs[-1]))
        summary.warnings.append(
            f"these traces are of {len(jobs)} separate runs, going by their times and ranks, so "
            f"they were not compared; the budget is that of {', '.join(last[:_MOST_NAMES])}, and "
            "the tables add up all"
        )
