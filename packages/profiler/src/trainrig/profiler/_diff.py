"""Compare two runs step for step, allowing for the spread between steps."""

import collections
import dataclasses
import math
from typing import Any

import numpy as np

from . import _text
from ._files import TraceError
from ._load import Source, load_all
from ._planes import HOST
from ._raw import Array, Codes
from ._recompiles import find_recompiles
from ._sites import attribute
from ._steps import find_steps, share_after
from ._summary import JSON_VERSION
from ._tables import NO_SCOPE
from ._trace import Kind, Trace

_TABLES = ("ops", "scopes", "annotations")
_MAX_SLOWDOWN = 1.6
_ABSENT = np.zeros(3)


@dataclasses.dataclass(frozen=True, repr=False)
class Diff:
    """What changed per step. The rows are those of `diff --json`, largest change first."""

    regression: bool
    fail_above: float | None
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


def _quartiles(samples: Array) -> Array:
    quartiles: Array = np.quantile(samples, [0.25, 0.5, 0.75], axis=-1).T
    return quartiles


def _per_step(key: Array, start: Array, time: Array, steps: int) -> dict[int, Array]:
    """Return the quartiles of each key's time in a step.

    A device runs behind the host, so the time at which an op ran does not tell its step. Its
    calls are dealt out in order instead, the same number to each step.
    """
    order = np.lexsort((start, key))
    keys, first, count = np.unique(key[order], return_index=True, return_counts=True)
    result = {}
    for code, low, calls in zip(keys.tolist(), first.tolist(), count.tolist(), strict=True):
        times = time[order[low : low + calls]]
        result[code] = _quartiles(np.bincount(np.arange(calls) * steps // calls, times, steps))
    return result


class _Run:
    """The quartiles of each measure over a run's steps, averaged over its ranks."""

    def __init__(self, source: Source) -> None:
        self.traces = load_all([source])
        self.tables: dict[str, dict[str, Array]] = collections.defaultdict(dict)
        self.warnings: list[str] = []
        self.runs_ahead = False
        self.has_steps = True
        self.recompiles = 0.0
        for trace in self.traces:
            self._add(trace)

    def _count(self, table: str, name: str, quartiles: Array) -> None:
        rows = self.tables[table]
        rows[name] = rows.get(name, _ABSENT) + quartiles / len(self.traces)

    def _add(self, trace: Trace) -> None:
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
            period = np.array([trace._end[spans].max() - trace._start[spans].min()])
        else:
            if len(steps) < 5:
                self.warnings.append(f"{trace.path} has too few steps ({count}) to measure noise")
            # Nothing follows the last step, so it lacks the time between steps.
            period = steps.period[:-1] if len(steps) > 2 else steps.period
            self.runs_ahead |= share_after(trace, steps) > 0.1
        self._count("totals", "step", _quartiles(period))

        names, start = trace._name[ops.rows], trace._start[ops.rows]
        for quartiles in _per_step(np.zeros_like(names), start, ops.self_us, count).values():
            self._count("totals", "op time", quartiles)
        for code, quartiles in _per_step(names, start, ops.self_us, count).items():
            self._count("ops", trace._names[code], quartiles)
        scopes: Codes[str] = Codes()
        named = [(s.scope or NO_SCOPE) + (" (backward)" if s.backward else "") for s in ops.sites]
        scope = np.array([scopes[name] for name in named], int)[ops.site]
        by_scope = _per_step(scope, start, ops.self_us, count)
        for name, code in scopes.items():
            self._count("scopes", name, by_scope[code])
        rows = np.flatnonzero(trace._of(Kind.ANNOTATION))
        start, end = trace._start[rows], trace._end[rows]
        for code, quartiles in _per_step(trace._name[rows], start, end - start, count).items():
            self._count("annotations", trace._names[code], quartiles)

        if trace._devices == [HOST]:
            self._count_overheads(trace)

        # A median hides what happens in few steps, and recompiling is no noise.
        found = find_recompiles(trace, every)
        self.recompiles += sum(finding.evidence["count"] for finding in found)
        self._count("totals", "recompiling", np.full(3, sum(f.cost_us for f in found) / count))

    def _count_overheads(self, trace: Trace) -> None:
        """The framework's own tiny events do the same work in any program."""
        times = trace._end - trace._start
        rows = np.flatnonzero(trace._of(Kind.RUNTIME, Kind.COMPUTE) & (times > 0) & (times < 20))
        rows = rows[np.argsort(trace._name[rows], kind="stable")]
        calls = np.bincount(trace._name)
        for group in np.split(rows, np.flatnonzero(np.diff(trace._name[rows])) + 1):
            if len(group) >= 10 and len(group) > 0.8 * calls[trace._name[group[0]]]:
                self._count("overheads", trace._text(group[0]), _quartiles(times[group]))


def _machine_slowdown(old: _Run, new: _Run) -> float:
    """Return how much slower the CPU itself ran, which the spread within a run does not show.

    A busy machine slows both the framework's fixed overheads and most of the ops. A change to
    the program seldom does both, so the smaller of the two factors is taken.
    """

    def medians(table: str) -> Array:
        a, b = old.tables[table], new.tables[table]
        return np.array([(a[n][1], b[n][1]) for n in a if n in b and a[n][1]]).reshape(-1, 2).T

    (fixed_before, fixed_after), (before, after) = medians("overheads"), medians("ops")
    if len(fixed_before) < 8 or not len(before):
        return 1.0
    order = np.argsort(after / before)
    typical = order[np.searchsorted(np.cumsum(before[order]), before.sum() / 2)]
    factor = min(np.median(fixed_after / fixed_before), after[typical] / before[typical])
    return float(np.clip(factor, 1, _MAX_SLOWDOWN))


def _compare(name: str, before: Array, after: Array, slowdown: float) -> dict[str, Any]:
    change = after[1] - before[1]
    slower, faster = (after, before) if change > 0 else (before, after)
    noise = (slower[1] - slower[0]) + (faster[2] - faster[1])
    noise += before[2] * (slowdown - 1) if change > 0 else 0
    return {
        "name": name,
        "before_us": float(before[1]),
        "after_us": float(after[1]),
        "change_us": float(change),
        "change_percent": float(100 * change / before[1]) if before[1] else None,
        "noise_us": float(noise),
        "significant": bool(abs(change) > noise + 1e-6),
    }


def diff(before: Source, after: Source, *, fail_above: float | None = None) -> Diff:
    """Compare the median step of two traces, trace files or log folders.

    Noise is the distance from each median to its quartile on the side of the other, plus any
    sign that the CPU ran slower as a whole. It is a `regression` if the step is slower by more
    than `fail_above` percent once noise is taken off.
    """
    if fail_above is not None and not 0 <= fail_above < math.inf:
        raise ValueError(f"fail_above must be a percentage of 0 or more, got {fail_above}")
    old, new = _Run(before), _Run(after)
    if old.has_steps != new.has_steps:
        lacking = (new if old.has_steps else old).traces[0].path
        raise TraceError(f"only {lacking} has no steps; mark both runs with StepTraceContext")
    slowdown, tables = _machine_slowdown(old, new), {}
    if slowdown >= 1.05:
        new.warnings.append(
            f"the machine ran about {slowdown - 1:.0%} slower in the second run, going by the "
            "framework's fixed overheads; that much counts as noise"
        )
    for table in ("totals", *_TABLES):
        a, b = old.tables[table], new.tables[table]
        rows = [
            _compare(name, a.get(name, _ABSENT), b.get(name, _ABSENT), slowdown)
            for name in {**a, **b}
        ]
        tables[table] = [r for r in rows if r["before_us"] or r["after_us"] or r["name"] == "step"]
    for table in _TABLES:
        tables[table].sort(key=lambda row: (not row["significant"], -abs(row["change_us"])))

    # When the host runs ahead, a step's span is only its dispatch and the ops set the pace.
    judged = ["step", "op time"] if old.runs_ahead or new.runs_ahead else ["step"]
    base = max(old.tables["totals"].get(name, _ABSENT)[1] for name in judged)
    if new.recompiles > old.recompiles:
        judged.append("recompiling")
    for row in tables["totals"]:
        excess = row["change_us"] - row["noise_us"]
        over = fail_above is not None and excess > base * fail_above / 100 + 1e-6
        row["regression"] = bool(over and row["name"] in judged)
    return Diff(
        regression=any(row["regression"] for row in tables["totals"]),
        fail_above=fail_above,
        warnings=list(dict.fromkeys(old.warnings + new.warnings)),
        **tables,
    )
