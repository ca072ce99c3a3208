"""Chooses the inputs that a file is checked on, and runs the model on them."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from .._core.types import Array
from .._errors import summary
from .._model.graph_queries import is_read_as_integer
from .._model.source import Source
from .._model.tracing import Trace
from .inputs import generated, other_values, padded

_MOST_ROWS = 64  # Of a user's samples, which may be a whole data set.


@dataclass(frozen=True)
class Probe:
    """One array per input of a model, and the array that it gave for each output."""

    inputs: list[Array]
    expected: list[Array]

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return _shapes_of(self.inputs)

    @property
    def is_finite(self) -> bool:
        """Whether the outputs are free of NaN and infinity, which any file could match."""
        return all(
            np.isfinite(output).all() for output in self.expected if output.dtype.kind == "f"
        )


class _Resizing(NamedTuple):
    """New sizes for the dynamic axes. A *length* is the size of one that is not the first axis."""

    batch_size: int | None
    """None keeps the batch size."""
    new_length: Callable[[int], int]
    apart: bool = False
    """Whether lengths that were equal are to end up different."""


class _Goal(NamedTuple):
    """The sizes wanted of one probe. A model may accept only even lengths, say, so there are
    several rules for them, best first."""

    batch_size: int
    length_rules: Sequence[Callable[[int], int]]
    separates_lengths: bool


_SMALLER = _Goal(
    batch_size=1,
    length_rules=[lambda n: n // 2 + 1, lambda n: max(n // 2, 1), lambda n: n + 1],
    separates_lengths=False,
)
_LARGER = _Goal(
    batch_size=5,
    length_rules=[lambda n: n + 3, lambda n: 2 * n],
    separates_lengths=True,
)


def make_probes(
    source: Source, trace: Trace, shapes: Sequence[Any]
) -> tuple[list[Probe], list[str]]:
    """Return up to four probes, and warnings about what they leave unchecked.

    1. The user's samples, or else generated inputs.
    2. Other values of the same shapes, so that a sample of zeros hides nothing.
    3. A batch of one, with shorter dynamic axes.
    4. A batch of five, with longer ones.

    `shapes` has None for each axis that may vary. All but the first probe are our invention, so
    one is left out if the model refuses every candidate for it.
    """
    rng = np.random.default_rng(0)
    are_ids = list(map(is_read_as_integer, trace.function.inputs[: len(shapes)]))
    first = _first_probe(source, shapes, are_ids, rng)
    probes = [first]

    def add_one_of(candidates: Iterable[list[Array]]) -> None:
        probe = _first_accepted(source, candidates, need_finite=first.is_finite)
        if probe is not None:
            probes.append(probe)

    add_one_of(_variations(source, first.inputs, are_ids, rng))

    dynamic_axes = list(map(_dynamic_axes, shapes))
    if any(dynamic_axes):
        varied = probes[-1]
        add_one_of(_resized_candidates(first.inputs, dynamic_axes, _SMALLER, rng))
        add_one_of(_resized_candidates(varied.inputs, dynamic_axes, _LARGER, rng))
    return probes, _caveats(source, probes, dynamic_axes)


def with_output_ranks(source: Source, trace: Trace) -> Trace:
    """ONNX wants the rank of each output. Where tracing left one open, run the model to see."""
    if all(spec.shape.rank is not None for spec in trace.outputs):
        return trace
    probes, _ = make_probes(source, trace, [spec.shape for spec in trace.inputs])
    outputs = []
    for spec, result in zip(trace.outputs, probes[0].expected, strict=True):
        outputs.append(tf.TensorSpec(spec.shape.with_rank(result.ndim), spec.dtype, spec.name))
    return dataclasses.replace(trace, outputs=tuple(outputs))


def _shapes_of(arrays: Sequence[Array]) -> tuple[tuple[int, ...], ...]:
    return tuple(array.shape for array in arrays)


def _dynamic_axes(shape: Any) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size is None]


def _first_probe(
    source: Source, shapes: Sequence[Any], are_ids: Sequence[bool], rng: np.random.Generator
) -> Probe:
    """Run the model on the samples, or on the first generated inputs that give a telling result."""
    candidates: Iterable[list[Array]]
    if source.samples is None:
        candidates = generated(source, shapes, are_ids, rng)
        what = "generated inputs; pass sample_inputs"
    else:
        candidates = [_first_rows(source.samples, shapes)]
        what = "sample_inputs"

    fallback = None  # The first probe that ran, though its outputs were empty or not finite.
    first_error = None
    for inputs in candidates:
        # Once the model has run at all, larger inputs are not worth their time.
        if fallback is not None and fallback.shapes != _shapes_of(inputs):
            break
        try:
            probe = Probe(inputs, source.run(inputs))
        except Exception as error:  # The model's own code may raise anything.
            first_error = first_error or error
            continue
        if probe.is_finite and all(output.size for output in probe.expected):
            return probe
        fallback = fallback or probe

    if fallback is not None:
        return fallback
    assert first_error is not None
    raise ValueError(f"the model itself fails on {what} ({summary(first_error)})") from first_error


def _first_rows(samples: Sequence[Array], shapes: Sequence[Any]) -> list[Array]:
    """Cut a large batch of samples down to `_MOST_ROWS`."""
    batched = []
    for position, shape in enumerate(shapes):
        if samples[position].ndim and shape[0] is None:
            batched.append(position)

    inputs = list(samples)
    # If the first axes differ, as those of a graph's nodes and edges do, they are no batch.
    if len({len(samples[position]) for position in batched}) == 1:
        for position in batched:
            inputs[position] = samples[position][:_MOST_ROWS]
    return inputs


def _first_accepted(
    source: Source, candidates: Iterable[list[Array]], *, need_finite: bool
) -> Probe | None:
    for inputs in candidates:
        try:
            probe = Probe(inputs, source.run(inputs))
        except Exception:  # These inputs are our invention, so the model is free to refuse them.
            continue
        if probe.is_finite or not need_finite:
            return probe
    return None


def _variations(
    source: Source, inputs: Sequence[Array], are_ids: Sequence[bool], rng: np.random.Generator
) -> Iterator[list[Array]]:
    """Yield inputs of the same shapes that differ from the given ones, padded ones first."""
    for values in other_values(inputs, rng):
        for candidate in (padded(source, values, are_ids), values):
            pairs = zip(candidate, inputs, strict=True)
            if any(new.tobytes() != old.tobytes() for new, old in pairs):
                yield candidate


def _resized_candidates(
    inputs: Sequence[Array],
    dynamic_axes: Sequence[Sequence[int]],
    goal: _Goal,
    rng: np.random.Generator,
) -> Iterator[list[Array]]:
    """Yield resized inputs, from those that change every dynamic axis to those that change few."""
    lengths = []
    for array, axes in zip(inputs, dynamic_axes, strict=True):
        lengths += [array.shape[axis] for axis in axes if axis > 0]
    rules = goal.length_rules if lengths else []

    resizings = []
    # Square images and equally long sequences would hide a mix-up of two axes.
    if goal.separates_lengths and len(lengths) > len(set(lengths)):
        for rule in rules:
            resizings.append(_Resizing(goal.batch_size, rule, apart=True))
    for rule in rules:
        resizings.append(_Resizing(goal.batch_size, rule))
    # The model may accept a change of only the batch size, or of only the lengths.
    resizings.append(_Resizing(goal.batch_size, new_length=lambda n: n))
    for rule in rules:
        resizings.append(_Resizing(batch_size=None, new_length=rule))

    for resizing in resizings:
        yield _resized(inputs, dynamic_axes, resizing, rng)


def _resized(
    inputs: Sequence[Array],
    dynamic_axes: Sequence[Sequence[int]],
    resizing: _Resizing,
    rng: np.random.Generator,
) -> list[Array]:
    """Resample along the dynamic axes.

    Axes that go from the same size to the same size keep the same positions. So the rows of
    several inputs stay together, and so do the tokens and the mask of one sequence.
    """
    kept_positions: dict[tuple[bool, int, int], Array] = {}
    earlier_lengths: list[int] = []
    result = []
    for array, axes in zip(inputs, dynamic_axes, strict=True):
        for axis in axes:
            old = array.shape[axis]
            is_batch = axis == 0
            if is_batch:
                new = _new_batch_size(old, resizing.batch_size)
                positions = np.resize(rng.permutation(old), new)
            else:
                new = resizing.new_length(old)
                if resizing.apart:
                    # Each repeat of a length takes one more step: 8, 8, 8 become 11, 14, 17.
                    new += earlier_lengths.count(old) * (new - old)
                    earlier_lengths.append(old)
                # These keep their order, so that padding stays at the ends.
                positions = np.arange(new) * old // new
            positions = kept_positions.setdefault((is_batch, old, new), positions)
            array = array.take(positions, axis)
        result.append(array)
    return result


def _new_batch_size(old: int, wanted: int | None) -> int:
    if wanted is None:
        return old
    # A sample that has five rows already would leave the axis untested at any larger size.
    if wanted == old and old > 1:
        return wanted + 1
    return wanted


def _caveats(
    source: Source, probes: Sequence[Probe], dynamic_axes: Sequence[Sequence[int]]
) -> list[str]:
    warnings = []
    for position, spec in enumerate(source.inputs):
        for axis in dynamic_axes[position]:
            sizes = {probe.inputs[position].shape[axis] for probe in probes}
            if len(sizes) == 1:
                warnings.append(
                    f"axis {axis} of {spec.name!r} was checked at size {sizes.pop()} only, as the "
                    "model refused the others that were tried"
                )
    if not probes[0].is_finite and source.samples is None:
        warnings.append("the model gives NaN or infinity on generated inputs; pass sample_inputs")
    return warnings
