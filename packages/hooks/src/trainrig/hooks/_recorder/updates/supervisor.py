"""Checks updates from the optimizer's hooks, and reports those that did harm."""

from collections.abc import Callable, Sequence

from torch.optim import Optimizer

from ..._core.stack import calling_line
from ..diagnosis import Diagnosis
from ..options import Options
from ..ranks import Ranks
from ..replay.replayer import Replayer
from ..replay.start import Start
from ..reporter import Event, Reporter, error_for
from ..signals.magnitudes import Magnitudes, Place
from ..training import Training, weights_of
from .guard import Snapshot, UpdateGuard
from .ruin import RuinCheck, ruin_finding

# How far the weights may have moved since the latest samples in a healthy run.
_ORDINARY_GROWTH = 10

_UNDONE = "The update was undone, so the weights are still good."
_BACK_AT_SNAPSHOT = "The weights are back at the snapshot, before step {}'s update."
_WEIGHTS_ARE_LOST = (
    "The weights are ruined, so the run cannot go on. Resume from a checkpoint; with "
    "snapshot_every= the recorder would have had weights to go back to."
)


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
        self._training = training
        self._replayer = replayer
        self._reporter = reporter
        self._guards = {
            optimizer: UpdateGuard(training, optimizer, options.snapshot_every)
            for optimizer in training.optimizers
        }
        # The first and the last step whose updates have run since the weights were last read.
        self._unchecked: tuple[int, int] | None = None
        self._has_just_updated = False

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

    def note_healthy_step(self) -> None:
        """Such a step vouches for any update just before it."""
        if self._has_just_updated:
            self._reporter.note_progress()
        self._has_just_updated = False

    def doubt_next_update(self) -> None:
        """Guard the coming update, whose gradients are unusual."""
        for guard in self._guards.values():
            guard.check_next()

    def before_update(self, optimizer: Optimizer) -> None:
        """To be called before `optimizer` steps."""
        guard = self._guards[optimizer]
        guard.before()
        if guard.is_checking:  # as the first update always is
            self._training.update_line = calling_line()

    def after_update(self, optimizer: Optimizer, step: int, starts: Sequence[Start]) -> None:
        """To be called after `optimizer` has stepped, on the gradients that `step` completed."""
        guard = self._guards[optimizer]
        places = self.ruin.anywhere() if guard.is_checking else []
        if not places:
            was_checked = guard.is_checking
            has_run = any(weight.grad is not None for weight in weights_of(optimizer))
            if was_checked:
                has_run = any(self._ranks.gather(has_run))
            guard.after(step, sound=has_run)
            self._has_just_updated = has_run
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
        for guard in self._guards.values():
            if guard.snapshot:
                guard.snapshot.restore()
        return self._snapshot_step()

    def report_ruin(
        self, places: list[Place], step: int, starts: Sequence[Start], *, spoiled_step: bool
    ) -> None:
        """Report harm that is found at `step` from an update that cannot be undone.

        With `spoiled_step`, it has just made that step non-finite, so that it is the last update's.
        """
        first_step, last_step = self._unchecked or (step, step)
        self.mark_checked()
        diagnosis = self._diagnosis(places)
        diagnosis.notes.append(
            "The update was not kept, so no op is named. Also suspect code that edits gradients or "
            "weights after the step was checked; inside the step's function it would be traced."
        )
        if not spoiled_step and first_step < last_step:
            diagnosis.notes.append(f"It may be any update from that of step {first_step} on.")

        snapshot_step = self.restore_snapshot()
        weights_are_lost = snapshot_step is None and places[0].kind == "weight"
        if snapshot_step is not None:
            outcome = _BACK_AT_SNAPSHOT.format(snapshot_step)
        elif weights_are_lost:
            outcome = _WEIGHTS_ARE_LOST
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
            weights_are_good=not weights_are_lost,
        )
        self._report(event, ends_run=self._reporter.ends_run or weights_are_lost)

    def report_divergence(
        self,
        step: int,
        diagnosis: Diagnosis,
        starts: Sequence[Start],
        usual: Magnitudes,
        *,
        ends_run: bool,
    ) -> None:
        """Report a step that overflowed on weights that are finite, but far too large."""
        self._note_settings(diagnosis)
        headline = "the updates have blown up the weights, and this step overflows."
        go_back: Callable[[], object] = self.restore_snapshot
        if culprit := self._update_that_blew_up(usual):
            headline = f"its update blew up the weights, so that step {step} overflowed."
            step, before_update = culprit
            outcome, go_back = _UNDONE, before_update.restore
        elif self.has_snapshot:
            outcome = _BACK_AT_SNAPSHOT.format(self._snapshot_step())
        else:
            outcome, ends_run = _WEIGHTS_ARE_LOST, True

        event = Event(
            step, "nonfinite", headline, diagnosis, outcome, starts, "step", weights_are_good=False
        )
        try:
            self._report(event, ends_run=ends_run)
        finally:
            go_back()  # only now, since the file needs the weights that overflow

    def _update_that_blew_up(self, usual: Magnitudes) -> tuple[int, Snapshot] | None:
        """Return the latest update's step and copy, if the weights were as usual before it."""
        if len(self._guards) > 1:  # one optimizer's copy does not vouch for another's weights
            return None
        (guard,) = self._guards.values()
        sizes = [magnitude.size for place, magnitude in usual.items() if place.kind == "weight"]
        limit = _ORDINARY_GROWTH * max([0.1, *sizes])
        was_usual = guard.last_update is not None and guard.last_update[1].largest_weight() <= limit
        return guard.last_update if all(self._ranks.gather(was_usual)) else None

    def _report_undone(
        self, optimizer: Optimizer, step: int, places: list[Place], starts: Sequence[Start]
    ) -> None:
        diagnosis = self._diagnosis(places)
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
            _UNDONE,
            starts,
            replay="update",
            failed_optimizer=list(self._guards).index(optimizer),
        )
        self._report(event, ends_run=self._reporter.ends_run)

    def _diagnosis(self, places: list[Place]) -> Diagnosis:
        diagnosis = Diagnosis("optimizer")
        diagnosis.adopt(ruin_finding(places, *self._training.update_line), None)
        self._note_settings(diagnosis)
        return diagnosis

    def _note_settings(self, diagnosis: Diagnosis) -> None:
        jumps = [jump for guard in self._guards.values() for jump in guard.settings.jumps]
        if jumps:
            diagnosis.notes.append(f"For this update, {' and '.join(dict.fromkeys(jumps))}.")

    def _snapshot_step(self) -> int:
        return min(guard.snapshot_step for guard in self._guards.values())

    def _note_update(self, step: int) -> None:
        first_step, _ = self._unchecked or (step, step)
        self._unchecked = first_step, step

    def _report(self, event: Event, *, ends_run: bool) -> None:
        self._has_just_updated = False
        for guard in self._guards.values():
            guard.settings.reject()
        incident = self._reporter.report(event, ends_run=ends_run)
        if ends_run:
            raise error_for(incident)


def _headline(places: list[Place]) -> str:
    harmed = "the weights" if places[0].kind == "weight" else "its own state"
    return f"the optimizer's update left NaN or Inf in {harmed}."
