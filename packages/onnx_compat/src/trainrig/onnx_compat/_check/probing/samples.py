"""The first probe, and the user's samples in batches."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..._core.quiet import quietly
from ..._core.types import Array
from ..._errors import summary
from ..._model.source import Source
from ..facts import Facts
from .axes import Axes
from .inputs import generated
from .probe import Notes, Probe

_FIRST_ROWS = 64  # The samples may be a whole data set.
_MOST_ROWS = 4096
_SPREAD_ROWS = 128
_SPREAD_BATCH = 32


def first_probe(source: Source, facts: Facts, axes: Axes) -> Probe:
    """Run the model on the first samples, or on generated inputs that give a telling result."""
    candidates: Iterable[list[Array]]
    if source.samples is None:
        candidates = generated(source, axes.shapes, facts.are_ids, np.random.default_rng(0))
        what = "generated inputs; pass sample_inputs"
    else:
        # A long first axis may be no batch, but a waveform that the model needs whole.
        counts = dict.fromkeys([_FIRST_ROWS, max(sample_count(source.samples, axes), _FIRST_ROWS)])
        candidates = (_batch(source.samples, axes, 0, count) for count in counts)
        what = "sample_inputs"

    fallback = None  # The first probe that ran, though its outputs were empty or not finite.
    first_error = None
    for inputs in candidates:
        # Once the model has run at all, larger inputs are not worth their time.
        if fallback is not None and fallback.shapes != tuple(array.shape for array in inputs):
            break
        try:
            with quietly():
                probe = Probe(inputs, source.run(inputs))
        except Exception as error:  # The model's own code may raise anything.
            first_error = first_error or error
            continue
        if probe.is_finite and all(output.size for output in probe.outputs):
            return probe
        fallback = fallback or probe

    if fallback is not None:
        return fallback
    assert first_error is not None
    raise ValueError(f"the model itself fails on {what} ({summary(first_error)})") from first_error


def sample_count(samples: Sequence[Array], axes: Axes) -> int:
    """Return the number of rows in the samples. Samples that are no batch count as one."""
    return max((len(samples[position]) for position in _batched(samples, axes)), default=1)


def later_batches(
    samples: Sequence[Array], first: Probe, facts: Facts, axes: Axes
) -> Iterator[list[Array]]:
    """Yield the samples that the first probe did not hold."""
    batched = _batched(samples, axes)
    if not batched:
        return
    step = done = len(first.inputs[batched[0]])
    if all(axes.shapes[position][0] is None for position in batched):
        step = min(max(facts.affordable_rows(axes.length(samples)), _FIRST_ROWS), _MOST_ROWS)
    for start in range(done, sample_count(samples, axes), step):
        yield _batch(samples, axes, start, step)


class SampleTally:
    """Counts the samples on which the model has no result that a file could be held to."""

    def __init__(self, samples: Sequence[Array], axes: Axes) -> None:
        self._batched = _batched(samples, axes)
        self._count = sample_count(samples, axes)
        self._rows = 0  # More than the samples have, if those go round to fill a batch.
        self._blank_rows = 0
        self._refused_batches = 0

    def add(self, probe: Probe) -> None:
        if probe.expected is None:
            self._refused_batches += 1
            return
        rows = len(probe.inputs[self._batched[0]]) if self._batched else 1
        self._rows += rows
        self._blank_rows += probe.blank_rows(rows)

    def add_notes(self, notes: Notes) -> None:
        if self._refused_batches:
            what = f"{self._refused_batches} batches of samples, on which the model fails"
            notes.gap(what, warn=True)
        if self._blank_rows:
            blank_count = math.ceil(self._count * self._blank_rows / self._rows)
            notes.gap(
                f"real results for {blank_count} of {self._count} rows of the samples, for which "
                "the model gives only NaN or infinity in an output; fill in missing values",
                warn=2 * blank_count > self._count,
            )
        if not (self._refused_batches or self._blank_rows):
            notes.covered.append(f"all {self._count} rows of the samples")


def every_batch(samples: Sequence[Array], axes: Axes) -> Iterator[list[Array]]:
    """Yield the samples in their order, in batches of the fixed size or else of one row."""
    batched = _batched(samples, axes)
    step = (axes.shapes[batched[0]][0] if batched else None) or 1
    for start in range(0, sample_count(samples, axes), step):
        yield _batch(samples, axes, start, step)


def spread_batches(samples: Sequence[Array], axes: Axes) -> Iterator[list[Array]]:
    """Yield a few small batches from all over the samples, which may be sorted by class."""
    batched = _batched(samples, axes)
    count = sample_count(samples, axes)
    rows = np.random.default_rng(0).permutation(count)[:_SPREAD_ROWS]
    chosen = list(samples)
    for position in batched:
        chosen[position] = samples[position].take(rows, 0, mode="wrap")
    step = (axes.shapes[batched[0]][0] if batched else None) or _SPREAD_BATCH
    for start in range(0, len(rows), step):
        yield _batch(chosen, axes, start, step)


def _batched(samples: Sequence[Array], axes: Axes) -> list[int]:
    """Return the positions of the samples that can be dealt out in batches."""
    has_batch = axes.row_count(samples) is not None
    positions = []
    for position, shape in enumerate(axes.shapes):
        if shape and (has_batch if shape[0] is None else len(samples[position]) >= shape[0]):
            positions.append(position)
    # Beside a dynamic batch, an input that just fits its fixed shape is the same for all rows.
    if has_batch:
        return [each for each in positions if len(samples[each]) != axes.shapes[each][0]]
    return positions


def _batch(samples: Sequence[Array], axes: Axes, start: int, count: int) -> list[Array]:
    """Take `count` rows, or as many as a fixed batch size wants, going round if they run out."""
    inputs = list(samples)
    for position in _batched(samples, axes):
        fixed = axes.shapes[position][0]
        if fixed is None:
            inputs[position] = samples[position][start : start + count]
        else:
            rows = np.arange(start, start + fixed)
            inputs[position] = samples[position].take(rows, 0, mode="wrap")
    return inputs
