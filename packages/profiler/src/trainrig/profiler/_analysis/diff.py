"""Compare two runs step for step, allowing for the spread between steps."""

import dataclasses
import math
from typing import Any

from .._files import TraceError
from .._formats.load import Source, load_all
from .._render.text import diff_text
from .drift import Drift, compare
from .measures import Run, Spread
from .tables import JSON_VERSION, Row

_ABSENT = Spread()
# From this factor up, drift is worth a note.
_NOTABLE_DRIFT = 1.05
# Keeps rounding error from passing for a change between runs that have no noise.
_EPSILON_US = 1e-6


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
        return diff_text(self.to_dict(), top)

    def __repr__(self) -> str:
        return self.to_text()


def diff(before: Source, after: Source, *, fail_above: float | None = None) -> Diff:
    """Compare the median step of two traces, trace files or log folders.

    It is a `regression` if the step is slower by more than `fail_above` percent once noise is
    taken off. Noise is the spread between steps, plus any sign that a CPU ran slower as a whole.
    """
    if fail_above is not None and not 0 <= fail_above < math.inf:
        raise ValueError(f"fail_above must be a percentage of 0 or more, got {fail_above}")
    old, new = Run(load_all([before])), Run(load_all([after]))
    if old.has_steps != new.has_steps:
        lacking = new if old.has_steps else old
        raise TraceError(
            f"only {lacking.traces[0].path} has no steps; mark both runs with StepTraceContext"
        )
    drift = compare(old.speed, new.speed)

    totals = _rows("totals", old, new, drift)
    for row in totals:
        row["regression"] = fail_above is not None and _has_regressed(row, old, new, fail_above)
    warnings = [*old.warnings, *new.warnings, *_notes(drift)]
    return Diff(
        regression=any(row["regression"] for row in totals),
        fail_above=fail_above,
        same_work=drift.same_work,
        drift_percent=100 * (drift.factor - 1),
        totals=totals,
        ops=_largest_first(_rows("ops", old, new, drift)),
        scopes=_largest_first(_rows("scopes", old, new, drift)),
        annotations=_largest_first(_rows("annotations", old, new, drift)),
        warnings=list(dict.fromkeys(warnings)),
    )


def _notes(drift: Drift) -> list[str]:
    notes = []
    if drift.same_work is False:
        notes.append("the work changed: the runs differ in their programs or in their calls")
    if drift.factor >= _NOTABLE_DRIFT:
        notes.append(
            f"the machine ran about {drift.factor - 1:.0%} slower in the second run, which counts "
            f"as noise: {drift.evidence}"
        )
    return notes


def _rows(section: str, old: Run, new: Run, drift: Drift) -> list[Row]:
    """Compare each measure of a section that takes any time in either run."""
    old_measures, new_measures = old.section(section), new.section(section)
    rows = []
    for name in old_measures | new_measures:
        before, after = old_measures.get(name, _ABSENT), new_measures.get(name, _ABSENT)
        if not (before.median or after.median or name == "step"):
            continue
        change = after.median - before.median
        noise = _noise(name, before, after, drift)
        row = {
            "name": name,
            "before_us": before.median,
            "after_us": after.median,
            "change_us": change,
            "change_percent": 100 * change / before.median if before.median else None,
            "noise_us": noise,
            "significant": abs(change) > noise + _EPSILON_US,
        }
        rows.append(row)
    return rows


def _largest_first(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (not row["significant"], -abs(row["change_us"])))


def _noise(name: str, before: Spread, after: Spread, drift: Drift) -> float:
    """Return how much of a change in the median may be chance.

    That is as much as would make the two runs' spreads meet. Say that the median goes from 10 ms to
    13. If the old run's high value is 11 and the new run's low value is 12, then 2 of the 3 ms are
    noise. If the machine drifted by 5%, so are 5% of those 11 ms.
    """
    got_slower = after.median > before.median
    slower, faster = (after, before) if got_slower else (before, after)
    # Work that is known to have changed gets less benefit of the doubt.
    faster_at_worst = faster.median if drift.same_work is False else faster.high
    noise = (slower.median - slower.low) + (faster_at_worst - faster.median)
    if got_slower:
        factor = drift.host_factor if name == "idle" else drift.factor
        noise += faster_at_worst * (factor - 1)
    return noise


def _has_regressed(row: Row, old: Run, new: Run, percent: float) -> bool:
    """Whether one of the totals, less its noise, has grown by more than `percent` of a step."""
    before, after = old.section("totals"), new.section("totals")
    judged = ["step"]
    if old.runs_ahead or new.runs_ahead:
        # A step's span is then only its dispatch, and the ops set the pace.
        judged.append("op time")
    step_us = max(before.get(name, _ABSENT).median for name in judged)
    allowed_us = step_us * percent / 100 + _EPSILON_US

    if new.recompiles > old.recompiles:
        judged.append("recompiling")
    # Idle time is free of the ops' noise, but it also grows when they get faster.
    if after["step"].median - before["step"].median > allowed_us and "idle" in before:
        judged.append("idle")
    return bool(row["name"] in judged and row["change_us"] - row["noise_us"] > allowed_us)
