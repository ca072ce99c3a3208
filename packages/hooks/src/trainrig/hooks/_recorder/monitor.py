"""Sees each step and each update of one model, and hands on those that look wrong."""

import contextlib
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .diagnosis import Diagnostician
from .faults import FaultHandler
from .growth_monitor import GrowthMonitor
from .options import Options
from .ranks import Ranks
from .replay.replayer import Replayer
from .replay.start import Start, StepFunction
from .reporter import Log, Reporter
from .signals.magnitudes import Magnitudes, Sample, keep_hooks_uncompiled
from .signals.vitals import Vitals, loss_in, read_vitals
from .training import Training, weights_of
from .updates.supervisor import Supervisor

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
        self._ranks = ranks = Ranks(options.group)
        self._replayer = Replayer(training)
        self._reporter = Reporter(log, training, ranks, options)
        self._diagnostician = Diagnostician(training, ranks, self._replayer)
        self._growth = GrowthMonitor(ranks, self._diagnostician, self._reporter)
        self.updates = Supervisor(training, ranks, options, self._replayer, self._reporter)
        self._faults = FaultHandler(
            training, self._diagnostician, self._reporter, self._growth, self.updates
        )
        self._window = self._faults.window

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
            before = optimizer.register_step_pre_hook(torch.compiler.disable(self._before_step))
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
            return torch.full((), math.nan, device=self.training.device)
        self.finish(loss_in(result))
        return result

    def begin(self, function: StepFunction, batch: Any, step: int) -> None:
        """Keep what the step starts from. `function(batch)` must be able to repeat it."""
        self.stop_sampling()
        self._step, self._log.next_step = step, step + 1
        self._start = Start.now(function, batch, self.training.device)
        self.training.buffers.save()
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

        if not window.is_spoiled:
            self._faults.skipper.cancel()

        if window.is_spoiled and not vitals.bad_forward_passes:
            self._faults.drop_gradients(goes_on=True)
        elif not vitals.is_finite:
            self._faults.on_non_finite(self._step, vitals)
        elif not self._faults.on_finite(self._step, vitals.gradient_norm, self._start):
            self._on_finite(self._start, vitals, magnitudes)

    def explain(self, error: Exception, *, ends_run: bool = False) -> bool:
        """Treat an error from the step as a fault if a NaN caused it, and tell whether one did.

        With `ends_run`, the caller raises the error itself.
        """
        # The other ranks are in the middle of their step, and would not join in a replay.
        can_replay = self._ranks.count == 1 and not isinstance(error, torch.OutOfMemoryError)
        if not (can_replay and isinstance(error, _ERRORS_OF_CHECKS) and self._start):
            return False
        diagnosis = self._diagnostician.find_cause(self._start)
        if diagnosis is None:
            return False
        self._log.history.add(self._step, math.nan, None)
        self._window.add(self._start, float(self.training.loss_scale(self.training.device)))
        self._faults.on_error(self._step, error, diagnosis, ends_run=ends_run)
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
                self._faults.drop_gradients(goes_on=not self._reporter.ends_run)
                places = self.updates.ruin.anywhere()
                self.updates.report_ruin(places, self._step, [start], spoiled_step=False)
                return
            if self._sample_count % _SAMPLES_PER_STATE_CHECK == 0:
                self.updates.mark_checked()

        self.updates.note_healthy_step()
        norm = vitals.gradient_norm
        if norm is not None and self._growth.add_step(self._step, norm, start, self._previous):
            self.updates.doubt_next_update()
            return
        if magnitudes is not None:
            self._growth.add_sample(self._step, magnitudes, norm, start)
        self._previous = start

    # Updates

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if self._is_in_function:
            raise TypeError(
                "the function given to recorder.run steps the optimizer, so its gradients cannot "
                "be checked before the update; call optimizer.step() after recorder.run"
            )
        if self.is_replaying:
            return None
        self._faults.skipper.before_update(optimizer)
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._before_update_of(optimizer, kwargs["closure"])}
        if len(args) == 2 and callable(args[1]):
            return (args[0], self._before_update_of(optimizer, args[1])), kwargs
        self.updates.before_update(optimizer)
        return None

    def _before_update_of(
        self, optimizer: Optimizer, closure: Callable[[], Any]
    ) -> Callable[[], Any]:
        """Lightning runs the whole step in a closure, so the update only begins after that."""
        has_begun = False

        def closure_then_update() -> Any:
            nonlocal has_begun
            loss = closure()
            self._faults.skipper.before_update(optimizer)
            if not has_begun:  # LBFGS calls its closure many times
                has_begun = True
                self.updates.before_update(optimizer)
            return loss

        return closure_then_update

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
