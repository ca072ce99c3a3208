"""The budget of a job and its what-ifs, as the rows of `--json`."""

import collections
import math
from typing import Any, NamedTuple

import numpy as np

from ..._model.columns import Array
from ..._model.coverage import share_text
from ..._model.table import Kind
from ..steps import common_steps
from ..tables import Row, to_rows
from . import replay
from .causes import CAUSES, Rank
from .waiting import find_waits

# The causes that lie in the program's own code, which an annotation can name.
_IN_THE_PROGRAM = ("input", "host_sync", "other_host")
# An annotation is named if it holds this share of the cause.
_NAMED_SHARE = 0.4
# Collectives that match none on another rank are noted from this share of their time.
_UNMATCHED_SHARE = 0.05
# Each device is set against all of the host's events, so this keeps the time linear.
_MOST_DEVICES = 32


class Budget(NamedTuple):
    """The rows of one job."""

    causes: list[Row]
    what_if: list[Row]
    steps: list[Row]
    ranks: list[Row]
    warnings: list[str]


def job_budget(ranks: list[Rank]) -> Budget:
    """Return the budget of the mean step, over all steps and ranks."""
    ranks, warnings = _sample(ranks)
    if len(ranks) > 1 and (unmatched := find_waits(ranks)) >= _UNMATCHED_SHARE:
        warnings.append(
            f"{share_text(unmatched, 1)} of the collectives' time matches none in the same "
            "step of another rank, so its waiting counts as `communication`"
        )
    rank_rows = list(map(_rank_row, ranks))
    step_us = float(np.mean([row["step_us"] for row in rank_rows]))
    causes = []
    for cause in CAUSES:
        us = float(np.mean([row[f"{cause}_us"] for row in rank_rows]))
        annotation = _annotation(ranks, cause) if us and cause in _IN_THE_PROGRAM else None
        share = us / step_us if step_us else 0.0
        causes.append({"cause": cause, "us": us, "share": share, "annotation": annotation})
    # With no device's events, there is no telling what overlaps.
    what_if = _what_if(ranks, step_us) if all(rank.host.table.devices for rank in ranks) else []
    return Budget(causes, what_if, _step_rows(ranks), rank_rows, warnings)


def _by_trace(ranks: list[Rank]) -> dict[str, list[Rank]]:
    by_trace = collections.defaultdict(list)
    for rank in ranks:
        by_trace[rank.trace].append(rank)
    return by_trace


def _sample(ranks: list[Rank]) -> tuple[list[Rank], list[str]]:
    """Return at most `_MOST_DEVICES` of each trace's devices, evenly spread, and notes of that."""
    kept, warnings = [], []
    for trace, devices in _by_trace(ranks).items():
        sample = devices[:: math.ceil(len(devices) / _MOST_DEVICES)]
        kept += sample
        if len(sample) < len(devices):
            warnings.append(
                f"the budget covers {len(sample)} of the {len(devices)} devices in {trace}"
            )
    return kept, warnings


def _rank_row(rank: Rank) -> Row:
    steps = rank.host.steps
    return {
        "name": rank.device,
        "trace": rank.trace,
        "loop": steps.names[0],
        "steps": len(steps),
        "step_us": float(steps.period.mean()),
        **{f"{cause}_us": float(rank.per_step[cause].mean()) for cause in CAUSES},
    }


def _step_rows(ranks: list[Rank]) -> list[Row]:
    """Return a row for each step of each trace, with the mean over that trace's devices."""
    rows = []
    for trace, devices in _by_trace(ranks).items():
        steps = devices[0].host.steps
        columns: dict[str, list[Any]] = {
            "trace": [trace] * len(steps),
            "number": steps.numbers,
            "start_us": steps.start.tolist(),
            "step_us": steps.period.tolist(),
        }
        for cause in CAUSES:
            columns[f"{cause}_us"] = np.mean([rank.per_step[cause] for rank in devices], 0).tolist()
        rows += to_rows(columns)
    return rows


def _annotation(ranks: list[Rank], cause: str) -> str | None:
    """Return the name of the annotation that is innermost for most of a cause's time."""
    us_by_name: collections.Counter[str] = collections.Counter()
    total = 0.0
    for rank in ranks:
        host, table = rank.host, rank.host.table
        total += rank.per_step[cause].sum()
        annotations = table.of_kind(Kind.ANNOTATION) & host.loop
        rows = np.flatnonzero(annotations)
        if not len(rows):
            continue
        held = (rank.parts[cause] & host.steps.window).within(table.start[rows], table.end[rows])
        above = table.enclosing(annotations, among=annotations)[rows]
        own = np.bincount(table.name[rows], held, minlength=len(table.names))
        own -= np.bincount(table.name[above[above >= 0]], held[above >= 0], len(table.names))
        for code in np.flatnonzero(own).tolist():
            us_by_name[table.names[code]] += own[code]
    for name, us in us_by_name.most_common(1):
        if us >= _NAMED_SHARE * total:
            return name
    return None


def _what_if(ranks: list[Rank], step_us: float) -> list[Row]:
    """A job goes at the pace of its slowest rank, so only that rank's gain in a step counts."""
    shared = common_steps([rank.host.steps for rank in ranks])

    gains = list(map(replay.gains, ranks))

    def by_rank_and_step(values: list[Array]) -> Array:
        if shared is None:
            return np.array([[steps.mean()] for steps in values])
        return np.array([steps[kept] for steps, kept in zip(values, shared, strict=True)])

    def saved(cause: str) -> Array:
        pairs = zip(ranks, gains, strict=True)
        return by_rank_and_step(
            [_spread(gain[cause], rank.per_step[cause]) for rank, gain in pairs]
        )

    alone = by_rank_and_step([rank.host.steps.period for rank in ranks]) - saved(
        "waiting_for_ranks"
    )
    rows = []
    for cause in CAUSES:
        if cause == "waiting_for_ranks":  # as if every rank were as quick as the typical one
            gain = np.quantile(saved(cause), 0.5, axis=0, method="higher")
        else:
            gain = alone.max(axis=0) - (alone - saved(cause)).max(axis=0)
        gain_us = min(max(float(gain.mean()), 0.0), step_us)
        rows.append({"cause": cause, "step_us": step_us - gain_us, "gain_us": gain_us})
    return sorted(rows, key=lambda row: -row["gain_us"])


def _spread(gain: float, cause: Array) -> Array:
    """Share out a gain over the steps, given the cause's time in each.

    Each step gains its own time of the cause, and an even part of whatever overlap adds or takes.
    """
    weights = np.maximum(cause + (gain - cause.sum()) / len(cause), 0)
    shares: Array = weights * gain / weights.sum() if gain > 0 else np.zeros(len(cause))
    return shares
