"""Compare two runs step for step, allowing for the spread between steps."""

import collections
import dataclasses
import math
from typing import Any

import numpy as np

from . import _drift, _text
from ._files import TraceError
from ._load import Source, load_all
from ._raw import Array, Codes
from ._recompiles import find_recompiles
from ._sites import attribute
from ._steps import find_steps, share_after
from ._summary import JSON_VERSION
from ._tables import NO_SCOPE
from ._trace import Kind, Trace

_TABLES = ("ops", "scopes", "annotations")
_ABSENT = np.zeros(3)


@dataclasses.dataclass(frozen=True, repr=False)
class Diff:
    """What changed per step. The rows are those of `diff --json`, largest change first."""

    regression: bool
    fail_above: float | None
    same_work: bool | None
    drift_percent: float
    totals: list[dict[str, Any]]
    ops: list[dict[str, Any]]
    scopes: list[dict[str, Any]]
    annotations: list[dict[str, Any]]
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Return what `diff --json` prints."""
        return {"version": JSON_VERSION, **vars(self)}

    def to_text(self, *, top: int = 10) -> str:
        """Return what `diff` prints, with at most `top` rows in each table."""
        return _text.diff_text(self.to_dict(), top)

    def __repr__(self) -> str:
        return self.to_text()


def _quantiles(samples: Array) -> Array:
    """Return a low, the middle and a high value. A disturbance only ever adds time."""
    quantiles: Array = np.quantile(samples, [0.1, 0.5, 0.75])
    return quantiles


def _per_step(key: Array, start: Array, time: Array, steps: int) -> dict[int, Array]:
    """Return the quantiles of each key's time in a step.

    A device runs behind the host, so the time at which an op ran does not tell its step. Its
    calls are dealt out in order instead, the same number to each step.
    """
    order = np.lexsort((start, key))
    keys, first, count = np.unique(key[order], return_index=True, return_counts=True)
    result = {}
    for code, low, calls in zip(keys.tolist(), first.tolist(), count.tolist(), strict=True):
        times = time[order[low : low + calls]]
        result[code] = _quantiles(np.bincount(np.arange(calls) * steps // calls, times, steps))
    return result


class _Run:
    """The quantiles of each measure over a run's steps, averaged over its ranks."""

    def __init__(self, source: Source) -> None:
        self.traces = load_all([source])
        self.tables: dict[str, dict[str, Array]] = collections.defaultdict(dict)
        self.warnings: list[str] = []
        self.runs_ahead = False
        self.has_steps = True
        self.recompiles = 0.0
        counts = [self._add(trace) for trace in self.traces]
        ops = {name: float(quantiles[1]) for name, quantiles in self.tables["ops"].items()}
        self.speed = _drift.measure(self.traces, counts, ops)

    def _count(self, table: str, name: str, quantiles: Array) -> None:
        rows = self.tables[table]
        rows[name] = rows.get(name, _ABSENT) + quantiles / len(self.traces)

    def _add(self, trace: Trace) -> int:
        """Return the number of its steps."""
        every = find_steps(trace)
        steps, ops = every.main(), attribute(trace)
        count = max(len(steps), 1)
        self.warnings += [f"{trace.path}: {w}" for w in (*trace.warnings, *trace._raw.losses)]
        if not len(steps):
            self.has_steps = False
            self.warnings.append(f"{trace.path} has no steps, so all of it counts as one")
            spans = (trace._device >= 0) | trace._of(Kind.ANNOTATION, Kind.CALL)
            if not spans.any():
                raise TraceError(f"{trace.path} has no steps, ops or annotations to compare")
            start, end = (
                trace._start[spans].min(keepdims=True),
                trace._end[spans].max(keepdims=True),
            )
        else:
            if len(steps) < 5:
                self.warnings.append(f"{trace.path} has too few steps ({count}) to measure noise")
            # Nothing follows the last step, so it lacks the time between steps.
            whole = slice(-1 if len(steps) > 2 else None)
            start, end = steps.start[whole], steps.until[whole]
            self.runs_ahead |= share_after(trace, steps) > 0.1
        self._count("totals", "step", _quantiles(end - start))
        if trace._devices:
            self._count("totals", "idle", _quantiles(end - start - trace._busy.within(start, end)))

        names, start = trace._name[ops.rows], trace._start[ops.rows]
        for quantiles in _per_step(np.zeros_like(names), start, ops.self_us, count).values():
            self._count("totals", "op time", quantiles)
        for code, quantiles in _per_step(names, start, ops.self_us, count).items():
            self._count("ops", trace._names[code], quantiles)
        scopes: Codes[str] = Codes()
        named = [(s.scope or NO_SCOPE) + (" (backward)" if s.backward else "") for s in ops.sites]
        scope = np.array([scopes[name] for name in named], int)[ops.site]
        by_scope = _per_step(scope, start, ops.self_us, count)
        for name, code in scopes.items():
            self._count("scopes", name, by_scope[code])
        rows = np.flatnonzero(trace._of(Kind.ANNOTATION))
        start, end = trace._start[rows], trace._end[rows]
        for code, quantiles in _per_step(trace._name[rows], start, end - start, count).items():
            self._count("annotations", trace._names[code], quantiles)

        # A median hides what happens in few steps, and recompiling is no noise.
        found = find_recompiles(trace, every)
        self.recompiles += sum(finding.evidence["count"] for finding in found)
        self._count("totals", "recompiling", np.full(3, sum(f.cost_us for f in found) / count))
        return count


