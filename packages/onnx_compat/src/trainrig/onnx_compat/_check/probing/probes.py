"""Chooses the inputs that a file is checked on, and runs the model on them.

Calling a Keras model directly costs about the same for one row as for a few dozen. So where the
rows of a batch turn out not to affect each other, many probes share one call.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from ..._core.quiet import quietly
from ..._core.types import Array
from ..._model.source import Source
from ..._model.tracing import Trace, observing_layers
from ..facts import Facts
from ..session import CPU_SECONDS
from ..tolerance import Tolerance, same_results
from .axes import Axes, LengthRule
from .extremes import Extremes, Request
from .inputs import made_finite, other_values, padded
from .probe import Kind, Notes, Probe, all_finite
from .samples import SampleTally, first_probe, later_batches
from .sweep import Sweep

_SMALL_BATCH = 5
_SMALL_LENGTH = 3
_MOST_ROWS_PER_PROBE = 32
_PROBES_PER_BUDGET = 4
# Just past powers of two, where kernels change to another block, and where limits tend to lie.
_LONG_SIZES = (1027, 515, 259, 131, 67, 35)
_MOST_POSITIONS = 2**15  # In a sum over more, float32 itself loses what the tolerance allows.
_BUDGETS_FOR_POSITIONS = 8  # What reading a table of positions to its end may take.
_MOST_SIZE_THRESHOLDS = 4
_WORK_PER_SECOND = 1e6  # A few hundred times less than a CPU does.


class FileHints(NamedTuple):
    """Where the file under test changes its behaviour, which the model may not."""

    thresholds: Mapping[float, bool]
    has_branches: bool


def with_output_ranks(source: Source, trace: Trace) -> Trace:
    """ONNX wants the rank of each output. Where tracing left one open, run the model to see."""
    if all(spec.shape.rank is not None for spec in trace.outputs):
        return trace
    axes = Axes([spec.shape.as_list() for spec in trace.inputs], names={})
    first = first_probe(source, Facts(trace), axes)
    outputs = []
    for spec, result in zip(trace.outputs, first.outputs, strict=True):
        outputs.append(tf.TensorSpec(spec.shape.with_rank(result.ndim), spec.dtype, spec.name))
    return dataclasses.replace(trace, outputs=tuple(outputs))


class Probes:
    """The probes for one model. All but the samples are our invention, and it may refuse those."""

    def __init__(
        self,
        source: Source,
        facts: Facts,
        axes: Axes,
        sweep: Sweep,
        hints: FileHints,
        tolerances: Sequence[Tolerance],
    ) -> None:
        self.source = source
        self.facts = facts
        self.axes = axes
        self.sweep = sweep
        self.first = first_probe(source, facts, axes)
        self.kept = [self.first]
        """The probes that are few and small enough to hold on to."""
        self.is_row_wise = False
        """Whether each row of the outputs was seen to depend on the same row of the inputs only."""

        self._hints = hints
        self._tolerances = tolerances
        self._rng = np.random.default_rng(0)
        self._refused: list[str] = []
        thresholds = dict(sorted(hints.thresholds.items())) | facts.thresholds
        self._extremes = Extremes(facts, sweep.key_inputs, thresholds, self._rng)

        self._base = self._add_values()
        self._add_batch_sizes()
        if axes.lengths(self.first.inputs):
            self._add_lengths()
        self._add_branches()

    def all(self, notes: Notes) -> Iterator[Probe]:
        """Yield every probe, and add to `notes`. Those that may be many are made as they go."""
        yield from self.kept
        yield from self.later_samples(notes)
        yield from self.swept(self.sweep)
        for label in dict.fromkeys(self._refused):
            notes.gap(f"{label}, which the model refuses", warn=False)
        if self.facts.has_fourier_transform and self.axes.lengths(self.first.inputs):
            notes.gap("very short inputs, on which TensorFlow's FFT may abort", warn=False)
        for position in sorted(self.facts.sizing_inputs):
            name = self.source.inputs[position].name
            notes.gap(f"extreme values of {name!r}, as it decides a size or a loop", warn=False)

    def swept(self, sweep: Sweep) -> Iterator[Probe]:
        """Yield the probes that read the rows of the model's tables."""
        for inputs in sweep.batches(self._base.inputs, self._extremes.thresholds):
            if (outputs := self.run(inputs)) is not None:
                yield Probe(inputs, outputs, Kind.RESIZED)

    def further_values(self, rows: int) -> Iterator[Probe]:
        """Yield about that many rows like the first probe's, with other values."""
        inputs = [made_finite(array, self._rng) for array in self.first.inputs]
        if self.axes.row_count(inputs) is not None:
            inputs = self.axes.with_rows(inputs, rows)
        rows_per_run = max([1, *(len(array) for array in inputs[:1] if array.ndim)])
        for _ in range(math.ceil(rows / rows_per_run)):
            for varied in self._variations(inputs):
                outputs = self.run(varied)
                if outputs is not None and all_finite(outputs):
                    yield Probe(varied, outputs)
                    break

    def free_floats(self, inputs: Sequence[Array]) -> list[int]:
        """Return the positions of the float inputs that can take any value."""
        return self._extremes.free_floats(inputs)

    def rigid_axes(self) -> list[tuple[int, int]]:
        """Return the axes that `dynamic_axes` freed, and of which the model takes one size only."""
        answered = [probe for probe in self.kept if probe.kind is not Kind.EDGE]
        rigid = []
        for position, axis in self.source.freed_axes:
            if len({probe.shapes[position][axis] for probe in answered}) > 1:
                continue
            # The probes change all lengths at once, so another axis may have been the obstacle.
            tries = self.axes.varying(self.first.inputs, position, axis)
            if all(self.run(inputs) is None for inputs in tries):
                rigid.append((position, axis))
        return rigid

    def later_samples(self, notes: Notes) -> Iterator[Probe]:
        """Yield the samples that the first probe did not hold."""
        samples = self.source.samples
        if samples is None:
            notes.gap("real inputs, as no samples were given", warn=False)
            return
        tally = SampleTally(samples, self.axes)
        tally.add(self.first)
        for inputs in later_batches(samples, self.first, self.facts, self.axes):
            probe = Probe(inputs, self.run(inputs))
            tally.add(probe)
            if probe.expected is not None:
                yield probe
        tally.add_notes(notes)

    def run(self, inputs: Sequence[Array]) -> list[Array] | None:
        """Return the model's outputs, or None if it refuses the inputs or may abort on them."""
        if self._may_abort(inputs):
            return None
        try:
            with quietly(), contextlib.ExitStack() as stack:
                if self.facts.has_windows and self.is_shortened(inputs):
                    stack.enter_context(observing_layers(_refusing_empty_results))
                return self.source.run(inputs)
        except Exception:  # The model's own code may raise anything.
            return None

    def _may_abort(self, inputs: Sequence[Array]) -> bool:
        """Tell whether TensorFlow could take the user's process down on these inputs."""
        if not all(array.size for array in inputs):
            return not self.facts.is_safe_when_empty
        # A short signal can give a transform of length 0, which aborts.
        pairs = zip(self.axes.lengths(inputs), self.axes.lengths(self.first.inputs), strict=True)
        return self.facts.has_fourier_transform and any(own <= usual // 2 for own, usual in pairs)

    def seconds(self, probe: Probe) -> float:
        """Return how long a file may compute on a probe before it counts as endless."""
        rows, length = self.axes.row_count(probe.inputs) or 1, self.axes.length(probe.inputs)
        return CPU_SECONDS + self.facts.work(rows, length) / _WORK_PER_SECOND

    def is_shortened(self, inputs: Sequence[Array]) -> bool:
        """Tell whether any length is less than in the first probe."""
        pairs = zip(self.axes.lengths(inputs), self.axes.lengths(self.first.inputs), strict=True)
        return any(own < usual for own, usual in pairs)

    # Other values.

    def _add_values(self) -> Probe:
        """Add the probes of the first one's lengths. Return an ordinary one to make others from."""
        inputs = [made_finite(array, self._rng) for array in self.first.inputs]
        variation = self._add_values_in_one_run(inputs)
        if variation is None or not variation.is_finite:
            variation = self._add_first_of(self._variations(inputs), Kind.ORDINARY)
        base = variation or self.first

        requests = list(self._extremes.of_integers(base.inputs))
        if not self.is_row_wise:
            requests += self._extremes.of_floats(base.inputs if variation else inputs)
        rows = self.axes.row_count(base.inputs) or 1
        is_slow = self.facts.work(rows, self.axes.length(base.inputs)) > self.facts.budget
        for request in requests:
            if not (request.is_optional and is_slow) and not self._add(request):
                self._refused.append(request.label)
        return base

    def _add_values_in_one_run(self, inputs: Sequence[Array]) -> Probe | None:
        """Add a variation and its extremes if the model is row-wise, and return the variation."""
        has_batch = self.axes.are_all_batched and self.axes.row_count(inputs) is not None
        if not has_batch or self.facts.branching_inputs:
            return None
        rows = self.facts.affordable_rows(self.axes.length(inputs)) // _PROBES_PER_BUDGET
        rows = min(max(rows, 1), _MOST_ROWS_PER_PROBE)
        varied = next(self._variations(self.axes.with_rows(inputs, max(rows, 2))), None)
        if varied is None:
            return None
        extremes = self._extremes.of_floats([array[-rows:] for array in varied])
        probes = self._run_together([Request(varied, Kind.ORDINARY, ""), *extremes])
        if not probes:
            return None
        self.is_row_wise = True
        self.kept += probes if probes[0].is_finite else probes[1:]
        return probes[0]

    def _run_together(self, requests: Sequence[Request]) -> list[Probe]:
        """Run requests as one batch, and return their probes, or none if its rows interact.

        A row of the first probe goes last, and must give what it gave there.
        """
        first_rows = len(self.first.inputs[0])
        if any(output.shape[:1] != (first_rows,) for output in self.first.outputs):
            return []
        control = [output[:1] for output in self.first.outputs]
        parts = [*(request.inputs for request in requests), [x[:1] for x in self.first.inputs]]
        batch = list(map(np.concatenate, zip(*parts, strict=True)))

        outputs = self.run(batch) if all_finite(control) else None
        if outputs is None or any(output.shape[:1] != (len(batch[0]),) for output in outputs):
            return []
        if not same_results(control, [output[-1:] for output in outputs], self._tolerances):
            return []

        probes = []
        start = 0
        for inputs, kind, label, _ in requests:
            own = [output[start : start + len(inputs[0])] for output in outputs]
            probes.append(Probe(inputs, own, kind, label, is_derived=True))
            start += len(inputs[0])
        return probes

    def _variations(self, inputs: Sequence[Array]) -> Iterator[list[Array]]:
        """Yield inputs of the same shapes that differ from the given ones, padded ones first."""
        for values in other_values(inputs, self._rng):
            for position in self.facts.sizing_inputs:  # A loop that counts down to 1 may miss 0.
                if inputs[position].dtype.kind in "iu" and inputs[position].min() > 0:
                    values[position] = np.asarray(np.maximum(values[position], 1))
            for candidate in (padded(self.source, values, self.facts.are_ids), values):
                pairs = zip(candidate, inputs, strict=True)
                if any(new.tobytes() != old.tobytes() for new, old in pairs):
                    yield candidate

    def _add_branches(self) -> None:
        chosen: Collection[int] = self.facts.branching_inputs
        if self._has_branches_of_its_own:
            chosen = range(len(self._base.inputs))
        for request in self._extremes.for_branches(self._base.inputs, sorted(chosen)):
            self._add(request)

    @property
    def _has_branches_of_its_own(self) -> bool:
        """Whether the file branches, though the model's graph does not show on what."""
        return self._hints.has_branches and not self.facts.branch_count

    # Other sizes.

    def _add_batch_sizes(self) -> None:
        if all(axis > 0 for _, axis in self.axes.dynamic):
            return
        base = self._base
        affordable = self.facts.affordable_rows(self.axes.length(base.inputs))
        long = next((size for size in _LONG_SIZES[-3:] if size <= affordable), _SMALL_BATCH)
        counts = [0, 1, _SMALL_BATCH, long]
        for threshold in self._size_thresholds():
            if self.facts.is_feasible(threshold + 1, self.axes.length(base.inputs)):
                counts += [threshold - 1, threshold, threshold + 1]

        for count in dict.fromkeys(counts):
            inputs = self.axes.with_rows(base.inputs, count)
            if not self.axes.keeps_names(inputs):
                continue
            # A branch on the batch size is the very thing that is not row-wise.
            if self.is_row_wise and (not count or not self.facts.size_thresholds):
                rows = [output.take(np.arange(count), 0, mode="wrap") for output in base.outputs]
                kind = Kind.RESIZED if count else Kind.EDGE
                label = "" if count else "an empty batch"
                self.kept.append(Probe(inputs, rows, kind, label, is_derived=True))
            elif count:
                self._add_first_of([inputs])
            else:
                self.kept.append(Probe(inputs, self.run(inputs), Kind.EDGE, "an empty batch"))

    def _add_lengths(self) -> None:
        inputs = self._base.inputs
        length = self.axes.length(inputs)

        def add(rows: int, rules: Sequence[LengthRule], *, apart: bool) -> None:
            self._add_first_of(self.axes.candidates(inputs, rows, rules, apart=apart))

        add(1, [_fixed(1)], apart=False)
        # A model may need a length that is even, or that its pooling leaves something of.
        halves: list[LengthRule] = [lambda n: n // 2 + 1, lambda n: max(n // 2, 1), lambda n: n + 1]
        add(_SMALL_BATCH, [_fixed(_SMALL_LENGTH), *halves], apart=True)
        longer: list[LengthRule] = [lambda n: 2 * n, lambda n: n + _SMALL_LENGTH]
        add(1, [*map(_fixed, self._long_lengths(length)), *longer], apart=self._most_lengths > 1)

        for threshold in self._size_thresholds():
            if self.facts.is_feasible(1, threshold + 1):
                add(1, [_fixed(threshold - 1)], apart=True)
                add(1, [_fixed(threshold)], apart=False)
                add(1, [_fixed(threshold + 1)], apart=False)

        for empty in self.axes.candidates(inputs, 1, [_fixed(0)], apart=False):
            self.kept.append(Probe(empty, self.run(empty), Kind.EDGE, "a length of 0"))
            break

    def _long_lengths(self, usual: int) -> list[int]:
        """Return lengths to try, best first. A table of positions is read to its end."""
        lengths = []
        limits = sorted(self.sweep.position_limits(), reverse=True)
        for limit, is_compared in limits:
            is_cheap = self.facts.work(1, limit) <= _BUDGETS_FOR_POSITIONS * self.facts.budget
            if is_cheap or (not is_compared and self.facts.is_feasible(1, limit)):
                lengths += [limit, limit - 1, limit - 2]  # Some models skip the first rows.
        moderate = [size for size in _LONG_SIZES if size**self._most_lengths <= _MOST_POSITIONS]
        affordable = [size for size in moderate if self.facts.work(1, size) <= self.facts.budget]
        lengths += affordable[:1] + affordable[1:][-1:] or _LONG_SIZES[-1:]
        return [length for length in lengths if length > 2 * usual or length in dict(limits)]

    @property
    def _most_lengths(self) -> int:
        """The number of lengths of the input that has most: 1 for a sequence, 2 for an image."""
        return max(list(shape[1:]).count(None) for shape in self.axes.shapes)

    def _size_thresholds(self) -> list[int]:
        thresholds = set(self.facts.size_thresholds)
        if self._has_branches_of_its_own:
            thresholds |= {int(number) for number in self._hints.thresholds if number > 1}
        return sorted(thresholds)[-_MOST_SIZE_THRESHOLDS:]

    def _add(self, request: Request) -> bool:
        outputs = self.run(request.inputs)
        if outputs is not None:
            self.kept.append(Probe(request.inputs, outputs, request.kind, request.label))
        return outputs is not None

    def _add_first_of(
        self, candidates: Iterable[list[Array]], kind: Kind = Kind.RESIZED
    ) -> Probe | None:
        """Add the first of the candidates to which the model has a telling answer."""
        fallback = None
        for inputs in candidates:
            outputs = self.run(inputs)
            if outputs is None:
                continue
            probe = Probe(inputs, outputs, kind)
            if probe.is_finite:
                self.kept.append(probe)
                return probe
            fallback = fallback or probe
        if fallback is None or self.first.is_finite:
            return None
        self.kept.append(fallback)  # Such outputs are normal for this model.
        return fallback


def _fixed(length: int) -> LengthRule:
    return lambda _: length


def _refusing_empty_results(layer: Any, inputs: Any, call: Callable[[], Any]) -> Any:
    """Stop the model where a window does not fit. TensorFlow would go on with an empty tensor."""
    result = call()
    if any(0 in getattr(leaf, "shape", ()) for leaf in keras.tree.flatten(result)):
        raise ValueError(f"the input is too short for {layer.name}")
    return result
