"""Compare two runs step for step, allowing for the spread between steps."""

import dataclasses
import math
from typing import Any, Literal

from .._files import TraceError
from .._formats.load import Source, load_all
from .._formats.trace import table_of
from .._render.diff_text import diff_text
from .counted_change import compare_work
from .drift import Drift, compare
from .measures import Run, Spread
from .tables import JSON_VERSION, Row
from .timing_change import compare_means

Verdict = Literal["regression", "ok", "inconclusive"]

DEFAULT_PERCENT = 10
_ABSENT = Spread()
# From this factor up, drift is worth a note.
_NOTABLE_DRIFT = 1.05
# Keeps rounding error from passing for a change between runs that have no noise.
_EPSILON_US = 1e-6


@dataclasses.dataclass(frozen=True, repr=False)
class Diff:
    """What `diff` returns. Printing it gives its text.

    The lists and dicts are those of `trainrig-profile diff --json`. Times are in microseconds.

    Attributes:
        verdict: "regression" if a slowdown above the limit was shown, "ok" if it was ruled out, and
            "inconclusive" if neither.
        regression: Whether one was shown and `fail_above` was given.
        fail_above: The limit that was given, in percent.
        doubts: Sentences that say why the verdict is inconclusive.
        warnings: Sentences about what the traces lack, and about the machines.
        totals: The change in the median step, and in its idle, op and recompiling time.
        mean_step: The mean step of both runs.
        work: The change in a step's calls, FLOPs and bytes, in all and by op.
        ops: The change by op. Significant changes come first, and then larger ones.
        scopes: The same by scope.
        annotations: The same by annotation.
        hardware: The models of device that each run names.
        same_work: Whether both ran the same XLA programs on a CPU, or None for any other trace.
        drift_percent: How much of a slowdown was put down to the machine.
    """

    verdict: Verdict
    regression: bool
    fail_above: float | None
    same_work: bool | None
    drift_percent: float
    totals: list[dict[str, Any]]
    ops: list[dict[str, Any]]
    scopes: list[dict[str, Any]]
    annotations: list[dict[str, Any]]
    warnings: list[str]
    mean_step: dict[str, Any]
    work: dict[str, Any]
    hardware: dict[str, list[str]]
    doubts: list[str]

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "verdict" not in state:  # a pickle of release 0.1.0
            vars(self).update(verdict="regression", mean_step={}, work={}, hardware={}, doubts=[])
            if not state["regression"]:
                doubt = "an earlier release made this diff, which compared only medians"
                vars(self).update(verdict="inconclusive", doubts=[doubt])
        vars(self).update(state)

    def to_dict(self) -> dict[str, Any]:
        """Return what `diff --json` prints."""
        return {"version": JSON_VERSION, **vars(self)}

    def to_text(self, *, top: int = 10) -> str:
        """Return what `diff` prints, with at most `top` rows in each table."""
        return diff_text(self.to_dict(), top)

    def __repr__(self) -> str:
        return self.to_text()


def diff(before: Source, after: Source, *, fail_above: float | None = None) -> Diff:
    """Compare the steps of two runs, allowing for noise.

    The verdict is "regression" if the median or the mean step is slower by more than the limit
    beyond noise, or if the counted work has grown that much and the times cannot clear it. It is
    "ok" if such a slowdown is ruled out, and otherwise "inconclusive".

    Args:
        before: A `Trace`, a trace file, or a log folder with one trace for each rank.
        after: The same for the run to judge.
        fail_above: The limit, in percent. Without it the verdict uses 10, and `regression` stays
            false, since nothing was asked to fail.

    Raises:
        TraceError: If a trace cannot be read, has nothing to compare, or is the only one of the two
            with steps.
        ValueError: If `fail_above` is negative or not finite.
    """
    if fail_above is not None and not 0 <= fail_above < math.inf:
        raise ValueError(f"fail_above must be a percentage of 0 or more, got {fail_above}")
    old, new = Run(load_all([before])), Run(load_all([after]))
    if old.has_steps != new.has_steps:
        lacking = new if old.has_steps else old
        raise TraceError(
            f"only {lacking.traces[0].path} has no steps; mark both runs with StepTraceContext"
        )
    machine = compare(old.speed, new.speed)
    drift = _with_contention(machine, new)
    percent = DEFAULT_PERCENT if fail_above is None else fail_above
    judgement = _Judgement(old, new, drift, percent / 100)

    has_limit = fail_above is not None
    totals = _rows("totals", old, new, drift)
    for row in totals:
        row["regression"] = _has_regressed(row, old, new, percent)
    mean_step = {
        "before_us": judgement.mean.before_us,
        "after_us": judgement.mean.after_us,
        "regression": judgement.mean_has_regressed(),
    }
    work = {
        "change_percent": 100 * judgement.work.growth,
        "regression": judgement.work_has_regressed(),
        "totals": judgement.work.totals,
        "ops": judgement.work.ops,
    }
    judged = (*totals, mean_step, work)
    is_shown = any(row["regression"] for row in judged)
    for row in judged:
        row["regression"] &= has_limit

    hardware = {"before": _hardware(old), "after": _hardware(new)}
    unlike = _unlike(old, new)
    warnings = [*old.warnings, *new.warnings, *unlike, *_notes(machine, old, new)]
    doubts = [*old.doubts, *new.doubts] or judgement.doubts()
    if has_limit and doubts and not (is_shown or old.doubts or new.doubts):
        warnings.append(f"inconclusive: {'; '.join(doubts)}")
    doubts = [] if is_shown else list(dict.fromkeys([*unlike, *doubts]))
    return Diff(
        verdict=_verdict(doubts, is_shown=is_shown),
        regression=is_shown and has_limit,
        fail_above=fail_above,
        same_work=machine.same_work,
        drift_percent=100 * (machine.factor - 1),
        totals=totals,
        ops=_largest_first(_rows("ops", old, new, drift)),
        scopes=_largest_first(_rows("scopes", old, new, drift)),
        annotations=_largest_first(_rows("annotations", old, new, drift)),
        warnings=list(dict.fromkeys(warnings)),
        mean_step=mean_step,
        work=work,
        hardware=hardware,
        doubts=doubts,
    )


