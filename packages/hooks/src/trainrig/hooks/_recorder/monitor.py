"""Sees each step of one model, and deals with those that are not finite."""

import contextlib
import math
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .diagnosis import Diagnosis, Diagnostician
from .growth_monitor import GrowthMonitor
from .options import Options
from .ranks import Ranks
from .replay.replayer import Replayer
from .replay.start import SavedBuffers, Start, StepFunction
from .reporter import Event, Log, Reporter, error_for
from .signals.magnitudes import Magnitudes, Sample, keep_hooks_uncompiled
from .signals.vitals import Vitals, loss_in, read_vitals
from .training import Training, weights_of
from .updates.supervisor import Supervisor
from .window import Window

# The optimizer's state is twice the size of the weights, and seldom goes bad without them.
_SAMPLES_PER_STATE_CHECK = 4

# What `Categorical`, `binary_cross_entropy`, an `assert` or a watch raises on meeting a NaN.
_ERRORS_OF_CHECKS = (ValueError, RuntimeError, AssertionError, FloatingPointError)


class Monitor:
    """`run` does a whole step. A loop that runs the step itself calls `begin` and `finish`."""

    def __init__(self, training: Training, log: Log, options: Options) -> None:
        if not training.trained_weights():
            raise ValueError("expected an optimizer with weights to train, got none")
        keep_hooks_uncompiled()
        self.training = training
        self._log = log
        self._options = options
        self._ranks = ranks = Ranks(options.group)
        self._buffers = SavedBuffers(training.modules)
        self._replayer = Replayer(training, self._buffers)
        self._reporter = Reporter(log, training, ranks)
        self._diagnostician = Diagnostician(training, ranks, self._replayer)
        self._growth = GrowthMonitor(ranks, self._diagnostician, self._reporter)
        self.updates = Supervisor(training, ranks, options, self._replayer, self._reporter)
        self._window = Window()

        # The latest step, and the last finite one before it.
        self._step = 0
        self._start: Start | None = None
        self._previous: Start | None = None
        self._sample: Sample | None = None
        self._sample_count = 0
        self._sample_hooks = contextlib.ExitStack()
        self._is_in_function = False

        self._optimizer_hooks = contextlib.ExitStack()
        for optimizer in training.optimizers:
            # The optimizer's step may be compiled, and our hooks are no part of its graph.
            before = optimizer.register_step_pre_hook(torch.compiler.disable(self._before_update))
            after = optimizer.register_step_post_hook(torch.compiler.disable(self._after_update))
            self._optimizer_hooks.enter_context(before)
            self._optimizer_hooks.enter_context(after)

    @property
    def is_replaying(self) -> bool:
        """Whether the step that runs now is one of ours, and not the loop's."""
        return self._replayer.is_running

    # Steps

    def run(self, function: StepFunction, batch: Any, step: int) -> Any:
        """Return `function(batch)`, or a NaN loss if a check in it raised and the run goes on."""
        if self._is_in_function or self.is_replaying:
            raise TypeError("recorder.run was called from inside the function that it runs")
        self.begin(function, batch, step)
        self._is_in_function = True
        try:
            try:
                result = function(batch)
            finally:
                self._is_in_function = False
                self.stop_sampling()
        except _ERRORS_OF_CHECKS as error:
            if not self.explain(error):
                raise
            return torch.full((), math.nan, device=self._device())
        self.finish(loss_in(result))
        return result

    def begin(self, function: StepFunction, batch: Any, step: int) -> None:
        """Keep what the step starts from. `function(batch)` must be able to repeat it."""
        self.stop_sampling()
        self._step = step
        self._start = Start.now(function, batch, self._device())
        self._buffers.save()
        self._sample = Sample() if self._growth.schedule.is_due() else None
        if self._sample:
            self._sample_hooks.enter_context(self._sample.of_step(self.training.modules, batch))

    def stop_sampling(self) -> None:
        """Take off the module hooks, if this step has any."""
        self._sample_hooks.close()

    def finish(self, loss: Tensor) -> None:
        """Judge the step that has just run its backward pass."""
        self.stop_sampling()
        assert self._start is not None
        vitals, magnitudes = self._read(loss)
        self._log.history.add(self._step, vitals.loss, vitals.gradient_norm)
        window = self._window
        window.add(self._start, vitals.loss_scale)
        window.has_gradients = window.has_gradients or vitals.gradient_norm is not None

        if window.is_spoiled and math.isfinite(vitals.loss):
            self._drop_gradients(goes_on=True)
        elif not vitals.is_finite:
            self._on_non_finite(vitals)
        else:
            self._on_finite(self._start, vitals, magnitudes)

    def explain(self, error: Exception, *, ends_run: bool = False) -> bool:
        """Treat an error from the step as a fault if a NaN caused it, and tell whether one did.

        With `ends_run`, the caller raises the error itself.
        """
        # The other ranks are in the middle of their step, and would not join in a replay.
        can_replay = self._ranks.count == 1 and not isinstance(error, torch.OutOfMemoryError)
        if not (can_replay and isinstance(error, _ERRORS_OF_CHECKS) and self._start):
            return False
        diagnosis = self._diagnostician.explain_error(self._start)
        if diagnosis is None:
            return False
        self._log.history.add(self._step, math.nan, None)
        self._window.add(self._start, float(self.training.loss_scale(self._device())))
        headline = f"NaN or Inf made the step raise {type(error).__name__}."
        if not self._report_ruined_weights():
            self._report_fault(headline, diagnosis, ends_run=ends_run or self._options.raises)
        return True

    def _read(self, loss: Tensor) -> tuple[Vitals, Magnitudes | None]:
        sample, self._sample = self._sample, None
        if sample is None:
            return read_vitals(self.training, self._ranks, loss)[0], None
        self._sample_count += 1
        with_state = self._sample_count % _SAMPLES_PER_STATE_CHECK == 0
        sample.add_weights(self.training, with_state=with_state)
        vitals, numbers = read_vitals(self.training, self._ranks, loss, sample.numbers())
        return vitals, sample.parse(numbers, vitals.loss_scale)

    def _on_finite(self, start: Start, vitals: Vitals, magnitudes: Magnitudes | None) -> None:
        if magnitudes is not None:
            # Ruin that no loss has felt yet, as in an embedding's unused row.
            if any(self._ranks.gather(bool(self.updates.ruin.own(magnitudes)))):
                self._drop_gradients(goes_on=not self._options.raises)
                places = self.updates.ruin.anywhere()
                self.updates.report_ruin(places, self._step, [start], spoiled_step=False)
                return
            if self._sample_count % _SAMPLES_PER_STATE_CHECK == 0:
                self.updates.mark_checked()

        norm = vitals.gradient_norm
        if norm is not None and self._growth.add_step(self._step, norm, start, self._previous):
            self.updates.doubt_next_update()
            return
        if magnitudes is not None:
            self._growth.add_sample(self._step, magnitudes, norm, start)
        self._previous = start

    def _on_non_finite(self, vitals: Vitals) -> None:
        diagnosis = self._diagnostician.first_impression(vitals)
        starts = list(self._window.starts)
        if diagnosis.phase == "backward" and self.training.scaler and vitals.loss_scale > 1:
            # If the gradients are finite without the scale, the scaler has only to lower it.
            with diagnosis.noting_failure():
                if not self._diagnostician.fails(starts[-1:]):
                    return
        if self._report_ruined_weights():
            return

        headline = "NaN or Inf in the gradients, from a finite loss."
        if diagnosis.phase == "forward":
            headline = f"the loss is {vitals.loss}."
        with diagnosis.noting_failure():
            self._diagnostician.explain_non_finite(diagnosis, starts)
            self._diagnostician.note_divergence(diagnosis, self._growth.usual())
        self._report_fault(headline, diagnosis, ends_run=self._options.raises)

    def _report_ruined_weights(self) -> bool:
        """If an earlier update is the cause of this bad step, report that, and return True."""
        if not self.updates.has_unchecked_updates:
            return False
        places = self.updates.ruin.anywhere()
        if not places or places[0].kind != "weight":
            return False
        starts = [self._window.starts[-1]]
        self._buffers.restore()
        self._drop_gradients(goes_on=not self._options.raises)
        self.updates.report_ruin(places, self._step, starts, spoiled_step=True)
        return True

    def _report_fault(self, headline: str, diagnosis: Diagnosis, *, ends_run: bool) -> None:
        starts = list(self._window.starts)[-diagnosis.step_count :]
        self._buffers.restore()
        self._drop_gradients(goes_on=not ends_run)
        has_diverged = diagnosis.phase == "optimizer"
        outcome = "The update is left out, and the run goes on."
        if ends_run:
            outcome = "No update was made, and the gradients are dropped."
            if not has_diverged and not (diagnosis.finding and diagnosis.finding.op == "weight"):
                outcome += " The weights are still good."
        if has_diverged and self.updates.has_snapshot:
            outcome += " The model is back at its snapshot."

        event = Event(self._step, "nonfinite", headline, diagnosis, outcome, starts, "step")
        incident = self._reporter.report(event, ends_run=ends_run)
        if has_diverged:
            self.updates.restore_snapshot()  # only now, since the file needs the step's own weights
        if ends_run:
            raise error_for(incident)

    def _drop_gradients(self, *, goes_on: bool) -> None:
        """Leave the optimizers nothing to apply. They pass over a weight without a gradient."""
        self._window.drop(spoil=goes_on)
        for weight in self.training.named_weights().values():
            weight.grad = None
        if self.training.scaler and goes_on:
            # A scaler refuses to step without gradients, and skips the update for a NaN.
            for optimizer in self.training.optimizers:
                weight = next(weight for weight in weights_of(optimizer) if weight.requires_grad)
                weight.grad = torch.full_like(weight, math.nan)

    def _device(self) -> torch.device:
        device: torch.device = self.training.optimizers[0].param_groups[0]["params"][0].device
        return device

    # Updates

    def _before_update(self, optimizer: Optimizer, *call: Any) -> None:
        if self._is_in_function:
            raise TypeError(
                "the function given to recorder.run steps the optimizer, so its gradients cannot "
                "be checked before the update; call optimizer.step() after recorder.run"
            )
        if not self.is_replaying:
            self.updates.before_update(optimizer)

    def _after_update(self, optimizer: Optimizer, *call: Any) -> None:
        if self.is_replaying:
            return
        saw_no_gradients = self._window.length and not self._window.has_gradients
        self._window.end()
        if saw_no_gradients and any(weight.grad is not None for weight in weights_of(optimizer)):
            warnings.warn(
                "the flight recorder saw no gradients before this update, and so has not checked "
                "them; call backward() inside the function given to recorder.run",
                RuntimeWarning,
                stacklevel=1,
            )
        self.updates.after_update(optimizer, self._step, [self._start] if self._start else [])

    # The end

    def check_weights(self) -> None:
        """Look at what the latest updates did, which no later step may come to show."""
        if not self.updates.has_unchecked_updates:
            return
        if places := self.updates.ruin.anywhere():
            starts = [self._start] if self._start else []
            self.updates.report_ruin(places, self._step, starts, spoiled_step=False)
        self.updates.mark_checked()

    def detach(self) -> None:
        """Take all hooks off."""
        self.stop_sampling()
        self._optimizer_hooks.close()
