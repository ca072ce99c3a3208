"""Finds the cause of a bad step by running it again, on all ranks together."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._core.attachment import eager
from .._core.patterns import label
from .._core.stack import Phase
from .._core.values import all_finite, floats, widened
from .._find_nan.finding import Finding
from .incidents.incident import Recurrence
from .ranks import Ranks
from .replay.replayer import Replayer
from .replay.rows import row_count, rows_with_bad_values, search_rows, with_only
from .replay.start import Start
from .signals.growth_origin import growth_origin
from .signals.magnitudes import Magnitudes, Place, Sample
from .signals.vitals import Vitals, read_vitals
from .training import Training, module_of

# A fault in an earlier phase on one rank causes those in the later phases on the others.
_PHASE_ORDER = ("data", "forward", "backward", "optimizer", "communication")
_DIVERGED_GROWTH = 1000


@dataclass
class Diagnosis:
    """What is known of a cause. `culprit` is an index among the ranks, and `notes` are sentences.

    `step_count` is how many of the latest steps it takes to bring the fault about.
    """

    phase: Phase
    finding: Finding | None = None
    module: str | None = None
    culprit: int | None = None
    rows: tuple[int, ...] | None = None
    recurrence: Recurrence | None = None
    notes: list[str] = field(default_factory=list)
    step_count: int = 1
    # The ranks whose loss was bad. The others can only have caught the fault from these.
    suspects: list[int] = field(default_factory=list)
    # For a finite growth, the sizes that it was measured against.
    usual: dict[Place, float] | None = None

    def adopt(self, finding: Finding, culprit: int | None) -> None:
        """Take `finding` as the cause."""
        self.finding, self.module, self.phase = finding, finding.module, finding.phase
        self.culprit = culprit

    @contextlib.contextmanager
    def noting_failure(self) -> Iterator[None]:
        """A replay may fail, as for want of memory. The incident and the run must survive."""
        try:
            yield
        except Exception as error:
            reason, _, _ = str(error).partition("\n")
            self.notes.append(f"A replay failed, with {type(error).__name__}: {reason}")


class Diagnostician:
    """Each method that takes a `Diagnosis` adds to it, so a failure halfway loses nothing."""

    def __init__(self, training: Training, ranks: Ranks, replayer: Replayer) -> None:
        self._training = training
        self._ranks = ranks
        self._replayer = replayer

    def fails(self, starts: Sequence[Start]) -> bool:
        """Tell whether these steps, compiled if they were, go bad on any rank."""
        with self._replayer.trial():
            loss = self._replayer.run(starts)
            vitals, _ = read_vitals(self._training, self._ranks, loss)
        return not vitals.is_finite

    def first_impression(self, vitals: Vitals) -> Diagnosis:
        """Return what a non-finite step shows without a replay."""
        suspects = [index for index, loss in enumerate(vitals.losses) if not math.isfinite(loss)]
        if suspects:
            return Diagnosis("forward", culprit=suspects[0], suspects=suspects)
        return Diagnosis("backward")

    def explain_non_finite(self, diagnosis: Diagnosis, window: Sequence[Start]) -> None:
        """Find the op at fault, whether the fault repeats, and the rows behind it."""
        # The last step nearly always does it alone. A sum of gradients can need the whole window.
        candidates = [window[-1:], window] if len(window) > 1 else [window]
        for starts in candidates:
            if self._trace(diagnosis, starts):
                diagnosis.recurrence = "repeats"
                break
            if self.fails(starts):
                with eager:
                    diagnosis.recurrence = "repeats" if self.fails(starts) else "compiled_only"
                break
        else:
            diagnosis.recurrence = "transient"
            starts = window[-1:]

        diagnosis.step_count = len(starts)
        if diagnosis.finding is None:
            self._name_bad_gradient(diagnosis)
        if diagnosis.recurrence != "transient" and len(starts) == 1:
            self._find_rows(diagnosis, starts[0])

    def explain_error(self, start: Start) -> Diagnosis | None:
        """Return the diagnosis of a step that raised, if a NaN or Inf made it."""
        diagnosis = Diagnosis("forward", recurrence="repeats")
        with diagnosis.noting_failure():  # an error with another cause comes again
            if self._trace(diagnosis, [start]):
                self._find_rows(diagnosis, start)
        return diagnosis if diagnosis.finding else None

    def note_divergence(self, diagnosis: Diagnosis, usual: Magnitudes) -> None:
        """Say so if the op only overflowed because the updates had blown up the weights."""
        sample = Sample()
        sample.add_weights(self._training)
        blown_up = []
        for place, now in sample.read().items():
            if place.kind == "weight" and place in usual:
                before = usual[place].size
                if now.size > _DIVERGED_GROWTH * max(before, 0.1):
                    blown_up.append((now.size, before, place.name))
        if found := self._ranks.first(max(blown_up, default=None)):
            size, before, name = found[1]
            diagnosis.phase = "optimizer"
            diagnosis.notes.append(
                f"The latest updates took {name} from {before:.3g} to {size:.3g}, so the run had "
                "diverged before this step. Lower the learning rate, and go back to older weights."
            )

    def explain_spike(
        self, diagnosis: Diagnosis, start: Start, previous: Start | None, usual: Magnitudes
    ) -> None:
        """Find where the step departs from the `usual` magnitudes."""
        now = self._replayer.sample(start)
        sizes = {place: magnitude.size for place, magnitude in usual.items()}
        # Samples do not see inside compiled code. There, the step before is the yardstick.
        has_gaps = any(place not in sizes for place in now)
        if any(self._ranks.gather(has_gaps)) and previous:
            for place, magnitude in self._replayer.sample(previous).items():
                sizes.setdefault(place, magnitude.size)

        self.explain_growth(diagnosis, now, sizes)
        if diagnosis.finding is None:
            self._name_largest_gradient(diagnosis)

    def explain_growth(
        self, diagnosis: Diagnosis, now: Magnitudes, usual: dict[Place, float]
    ) -> None:
        """Adopt the first place that has grown, on whichever rank it is earliest."""
        diagnosis.usual = usual
        self._adopt_earliest(diagnosis, growth_origin(self._training.modules, now, usual))
        if diagnosis.phase == "optimizer":  # which all ranks share
            diagnosis.culprit = None

    def _trace(self, diagnosis: Diagnosis, starts: Sequence[Start]) -> bool:
        return self._adopt_earliest(diagnosis, self._replayer.trace(starts).finding)

    def _adopt_earliest(self, diagnosis: Diagnosis, own: Finding | None) -> bool:
        findings = self._ranks.gather(own)
        ranked = [
            (_PHASE_ORDER.index(finding.phase), index, finding)
            for index, finding in enumerate(findings)
            if finding is not None and (index in diagnosis.suspects or not diagnosis.suspects)
        ]
        if not ranked:
            return False
        _, index, finding = min(ranked, key=lambda entry: entry[:2])
        diagnosis.adopt(finding, None if finding.phase == "communication" else index)
        alike = [index for _, index, other in ranked if _same_place(other, finding)]
        if len(alike) > 1 and diagnosis.culprit is not None:
            names = ", ".join(str(self._ranks.global_rank(index)) for index in alike)
            diagnosis.notes.append(f"It arose on each of the ranks {names}.")
        return True

    def _find_rows(self, diagnosis: Diagnosis, start: Start) -> None:
        if diagnosis.culprit is None and self._ranks.count > 1:
            return
        is_culprit = self._ranks.index == (diagnosis.culprit or 0)

        def from_culprit(value: Any) -> Any:
            return self._ranks.gather(value)[diagnosis.culprit or 0]

        def fails_with(rows: list[int]) -> bool:
            batch = with_only(start.batch, rows) if is_culprit else start.batch
            try:
                return self.fails([start._replace(batch=batch)])
            except (ValueError, RuntimeError, AssertionError):  # a check that met the bad value
                if self._ranks.count > 1:
                    raise
                return True

        if diagnosis.phase == "data":
            diagnosis.rows = from_culprit(rows_with_bad_values(start.batch))
        count = from_culprit(row_count(start.batch))
        if diagnosis.rows is None and count and count > 1:
            diagnosis.rows = search_rows(count, fails_with)

    def _name_bad_gradient(self, diagnosis: Diagnosis) -> None:
        """With no op to name, give the bad gradient that the backward pass reached first."""
        if diagnosis.phase != "backward":
            return
        bad = None
        for name, weight in self._training.named_weights().items():
            values = floats(weight.grad) if weight.grad is not None else None
            if values is not None and not all_finite(values):
                bad = name
        if found := self._ranks.first(bad):
            diagnosis.module = module_of(found[1])
            diagnosis.notes.append(f"The last weight with a bad gradient is {found[1]}.")

    def _name_largest_gradient(self, diagnosis: Diagnosis) -> None:
        sizes = []
        for name, weight in self._training.named_weights().items():
            values = floats(weight.grad) if weight.grad is not None else None
            if values is not None:
                sizes.append((float(widened(values).abs().max()), name))
        _, name = max(self._ranks.gather(max(sizes, default=(0.0, ""))))
        diagnosis.module = module_of(name)
        diagnosis.notes.append(
            f"On replay, no output or gradient of a module stood out. The largest gradient in the "
            f"step itself was that of {label(name)}."
        )


def _same_place(first: Finding, second: Finding) -> bool:
    fields = "module", "op", "phase", "lineno"
    return all(getattr(first, name) == getattr(second, name) for name in fields)
