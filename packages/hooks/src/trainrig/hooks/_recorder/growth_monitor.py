"""Applies the rules for spikes and drift to finite steps, and reports what they find."""

import math

import torch

from .._core.patterns import label
from .._core.values import dtype_name
from .diagnosis import Diagnosis, Diagnostician
from .ranks import Ranks
from .replay.start import Start
from .reporter import Event, Reporter
from .signals.growth import Drift, DriftRule, Schedule, SpikeRule, overflow_size
from .signals.magnitudes import Magnitude, Magnitudes, Place
from .training import module_of

_NORM = Place("norm")
_SUBJECTS = {
    "input": "the largest value of the batch",
    "output": "the output of {}",
    "gradient": "the gradient of the output of {}",
    "weight": "the weight {}",
    "norm": "the gradient norm",
}


class GrowthMonitor:
    """Neither a spike nor drift stops the run, or changes it."""

    def __init__(self, ranks: Ranks, diagnostician: Diagnostician, reporter: Reporter) -> None:
        self.schedule = Schedule()
        self.last_drift_step: int | None = None
        self._ranks = ranks
        self._diagnostician = diagnostician
        self._reporter = reporter
        self._spikes = SpikeRule()
        self._drift = DriftRule()

    def usual(self) -> Magnitudes:
        """Return the largest of each place in the latest samples."""
        return self._drift.usual()

    def add_step(self, step: int, norm: float, start: Start, previous: Start | None) -> bool:
        """Take a step's gradient norm, and tell whether it is a spike."""
        if self.schedule.doubles_record(_NORM, norm):
            self.schedule.hurry()
        largest = self._spikes.add(norm)
        if largest is None:
            return False

        diagnosis = Diagnosis("backward")
        with diagnosis.noting_failure():
            self._diagnostician.explain_spike(diagnosis, start, previous, self.usual())
            # A few rows by themselves have a noisier gradient than a whole batch.
            self._diagnostician.find_rows_of_spike(diagnosis, start, math.sqrt(norm * largest))
        headline = (
            f"spike. The gradient norm is {norm:.3g}, {norm / largest:.3g} times the largest of "
            "the steps before."
        )
        outcome = "The run goes on, with this update. The stored weights are from before it."
        self._reporter.report(Event(step, "spike", headline, diagnosis, outcome, [start], "growth"))
        return True

    def add_sample(
        self, step: int, magnitudes: Magnitudes, norm: float | None, start: Start
    ) -> None:
        """Take the sample of a step that was no spike."""
        doubled = [self.schedule.doubles_record(place, m.size) for place, m in magnitudes.items()]
        if norm is not None:
            magnitudes[_NORM] = Magnitude(norm, torch.float32)
        drift = self._drift.add(step, magnitudes)

        headline = drift and _headline(drift, magnitudes[drift.place])
        news = self._ranks.gather((any(doubled), headline))
        if any(has_doubled for has_doubled, _ in news):
            self.schedule.hurry()
        headlines = [headline for _, headline in news if headline]
        if headlines:
            self._report_drift(step, headlines[0], drift, magnitudes, start)

    def _report_drift(
        self, step: int, headline: str, drift: Drift | None, now: Magnitudes, start: Start
    ) -> None:
        self.last_drift_step = step
        # Growth among values below 1 is common in a healthy run, and is not where drift begins.
        before = {place: max(m.size, 1) for place, m in drift.before.items()} if drift else {}
        diagnosis = Diagnosis("forward")
        self._diagnostician.explain_growth(diagnosis, now, before)
        if diagnosis.finding is None:
            # The growth is too gentle to trace, so the place that is nearest to overflow must do.
            found = self._ranks.first(drift and drift.place)
            if found and found[1].kind in ("output", "gradient"):
                diagnosis.module = found[1].name
            elif found and found[1].kind == "weight":
                diagnosis.module, diagnosis.phase = module_of(found[1].name), "optimizer"
        outcome = (
            "The run goes on. Consider weight decay, a lower learning rate, a normalisation there, "
            "or a wider type."
        )
        self._reporter.report(Event(step, "drift", headline, diagnosis, outcome, [start], "growth"))


def _headline(drift: Drift, now: Magnitude) -> str:
    subject = _SUBJECTS[drift.place.kind].format(label(drift.place.name))
    overflow = f"it overflows {dtype_name(now.dtype)}"
    if overflow_size(now) < torch.finfo(now.dtype).max:
        overflow = "its square overflows float32"
    return (
        f"drift. After steady growth, {subject} has reached {now.size:.3g}. At this rate "
        f"{overflow} in about {drift.steps_to_overflow} steps."
    )
