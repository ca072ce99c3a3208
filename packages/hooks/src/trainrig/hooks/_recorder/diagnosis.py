"""Finds the cause of a bad step by running it again, on all ranks together."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._core.attachment import eager
from .._core.patterns import label
from .._core.stack import Phase
from .._core.values import all_finite, floats, widened
from .._find_nan.finding import Finding, Link
from .incidents.incident import Recurrence
from .ranks import Ranks
from .replay.replayer import Replayer
from .replay.rows import MOST_SEARCHED_ROWS, row_count, rows_with_bad_values, search_rows, with_only
from .replay.start import Start
from .signals.findings import untraced_finding, with_root
from .signals.growth import SPIKE_FACTOR
from .signals.growth_origin import growth_origin, growths_of
from .signals.magnitudes import Magnitudes, Place, Sample
from .signals.vitals import Vitals
from .training import Training, module_of

# A fault in an earlier phase on one rank causes those in the later phases on the others.
_PHASE_ORDER = ("data", "forward", "backward", "optimizer", "communication")
_DIVERGED_GROWTH = 1000
# The run goes on after a spike, so its search must be short.
_MOST_ROWS_OF_SPIKE = 2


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
    # Whether the step only overflowed because the updates had blown up the weights.
    has_diverged: bool = False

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
        return not self._replayer.vitals(starts, self._ranks).is_finite

    def first_impression(self, vitals: Vitals) -> Diagnosis:
        """Return what a non-finite step shows without a replay."""
        if suspects := vitals.bad_forward_passes:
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
            vitals = self._replayer.vitals(starts, self._ranks)
            if not vitals.is_finite:
                with eager:
                    is_compiled = not self.fails(starts)
                diagnosis.recurrence = "compiled_only" if is_compiled else "repeats"
                model = self._training.modules[""]
                found = untraced_finding(model, vitals, is_compiled=is_compiled)
                diagnosis.adopt(found, diagnosis.culprit)
                break
        else:
            diagnosis.recurrence = "transient"
            starts = window[-1:]

        diagnosis.step_count = len(starts)
        if diagnosis.finding is None or diagnosis.recurrence == "compiled_only":
            self._name_bad_gradient(diagnosis)
        if diagnosis.recurrence != "transient" and len(starts) == 1:
            self._find_rows(diagnosis, starts[0])
        if diagnosis.phase == "data" and diagnosis.rows is None:
            diagnosis.notes.append(
                "No row of the batch explains it. It may be in state that the step carries over, "
                "such as a hidden state, which then needs a reset."
            )

    def find_cause(self, start: Start) -> Diagnosis | None:
        """Return the diagnosis of a step that raised or learned nothing, if NaN or Inf did that."""
        diagnosis = Diagnosis("forward", recurrence="repeats")
        with diagnosis.noting_failure():  # an error with another cause comes again
            if self._trace(diagnosis, [start]):
                self._find_rows(diagnosis, start)
        return diagnosis if diagnosis.finding else None

    def note_divergence(self, diagnosis: Diagnosis, usual: Magnitudes) -> None:
        """Blame the updates if the op only overflowed because they had blown up the weights."""
        if diagnosis.finding is None:
            return
        blown_up = self._blown_up_weight(usual)
        if blown_up is None:
            return
        size, before, name = blown_up
        note = f"{name} grew from {before:.3g} to {size:.3g}, so the run had diverged"
        filename, lineno = self._training.update_line
        root = Link(f"{size:.3g}", "weight", module_of(name), "optimizer", filename, lineno, note)
        diagnosis.adopt(with_root(root, diagnosis.finding), None)
        diagnosis.has_diverged, diagnosis.rows = True, None

    def _blown_up_weight(self, usual: Magnitudes) -> tuple[float, float, str] | None:
        """Return the size, usual size and name of the largest weight that has grown wildly."""
        sample = Sample()
        sample.add_weights(self._training)
        now = sample.read()
        sizes = {place: magnitude.size for place, magnitude in usual.items()}
        blown_up = [
            (now[place].size, sizes[place], place.name)
            for place, growth in growths_of(now, sizes).items()
            if growth > _DIVERGED_GROWTH
        ]
        found = self._ranks.first(max(blown_up, default=None))
        return found[1] if found else None

    def explain_spike(
        self, diagnosis: Diagnosis, start: Start, previous: Start | None, usual: Magnitudes
    ) -> None:
        """Find where the step departs from the `usual` magnitudes."""
        now = self._replayer.sample(start)
        sizes = {place: magnitude.size for place, magnitude in usual.items()}
        if previous:
            sizes = _yardstick(now, sizes, self._replayer.sample(previous))
        self.explain_growth(diagnosis, now, sizes)
        if diagnosis.finding is None:
            self._name_largest_gradient(diagnosis)

    def find_rows_of_spike(self, diagnosis: Diagnosis, start: Start, limit: float) -> None:
        """Find the rows without which the gradient norm stays under `limit`."""

        def is_spike(vitals: Vitals) -> bool:
            return not vitals.is_finite or (vitals.gradient_norm or 0) > limit

        if diagnosis.phase != "optimizer":
            self._search_rows(diagnosis, start, is_spike, _MOST_ROWS_OF_SPIKE)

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
        if diagnosis.phase == "data":
            diagnosis.rows = self._from_culprit(diagnosis, rows_with_bad_values(start.batch))
        if diagnosis.rows is None:
            self._search_rows(diagnosis, start, lambda vitals: not vitals.is_finite)

    def _search_rows(
        self,
        diagnosis: Diagnosis,
        start: Start,
        is_bad: Callable[[Vitals], bool],
        most: int = MOST_SEARCHED_ROWS,
    ) -> None:
        if diagnosis.culprit is None and self._ranks.count > 1:
            return
        is_culprit = self._ranks.index == (diagnosis.culprit or 0)

        def fails_with(rows: list[int]) -> bool:
            batch = with_only(start.batch, rows) if is_culprit else start.batch
            try:
                return is_bad(self._replayer.vitals([start._replace(batch=batch)], self._ranks))
            except (ValueError, RuntimeError, AssertionError):  # a check that met the bad value
                if self._ranks.count > 1:
                    raise
                return True

        count = self._from_culprit(diagnosis, row_count(start.batch))
        if count and count > 1:
            diagnosis.rows = search_rows(count, fails_with, most)

    def _from_culprit(self, diagnosis: Diagnosis, value: Any) -> Any:
        return self._ranks.gather(value)[diagnosis.culprit or 0]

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


def _yardstick(
    now: Magnitudes, sampled: dict[Place, float], step_before: Magnitudes
) -> dict[Place, float]:
    """Return the sizes to measure a spike against.

    Samples may be stale, and do not see inside compiled code. A replay of the step before is fresh,
    but runs on the present weights, and so hides a spike that those have caused.
    """
    fresh = dict(sampled)
    for place, magnitude in step_before.items():
        if place.kind != "weight":
            fresh[place] = max(magnitude.size, sampled.get(place, 0))
    if max(growths_of(now, fresh).values(), default=0) >= SPIKE_FACTOR:
        return fresh

    for place, size in sampled.items():
        # A small output that has multiplied is an adapter that started at zero.
        if not (place.kind == "output" and place in now and now[place].size < 1):
            fresh[place] = size
    return fresh


def _same_place(first: Finding, second: Finding) -> bool:
    fields = "module", "op", "phase", "lineno"
    return all(getattr(first, name) == getattr(second, name) for name in fields)
