"""What a run's steps typically take, in all and by op, scope and annotation, for `diff`."""

from typing import NamedTuple

import numpy as np

from .._files import TraceError
from .._formats.trace import Trace, table_of
from .._model.columns import Array, Codes
from .._model.table import EventTable, Kind
from . import drift
from .attribution import NO_SCOPE, Ops, Site, attribute
from .counted_change import Counts
from .findings.recompiles import find_recompiles
from .pacing import paced
from .steps import Steps, find_steps, share_after

# A disturbance only ever adds time, so the high quantile stays further from the tail than the low.
_QUANTILES = (0.1, 0.5, 0.75)
_STEPS_TO_MEASURE_NOISE = 5
# With this share of the devices' work after the last step, the host was running ahead of them.
_RUNS_AHEAD_SHARE = 0.1


class Spread(NamedTuple):
    """A time's low, median and high value over the steps. The default is for what never ran."""

    low: float = 0.0
    median: float = 0.0
    high: float = 0.0


def _quantiles(per_step: Array) -> Array:
    quantiles: Array = np.quantile(per_step, _QUANTILES)
    return quantiles


def _quantiles_by_key(keys: Array, start: Array, time: Array, step_count: int) -> dict[int, Array]:
    """Return the quantiles of each key's time in a step, given each event's key, start and time.

    A device runs behind the host, so the moment at which an op ran does not tell its step. Its
    calls are dealt out in order instead: of 30 calls in 10 steps, the first 3 are the first step's.
    """
    order = np.lexsort((start, keys))
    distinct, firsts, counts = np.unique(keys[order], return_index=True, return_counts=True)
    quantiles = {}
    for key, first, calls in zip(distinct.tolist(), firsts.tolist(), counts.tolist(), strict=True):
        times = time[order[first : first + calls]]
        step_of_call = np.arange(calls) * step_count // calls
        quantiles[key] = _quantiles(np.bincount(step_of_call, times, minlength=step_count))
    return quantiles


def _scope_name(site: Site) -> str:
    name = site.scope or NO_SCOPE
    return f"{name} (backward)" if site.backward else name


def _paced_times(table: EventTable, steps: Steps) -> Array:
    """Return each step's time: the device's, if the host runs ahead of it."""
    periods = paced(table, steps).period
    # Nothing follows the last step, so it lacks the time between steps.
    return periods[:-1] if len(periods) > 2 else periods