def _verdict(doubts: list[str], *, is_shown: bool) -> Verdict:
    if is_shown:
        return "regression"
    return "inconclusive" if doubts else "ok"


def _with_contention(drift: Drift, new: Run) -> Drift:
    """Excuse the second run's waits for a core as well. The first run's excuse nothing."""
    if new.contention < _NOTABLE_DRIFT:
        return drift
    factor, host_factor = drift.factor * new.contention, drift.host_factor * new.contention
    return drift._replace(factor=factor, host_factor=host_factor)


class _Judgement:
    """What the mean step and the counted work say, given a limit such as 0.1 for 10%."""

    def __init__(self, old: Run, new: Run, drift: Drift, limit: float) -> None:
        self.mean = compare_means(old.step_times, new.step_times)
        self.work = compare_work(old.counts, new.counts)
        self._old, self._new, self._drift = old, new, drift
        self._limit = limit
        self._allowed = 1 + limit + _EPSILON_US
        self._work_has_grown = self.work.growth - self.work.doubt > limit

    def mean_has_regressed(self) -> bool:
        """Whether the steps take longer in all, by more than the machine can explain."""
        return self.mean.least / max(self._drift.factor, self._drift.host_factor) > self._allowed

    def work_has_regressed(self) -> bool:
        """Whether there is more work, which the times cannot show to be harmless."""
        if not self._work_has_grown or self._times_rule_it_out():
            return False
        if self._old.doubts or self._new.doubts:  # the counts may be off too, so both must agree
            return self.mean.after_us > self.mean.before_us * self._allowed
        return True

    def _times_rule_it_out(self) -> bool:
        # A busy machine may have made the first run look slow. The second would only look worse.
        return self.mean.most * self._old.contention <= self._allowed

    def doubts(self) -> list[str]:
        """Say why a slowdown above the limit cannot be ruled out, if it cannot."""
        if not self._times_rule_it_out():
            most = self.mean.most * self._old.contention - 1
            doubt = "there are too few steps to tell"
            if math.isfinite(most):
                doubt = f"the mean step may be up to {most:.0%} slower"
            doubt += "; record more steps, on a quieter machine"
            return [doubt, *_missing_shapes(self._old, self._new)]
        if self._work_has_grown and any(table_of(trace).on_cpu for trace in self._new.traces):
            return [
                f"a step does {self.work.growth:.0%} more work in no more time, which a CPU that "
                "ran faster would explain too"
            ]
        return []


def _missing_shapes(old: Run, new: Run) -> list[str]:
    """Say if the counts could not have shown a larger batch, and how to record so that they can."""
    lacking = [run for run in (old, new) if not run.counts.has_shapes]
    if not lacking:
        return []
    which = "neither run has shapes"
    if len(lacking) == 1:
        which = f"the {'first' if lacking[0] is old else 'second'} run has no shapes"
    doubt = f"{which}, so a larger batch cannot be counted as more work"
    if any(run.counts.has_torch_calls for run in lacking):
        doubt += ": pass shapes=True to record(), or record_shapes=True to torch's profiler"
    return [doubt]


def _hardware(run: Run) -> list[str]:
    return sorted({name for trace in run.traces for name in table_of(trace).columns.hardware})


def _unlike(old: Run, new: Run) -> list[str]:
    """Say how the runs differ in what they ran on."""
    notes = []
    before, after = _hardware(old), _hardware(new)
    if not (before and after):  # the kinds of device are always known
        before, after = _kinds_of_device(old), _kinds_of_device(new)
    if before != after:
        notes.append(
            f"the runs used different hardware: {', '.join(before)}, and then {', '.join(after)}"
        )
    if len(old.traces) != len(new.traces):
        notes.append(
            f"the runs differ in their ranks: {len(old.traces)}, and then {len(new.traces)}"
        )
    return notes


def _kinds_of_device(run: Run) -> list[str]:
    """Return such as ["GPU"], for devices such as "/device:GPU:0"."""
    devices = [device for trace in run.traces for device in table_of(trace).devices]
    return sorted({device.split(":")[1] for device in devices}) or ["no device"]


def _notes(drift: Drift, old: Run, new: Run) -> list[str]:
    notes = []
    if drift.same_work is False:
        notes.append("the work changed: the runs differ in their programs or in their calls")
    if new.counts.has_torch_calls and old.counts.has_shapes != new.counts.has_shapes:
        notes.append(
            f"only the {'first' if old.counts.has_shapes else 'second'} run recorded shapes, which "
            "lengthens a step of very small ops; record both in the same way"
        )
    if drift.factor >= _NOTABLE_DRIFT:
        notes.append(
            f"the machine ran about {drift.factor - 1:.0%} slower in the second run, which counts "
            f"as noise: {drift.evidence}"
        )
    for which, run in (("first", old), ("second", new)):
        if run.contention >= _NOTABLE_DRIFT:
            notes.append(
                f"the {which} run shows signs of a busy machine, which may have added "
                f"{run.contention - 1:.0%} to its times, which counts as noise"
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
