"""Deals with a step that NaN or Inf has harmed: has it explained, reports it, and undoes it."""

import math

from .diagnosis import Diagnosis, Diagnostician
from .growth_monitor import GrowthMonitor
from .replay.start import Start
from .reporter import Event, Reporter, error_for
from .signals.vitals import Vitals
from .training import Training
from .updates.skipping import Skipper
from .updates.supervisor import Supervisor
from .window import Window

# After zero gradients have proved harmless, it takes a run this many times as long to look again.
_ZERO_GRADIENT_BACKOFF = 4


class FaultHandler:
    """Each `on_` method concerns the latest step of the `window`, and may raise its incident."""

    def __init__(
        self,
        training: Training,
        diagnostician: Diagnostician,
        reporter: Reporter,
        growth: GrowthMonitor,
        updates: Supervisor,
    ) -> None:
        self.window = Window()
        self.skipper = Skipper(training)
        self._training = training
        self._diagnostician = diagnostician
        self._reporter = reporter
        self._growth = growth
        self._updates = updates
        self._zero_steps = 0
        self._suspicious_zero_steps = 1

    def on_non_finite(self, step: int, vitals: Vitals) -> None:
        """The loss, a buffer or a gradient has NaN or Inf."""
        diagnosis = self._diagnostician.first_impression(vitals)
        starts = list(self.window.starts)
        if diagnosis.phase == "backward" and self._training.scaler and vitals.loss_scale > 1:
            # If the gradients are finite without the scale, the scaler has only to lower it.
            with diagnosis.noting_failure():
                if not self._diagnostician.fails(starts[-1:]):
                    return
        if self._report_ruined_weights(step):
            return

        headline = "NaN or Inf in the gradients, from a finite loss."
        if not math.isfinite(vitals.loss):
            headline = f"the loss is {vitals.loss}."
        elif any(vitals.bad_buffers):
            headline = "NaN or Inf in a buffer, though the loss is finite."
        with diagnosis.noting_failure():
            self._diagnostician.explain_non_finite(diagnosis, starts)
        self._report(step, headline, diagnosis, ends_run=self._reporter.ends_run)

    def on_error(
        self, step: int, error: Exception, diagnosis: Diagnosis, *, ends_run: bool
    ) -> None:
        """A check in the step has raised on meeting a NaN."""
        if not self._report_ruined_weights(step):
            headline = f"NaN or Inf made the step raise {type(error).__name__}."
            self._report(step, headline, diagnosis, ends_run=ends_run or self._reporter.ends_run)

    def on_finite(self, step: int, norm: float | None, start: Start) -> bool:
        """Tell whether an overflow has zeroed every gradient, as x / inf does, and report that."""
        self._zero_steps = self._zero_steps + 1 if norm == 0 else 0
        if self._zero_steps < self._suspicious_zero_steps:
            return False
        diagnosis = self._diagnostician.find_cause(start)
        if diagnosis is None:  # as with a hinge loss that is met
            self._suspicious_zero_steps = _ZERO_GRADIENT_BACKOFF * self._zero_steps
            return False
        headline = "an overflow has made every gradient zero."
        self._report(step, headline, diagnosis, ends_run=self._reporter.ends_run)
        return True

    def drop_gradients(self, *, goes_on: bool) -> None:
        """Keep the window's gradients from the weights."""
        self.window.drop(spoil=goes_on)
        if goes_on:
            self.skipper.skip_update()
        else:
            self.skipper.drop_gradients()

    def _report_ruined_weights(self, step: int) -> bool:
        """If an earlier update is the cause of this bad step, report that, and return True."""
        if not self._updates.has_unchecked_updates:
            return False
        places = self._updates.ruin.anywhere()
        if not places or places[0].kind != "weight":
            return False
        starts = [self.window.starts[-1]]
        self._training.buffers.restore()
        self.drop_gradients(goes_on=not self._reporter.ends_run)
        self._updates.report_ruin(places, step, starts, spoiled_step=True)
        return True

    def _report(self, step: int, headline: str, diagnosis: Diagnosis, *, ends_run: bool) -> None:
        starts = list(self.window.starts)[-diagnosis.step_count :]
        usual = self._growth.usual()
        with diagnosis.noting_failure():
            self._diagnostician.note_divergence(diagnosis, usual)
        self._training.buffers.restore()
        self.drop_gradients(goes_on=not ends_run)
        if diagnosis.has_diverged:
            self._updates.report_divergence(step, diagnosis, starts, usual, ends_run=ends_run)
            return

        follows_drift = self._note_drift(diagnosis)
        outcome = "The update is left out, and the run goes on."
        if ends_run:
            outcome = "No update was made, and the gradients are dropped."
            if not follows_drift and not (diagnosis.finding and diagnosis.finding.op == "weight"):
                outcome += " The weights are still good."
        event = Event(step, "nonfinite", headline, diagnosis, outcome, starts, "step")
        incident = self._reporter.report(event, ends_run=ends_run)
        if ends_run:
            raise error_for(incident)

    def _note_drift(self, diagnosis: Diagnosis) -> bool:
        """Say so if this may be the overflow that an earlier incident foresaw."""
        drift_step = self._growth.last_drift_step
        finding = diagnosis.finding
        if drift_step is None or finding is None or finding.phase == "data":
            return False
        if finding.chain[0].value not in ("Inf", "-Inf"):
            return False
        diagnosis.notes.append(
            f"Drift was reported at step {drift_step}. If this is its end, the batch only tipped "
            "it over, and the weights will soon overflow again; go back to older ones."
        )
        return True