def _compare(name: str, before: Array, after: Array, drift: _drift.Drift) -> dict[str, Any]:
    change = after[1] - before[1]
    slower, faster = (after, before) if change > 0 else (before, after)
    # Work that is known to have changed gets less benefit of the doubt.
    usual = faster[1 if drift.same_work is False else 2]
    noise = (slower[1] - slower[0]) + (usual - faster[1])
    noise += (
        usual * ((drift.host_factor if name == "idle" else drift.factor) - 1) if change > 0 else 0
    )
    return {
        "name": name,
        "before_us": float(before[1]),
        "after_us": float(after[1]),
        "change_us": float(change),
        "change_percent": float(100 * change / before[1]) if before[1] else None,
        "noise_us": float(noise),
        "significant": bool(abs(change) > noise + 1e-6),
    }


def _regressed(row: dict[str, Any], old: _Run, new: _Run, percent: float) -> bool:
    before, after = old.tables["totals"], new.tables["totals"]
    # When the host runs ahead, a step's span is only its dispatch and the ops set the pace.
    judged = ["step", "op time"] if old.runs_ahead or new.runs_ahead else ["step"]
    allowed = max(before.get(name, _ABSENT)[1] for name in judged) * percent / 100 + 1e-6
    if new.recompiles > old.recompiles:
        judged.append("recompiling")
    # Idle time is free of the ops' noise, but it also grows when they get faster.
    if after["step"][1] - before["step"][1] > allowed and "idle" in before:
        judged.append("idle")
    return bool(row["name"] in judged and row["change_us"] - row["noise_us"] > allowed)


def diff(before: Source, after: Source, *, fail_above: float | None = None) -> Diff:
    """Compare the median step of two traces, trace files or log folders.

    It is a `regression` if the step is slower by more than `fail_above` percent once noise is
    taken off. Noise is the spread between steps, plus any sign that a CPU ran slower as a whole.
    """
    if fail_above is not None and not 0 <= fail_above < math.inf:
        raise ValueError(f"fail_above must be a percentage of 0 or more, got {fail_above}")
    old, new = _Run(before), _Run(after)
    if old.has_steps != new.has_steps:
        lacking = (new if old.has_steps else old).traces[0].path
        raise TraceError(f"only {lacking} has no steps; mark both runs with StepTraceContext")
    drift, tables = _drift.compare(old.speed, new.speed), {}
    if drift.same_work is False:
        new.warnings.append("the work changed: the runs differ in their programs or in their calls")
    if drift.factor >= 1.05:
        new.warnings.append(
            f"the machine ran about {drift.factor - 1:.0%} slower in the second run, which counts "
            f"as noise: {drift.evidence}"
        )
    for table in ("totals", *_TABLES):
        a, b = old.tables[table], new.tables[table]
        rows = [
            _compare(name, a.get(name, _ABSENT), b.get(name, _ABSENT), drift) for name in {**a, **b}
        ]
        tables[table] = [r for r in rows if r["before_us"] or r["after_us"] or r["name"] == "step"]
    for table in _TABLES:
        tables[table].sort(key=lambda row: (not row["significant"], -abs(row["change_us"])))

    for row in tables["totals"]:
        row["regression"] = fail_above is not None and _regressed(row, old, new, fail_above)
    return Diff(
        regression=any(row["regression"] for row in tables["totals"]),
        fail_above=fail_above,
        same_work=drift.same_work,
        drift_percent=100 * (drift.factor - 1),
        warnings=list(dict.fromkeys(old.warnings + new.warnings)),
        **tables,
    )
