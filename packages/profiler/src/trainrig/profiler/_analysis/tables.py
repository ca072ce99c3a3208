"""A trace's time by step, device, op, annotation, scope, module and source line, as JSON rows."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._model.columns import Array, distinct
from .._model.nesting import self_times
from .._model.table import EventTable, Kind
from .attribution import NO_SCOPE, Ops, Site
from .host import Host
from .steps import Steps, medians_by_group
from .work import repeated_calls

Row = dict[str, Any]

# Of the JSON of both `summary` and `diff`. Fields may be added within a version.
JSON_VERSION = 1

# An outlier takes this many times its loop's median, and this many median deviations more.
_OUTLIER_TIMES_MEDIAN = 2
_OUTLIER_DEVIATIONS = 6


def step_rows(host: Host, steps: Steps) -> list[Row]:
    """Return a row for each step of every loop."""
    if steps.inferred and host.has_steps:  # they have no spans of their own, only a pace
        steps = host.steps
    period = steps.period
    if host.has_steps:
        period[np.isin(steps.rows, host.steps.rows)] = host.steps.period
    columns = {
        "name": steps.names,
        "number": steps.numbers,
        "start_us": steps.start.tolist(),
        "duration_us": steps.duration.tolist(),
        "period_us": period.tolist(),
        "busy_us": host.table.busy.within(steps.start, steps.end).tolist(),
        "compile_us": host.compiling.within(steps.start, steps.end).tolist(),
        "outlier": _outliers(steps).tolist(),
        "inferred": [steps.inferred] * len(steps),
    }
    return to_rows(columns)


def to_rows(columns: dict[str, list[Any]]) -> list[Row]:
    """Turn columns of one length into rows."""
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _outliers(steps: Steps) -> Array:
    median = steps.loop_medians
    deviation = medians_by_group(np.abs(steps.duration - median), steps.loop_codes)
    limit = np.maximum(_OUTLIER_TIMES_MEDIAN * median, median + _OUTLIER_DEVIATIONS * deviation)
    outliers: Array = steps.duration > limit
    return outliers


def device_rows(table: EventTable) -> list[Row]:
    """Return each device's times between the start of its first op and the end of its last."""
    rows = []
    for device, ops in enumerate(table.ops_by_device()):
        computes = table.kind[ops] == Kind.COMPUTE
        # `cover` sorts, so the same ops are not covered twice.
        busy = table.busy if len(table.devices) == 1 else table.cover(ops)
        compute = busy if computes.all() else table.cover(ops[computes])
        communication = table.communicating(device, ops)
        span = float(busy.end[-1] - busy.start[0])
        row = {
            "name": table.devices[device],
            "events": len(ops),
            "span_us": span,
            "busy_us": busy.total,
            "idle_us": max(span - busy.total, 0.0),
            "compute_us": compute.total,
            "communication_us": communication.total,
            "overlap_us": float(compute.within(communication.start, communication.end).sum()),
        }
        rows.append(row)
    return rows


def _by_name(table: EventTable, names: Array, total_us: Array, self_us: Array) -> dict[int, Row]:
    """Add up some events, given each one's name and times. Return the rows by the name's code."""
    count = np.bincount(names)
    total = np.bincount(names, total_us)
    own = np.bincount(names, self_us)
    rows = {}
    for code in np.flatnonzero(count).tolist():
        rows[code] = {
            "name": table.names[code],
            "count": int(count[code]),
            "total_us": float(total[code]),
            "self_us": float(own[code]),
        }
    return rows


def op_rows(table: EventTable, ops: Ops) -> list[Row]:
    """Return a row for each op's name, with the scope and line where it spends the most time."""
    names, total_us = table.name[ops.rows].astype(int), table.duration(ops.rows)
    repeated = repeated_calls(table, table.is_op())[ops.rows]
    total_us[repeated] = 0
    rows = _by_name(table, names, total_us, ops.self_us)
    for code, count in enumerate(np.bincount(names[repeated]).tolist()):
        if count:
            rows[code]["count"] -= count
    # One number for each pair of name and site.
    site_count = max(len(ops.sites), 1)
    pairs, pair_of_op = distinct(names * site_count + ops.site)
    time = np.bincount(pair_of_op, total_us)
    # In order of time, so that each name's largest site is written last.
    for pair in pairs[np.argsort(time, kind="stable")].tolist():
        name, site = divmod(pair, site_count)
        rows[name].update(scope=ops.sites[site].scope, source=ops.sites[site].source)
    return list(rows.values())


def annotation_rows(table: EventTable) -> list[Row]:
    """Return a row for each annotation's name. Self time leaves out the annotations inside."""
    is_annotation = table.of_kind(Kind.ANNOTATION)
    annotations = np.flatnonzero(is_annotation)
    above = table.enclosing(is_annotation, among=is_annotation)
    self_us = self_times(annotations, above, table.start, table.end)
    rows = _by_name(table, table.name[annotations], table.duration(annotations), self_us)
    return list(rows.values())


def scope_rows(ops: Ops) -> list[Row]:
    """Return a row for each site, named by its scope, for `combine` to add up."""
    return [_site_row(site.scope or NO_SCOPE, site, us) for site, us in _time_by_site(ops)]


def source_rows(ops: Ops) -> list[Row]:
    """Return a row for each site whose source line is known, for `combine` to add up."""
    return [_site_row(site.source, site, us) for site, us in _time_by_site(ops) if site.source]


def module_rows(ops: Ops) -> list[Row]:
    """Return a row for each site and each module around it, for `combine` to add up."""
    rows = []
    for site, us in _time_by_site(ops):
        for path in itertools.accumulate(site.module):
            rows.append({**_site_row(path, site, us), "self_us": 0.0})
        if site.module:
            rows[-1]["self_us"] = us
    return rows


def _time_by_site(ops: Ops) -> Iterable[tuple[Site, float]]:
    times = np.bincount(ops.site, ops.self_us, minlength=len(ops.sites))
    return zip(ops.sites, times.tolist(), strict=True)


def _site_row(name: str, site: Site, us: float) -> Row:
    row = {"name": name, "total_us": us, "forward_us": 0.0, "backward_us": 0.0}
    row["backward_us" if site.backward else "forward_us"] = us
    return row


def combine(rows: Iterable[Row]) -> list[Row]:
    """Add up the figures of the rows that share a name, and put the largest first.

    Text, such as an op's scope, is that of the first of them.
    """
    by_name: dict[str, Row] = {}
    for row in rows:
        first = by_name.setdefault(row["name"], row)
        if first is row:
            continue
        for key, value in row.items():
            if not isinstance(value, str):
                first[key] += value
    return sorted(by_name.values(), key=lambda row: (-row["total_us"], row["name"]))
