"""A trace's time by step, op, annotation, scope and source line, as the rows of `--json`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ._intervals import self_times
from ._raw import Array
from ._sites import Ops
from ._steps import Steps
from ._trace import Kind, Trace

Row = dict[str, Any]
NO_SCOPE = "(no scope)"


def step_rows(trace: Trace, steps: Steps) -> list[Row]:
    durations, outliers = steps.duration, np.zeros(len(steps), bool)
    for name in set(steps.names):
        alike = np.array(steps.names) == name
        median = np.median(durations[alike])
        spread = np.median(np.abs(durations[alike] - median))
        outliers[alike] = durations[alike] > max(2 * median, median + 6 * spread)
    columns = {
        "name": steps.names,
        "number": steps.numbers,
        "start_us": steps.start.tolist(),
        "duration_us": durations.tolist(),
        "busy_us": trace._busy.within(steps.start, steps.end).tolist(),
        "compile_us": trace._cover(trace._of(Kind.COMPILE)).within(steps.start, steps.end).tolist(),
        "outlier": outliers.tolist(),
        "inferred": [steps.inferred] * len(steps),
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _by_name(trace: Trace, rows: Array, self_us: Array) -> dict[int, Row]:
    names = trace._name[rows]
    count, own = np.bincount(names), np.bincount(names, self_us)
    total = np.bincount(names, trace._end[rows] - trace._start[rows])
    return {
        code: {
            "name": trace._names[code],
            "count": int(count[code]),
            "total_us": float(total[code]),
            "self_us": float(own[code]),
        }
        for code in np.flatnonzero(count).tolist()
    }


def op_rows(trace: Trace, ops: Ops) -> list[Row]:
    """Each op is shown with the scope and the line where it spends the most time."""
    table = _by_name(trace, ops.rows, ops.self_us)
    size = max(len(ops.sites), 1)
    pairs, pair = np.unique(
        trace._name[ops.rows].astype(int) * size + ops.site, return_inverse=True
    )
    time = np.bincount(pair, trace._end[ops.rows] - trace._start[ops.rows])
    for key in pairs[np.argsort(time, kind="stable")].tolist():
        site = ops.sites[key % size]
        table[key // size].update(scope=site.scope, source=site.source)
    return list(table.values())


def annotation_rows(trace: Trace) -> list[Row]:
    chosen = trace._of(Kind.ANNOTATION)
    rows = np.flatnonzero(chosen)
    own = self_times(rows, trace._inside(chosen, chosen), trace._start, trace._end)
    return list(_by_name(trace, rows, own).values())


def site_rows(ops: Ops, field: str) -> list[Row]:
    """Return a row for each site, named by its "scope" or its "source"."""
    time = np.bincount(ops.site, ops.self_us, len(ops.sites)).tolist()
    return [
        {
            "name": getattr(site, field) or NO_SCOPE,
            "total_us": us,
            "forward_us": 0.0 if site.backward else us,
            "backward_us": us if site.backward else 0.0,
        }
        for site, us in zip(ops.sites, time, strict=True)
        if field == "scope" or site.source
    ]


def combine(rows: Iterable[Row]) -> list[Row]:
    """Add up the figures of the rows that share a name, and put the largest first."""
    merged: dict[str, Row] = {}
    for row in rows:
        into = merged.setdefault(row["name"], row)
        if into is not row:
            into.update({k: into[k] + v for k, v in row.items() if not isinstance(v, str)})
    return sorted(merged.values(), key=lambda row: (-row["total_us"], row["name"]))
