"""Checks updates from the optimizer's hooks, and reports those that did harm."""

import inspect
from collections.abc import Sequence

from torch.optim import Optimizer

from ..diagnosis import Diagnosis
from ..options import Options
from ..ranks import Ranks
from ..replay.replayer import Replayer
from ..replay.start import Start
from ..reporter import Event, Reporter, error_for
from ..signals.magnitudes import Place
from ..training import Training, weights_of
from .guard import UpdateGuard
from .ruin import RuinCheck, ruin_finding


class Supervisor:
    """A guarded update is undone at once. Any other is found out later, by its effects."""

    def __init__(
        self,
        training: Training,
        ranks: Ranks,
        options: Options,
        replayer: Replayer,
        reporter: Reporter,
    ) -> None:
        self.ruin = RuinCheck(training, ranks)
        self._ranks = ranks
        self._options = options
        self._replayer = replayer
        self._reporter = reporter
        self._guards = {
            optimizer: UpdateGuard(training, optimizer, options.snapshot_every)
            for optimizer in training.optimizers
        }
        # The first and the last step whose updates have run since the weights were last read.
        self._unchecked: tuple[int, int] | None = None

    @property
    def has_unchecked_updates(self) -> bool:
        """Whether any update has run since the weights were last found sound."""
        return self._unchecked is not None

    @property
    def has_snapshot(self) -> bool:
        """Whether there are weights to go back to."""
        return all(guard.snapshot for guard in self._guards.values())

    def mark_checked(self) -> None:
        """Note that the weights have just been found sound."""
        self._unchecked = None

    def doubt_next_update(self) -> None:
        """Guard the coming update, whose gradients are unusual."""
        for guard in self._guards.values():
            guard.check_next()

    def before_update(self, optimizer: Optimizer) -> None:
        """To be called before `optimizer` steps."""
        self._guards[optimizer].before()

    def after_update(self, optimizer: Optimizer, step: int, starts: Sequence[Start]) -> None:
        """To be called after `optimizer` has stepped, on the gradients that `step` completed."""
        guard = self._guards[optimizer]
        places = self.ruin.anywhere() if guard.is_checking else []
        if not places:
            was_checked = guard.is_checking
            has_run = any(weight.grad is not None for weight in weights_of(optimizer))
            guard.after(step, sound=any(self._ranks.gather(has_run)) if was_checked else has_run)
            self._note_update(step)
            if was_checked:
                self.mark_checked()
            return

        before_update = guard.before_update
        guard.after(step, sound=False)
        if all(self._ranks.gather(before_update is not None)) and before_update:
            before_update.restore()
            earlier_places = self.ruin.anywhere()
            if not earlier_places:
                self._report_undone(optimizer, step, places, starts)
                return
            places = earlier_places
        else:
            self._note_update(step)
        self.report_ruin(places, step, starts, spoiled_step=False)

    def restore_snapshot(self) -> int | None:
        """Go back to the snapshot, and return the step whose update it precedes. None if none."""
        if not self.has_snapshot:
            return None
        guards = self._guards.values()
        for guard in guards:
            if guard.snapshot:
                guard.snapshot.restore()
        return min(guard.snapshot_step for guard in guards)

    def report_ruin(
        self, places: list[Place], step: int, starts: Sequence[Start], *, spoiled_step: bool
    ) -> None:
        """Report harm that is found at `step` from an update that cannot be undone.

        With `spoiled_step`, it has just made that step non-finite, so that it is the last update's.
        """
        first_step, last_step = self._unchecked or (step, step)
        self.mark_checked()
        diagnosis = self._diagnosis(places, next(iter(self._guards)))
        diagnosis.notes.append(
            "The update was not kept, so no op is named; other code that writes to the weights "
            "between steps would look the same."
        )
        if not spoiled_step and first_step < last_step:
            diagnosis.notes.append(f"It may be any update from that of step {first_step} on.")

        snapshot_step = self.restore_snapshot()
        weights_are_lost = snapshot_step is None and places[0].kind == "weight"
        if snapshot_step is not None:
            outcome = f"The weights are back at the snapshot, before step {snapshot_step}'s update."
        elif weights_are_lost:
            outcome = (
                "The weights are ruined, so the run cannot go on. Resume from a checkpoint; with "
                "snapshot_every= the recorder would have had weights to go back to."
            )
        else:
            outcome = "The weights are finite, but those concerned may no longer train."
            self.ruin.accept(places)

        event = Event(
            last_step,
            "nonfinite",
            _headline(places),
            diagnosis,
            outcome,
            starts,
            replay="step" if weights_are_lost and spoiled_step else None,
            weights_are_finite=not weights_are_lost,
        )
        self._report(event, ends_run=self._options.raises or weights_are_lost)

    def _report_undone(
        self, optimizer: Optimizer, step: int, places: list[Place], starts: Sequence[Start]
    ) -> None:
        diagnosis = self._diagnosis(places, optimizer)
        harmed_module = diagnosis.module
        with diagnosis.noting_failure():
            if found := self._ranks.first(self._replayer.trace_update(optimizer)):
                diagnosis.adopt(found[1], None)
                diagnosis.recurrence = "repeats"
            else:
                diagnosis.recurrence = "transient"
        diagnosis.module, diagnosis.phase = harmed_module, "optimizer"
        event = Event(
            step,
            "nonfinite",
            _headline(places),
            diagnosis,
            "The update was undone, so the weights are still good.",
            starts,
            replay="update",
            failed_optimizer=list(self._guards).index(optimizer),
        )
        self._report(event, ends_run=self._options.raises)

    def _diagnosis(self, places: list[Place], optimizer: Optimizer) -> Diagnosis:
        code = inspect.unwrap(type(optimizer).step).__code__
        diagnosis = Diagnosis("optimizer")
        diagnosis.adopt(ruin_finding(places, code.co_filename, code.co_firstlineno), None)
        return diagnosis

    def _note_update(self, step: int) -> None:
        first_step, _ = self._unchecked or (step, step)
        self._unchecked = first_step, step

    def _report(self, event: Event, *, ends_run: bool) -> None:
        incident = self._reporter.report(event, ends_run=ends_run)
        if ends_run:
            raise error_for(incident)


def _headline(places: list[Place]) -> str:
    harmed = "the weights" if places[0].kind == "weight" else "its own state"
    return f"the optimizer's update left NaN or Inf in {harmed}."