class Run:
    """The spread of each measure over a run's steps, averaged over its ranks.

    Measures are in four sections: "ops", "scopes", "annotations", and "totals", which holds "step",
    "idle", "op time" and "recompiling".
    """

    def __init__(self, traces: list[Trace]) -> None:
        self.traces = traces
        self.warnings: list[str] = []
        self.has_steps = True
        self.runs_ahead = False  # on some rank, the host was well ahead of the device
        self.recompiles = 0
        self.counts = Counts()
        self.step_times = np.zeros(1)  # in order, of the rank whose mean is the longest
        self.contention = 1.0  # how many times as long a rank took, at most, for want of a core
        self.doubts: list[str] = []  # why the run cannot prove that nothing got slower
        self._sections: dict[str, dict[str, Array]] = {}

        step_counts = list(map(self._add_trace, traces))
        op_times = {name: spread.median for name, spread in self.section("ops").items()}
        self.speed = drift.measure(list(map(table_of, traces)), step_counts, op_times)

    def section(self, section: str) -> dict[str, Spread]:
        """Return the measures of one section, by name."""
        measures = self._sections.get(section, {})
        return {name: Spread(*quantiles.tolist()) for name, quantiles in measures.items()}

    def _add(self, section: str, name: str, quantiles: Array) -> None:
        measures = self._sections.setdefault(section, {})
        measures[name] = measures.get(name, 0.0) + quantiles / len(self.traces)

    def _doubt(self, reason: str) -> None:
        self.warnings.append(reason)
        self.doubts.append(reason)

    def _add_trace(self, trace: Trace) -> int:
        """Add one rank's share of every measure, and return its number of steps."""
        table = table_of(trace)
        for warning in (*trace.warnings, *table.columns.losses):
            self.warnings.append(f"{trace.path}: {warning}")
        if table.columns.losses:
            self.doubts.append(f"{trace.path} has lost events")
        all_steps = find_steps(table)
        steps = all_steps.main()
        step_count = max(len(steps), 1)

        if len(steps):
            start, end = self._periods(trace, steps)
        else:
            start, end = self._whole_trace(trace)
        self._add("totals", "step", _quantiles(end - start))
        if table.devices:
            self._add("totals", "idle", _quantiles(end - start - table.busy.within(start, end)))
        ops = attribute(table)
        self._add_ops(table, ops, step_count)
        self.counts.add(table, ops, steps)
        self.contention = max(self.contention, drift.contention(table, ops, len(steps)))
        step_times = _paced_times(table, steps) if len(steps) else end - start
        self.step_times = max(self.step_times, step_times, key=np.mean)
        self._add_annotations(table, step_count)
        self._add_recompiles(trace, all_steps, step_count)
        return step_count

    def _periods(self, trace: Trace, steps: Steps) -> tuple[Array, Array]:
        """Return the start and the end of each step that can be compared."""
        if len(steps) < _STEPS_TO_MEASURE_NOISE:
            self._doubt(f"{trace.path} has too few steps ({len(steps)}) to measure noise")
        self.runs_ahead |= share_after(table_of(trace), steps) > _RUNS_AHEAD_SHARE
        if len(steps) <= 2:
            return steps.start, steps.until
        # Nothing follows the last step, so it lacks the time between steps.
        return steps.start[:-1], steps.until[:-1]

    def _whole_trace(self, trace: Trace) -> tuple[Array, Array]:
        """Return the start and the end of one step that holds all of the program's work."""
        table = table_of(trace)
        self.has_steps = False
        self._doubt(f"{trace.path} has no steps, so all of it counts as one")
        work = table.is_op() | table.of_kind(Kind.ANNOTATION, Kind.CALL)
        if not work.any():
            raise TraceError(f"{trace.path} has no steps, ops or annotations to compare")
        return table.start[work].min(keepdims=True), table.end[work].max(keepdims=True)

    def _add_ops(self, table: EventTable, ops: Ops, step_count: int) -> None:
        names, start = table.name[ops.rows], table.start[ops.rows]

        def by(keys: Array) -> dict[int, Array]:
            return _quantiles_by_key(keys, start, ops.self_us, step_count)

        for quantiles in by(np.zeros_like(names)).values():  # one key for all, if there are any
            self._add("totals", "op time", quantiles)
        for code, quantiles in by(names).items():
            self._add("ops", table.names[code], quantiles)

        scopes: Codes[str] = Codes()
        scope_of_site = np.array([scopes[_scope_name(site)] for site in ops.sites], int)
        by_scope = by(scope_of_site[ops.site])
        for name, code in scopes.items():
            self._add("scopes", name, by_scope[code])

    def _add_annotations(self, table: EventTable, step_count: int) -> None:
        rows = np.flatnonzero(table.of_kind(Kind.ANNOTATION))
        by_name = _quantiles_by_key(
            table.name[rows], table.start[rows], table.duration(rows), step_count
        )
        for code, quantiles in by_name.items():
            self._add("annotations", table.names[code], quantiles)

    def _add_recompiles(self, trace: Trace, steps: Steps, step_count: int) -> None:
        """A median hides what happens in few steps, so this is a mean. It has no noise."""
        findings, warnings = find_recompiles(table_of(trace), steps)
        for warning in warnings:
            self.warnings.append(f"{trace.path}: {warning}")
        self.recompiles += sum(finding.evidence["count"] for finding in findings)
        mean_us = sum(finding.cost_us for finding in findings) / step_count
        self._add("totals", "recompiling", np.full(len(_QUANTILES), mean_us))
