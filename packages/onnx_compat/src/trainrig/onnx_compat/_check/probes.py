"""Chooses the inputs that a file is checked on, and runs the model on them."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._core.types import Array
from .._errors import summary
from .._model.graph_queries import is_read_as_integer
from .._model.source import Source
from .._model.tracing import Trace
from .inputs import generated, other_values, padded

_MOST_ROWS = 64


@dataclass
class Probe:
    inputs: list[Array]
    expected: list[Array]

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(x.shape for x in self.inputs)

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(y).all() for y in self.expected if y.dtype.kind == "f")


def make_probes(
    source: Source, trace: Trace, shapes: Sequence[Any]
) -> tuple[list[Probe], list[str]]:
    """Return the probes, the sample's first, and warnings. `shapes` tells which axes may vary."""
    rng = np.random.default_rng(0)
    are_ids = [is_read_as_integer(x) for x in trace.function.inputs[: len(shapes)]]
    first = _first_probe(source, shapes, are_ids, rng)
    others = (
        candidate
        for xs in other_values(first.inputs, rng)
        for candidate in (padded(source, xs, are_ids), xs)
        if not _same(candidate, first.inputs)
    )
    fresh = _first_accepted(source, others, first.is_finite)
    probes, warnings = [first, *filter(None, [fresh])], []
    axes = [[a for a, size in enumerate(shape) if size is None] for shape in shapes]
    lengths = [
        x.shape[a] for x, dynamic in zip(first.inputs, axes, strict=True) for a in dynamic if a
    ]
    if any(axes):
        small = [lambda n: n // 2 + 1, lambda n: max(n // 2, 1), lambda n: n + 1]
        large = [lambda n: n + 3, lambda n: 2 * n]
        for base, batch, rules in ((first, 1, small), (probes[-1], 5, large)):
            plans: list[tuple[int | None, Any]] = [
                (batch, rule) for rule in [*(rules if lengths else []), lambda n: n]
            ]
            plans += [(None, rule) for rule in (rules if lengths else [])]
            candidates: Iterable[list[Array]] = (
                _resized(base.inputs, axes, *plan, rng) for plan in plans
            )
            if rules is large and len(lengths) > len(set(lengths)):
                # Square images and equally long sequences would hide a mix-up of two axes.
                apart = (_resized(base.inputs, axes, batch, r, rng, apart=True) for r in rules)
                candidates = itertools.chain(apart, candidates)
            probes += filter(None, [_first_accepted(source, candidates, first.is_finite)])
    for i, (spec, dynamic) in enumerate(zip(source.inputs, axes, strict=True)):
        warnings += [
            f"axis {axis} of {spec.name!r} was checked at size {first.inputs[i].shape[axis]} only, "
            "as the model refused the others that were tried"
            for axis in dynamic
            if len({probe.inputs[i].shape[axis] for probe in probes}) == 1
        ]
    if not first.is_finite and source.samples is None:
        warnings.append("the model gives NaN or infinity on generated inputs; pass sample_inputs")
    return probes, warnings


def _same(first: Sequence[Array], second: Sequence[Array]) -> bool:
    return all(x.tobytes() == y.tobytes() for x, y in zip(first, second, strict=True))


def _first_accepted(
    source: Source, candidates: Iterable[list[Array]], need_finite: bool
) -> Probe | None:
    for inputs in candidates:
        try:
            probe = Probe(inputs, source.run(inputs))
        except Exception:  # These inputs are our invention, so the model is free to refuse them.
            continue
        if probe.is_finite or not need_finite:
            return probe
    return None


def _first_probe(
    source: Source, shapes: Sequence[Any], are_ids: Sequence[bool], rng: np.random.Generator
) -> Probe:
    if source.samples is not None:
        inputs = source.samples
        rows = {
            len(x) for x, shape in zip(inputs, shapes, strict=True) if x.ndim and shape[0] is None
        }
        if len(rows) == 1 and max(rows) > _MOST_ROWS:
            inputs = [
                x[:_MOST_ROWS] if x.ndim and shape[0] is None else x
                for x, shape in zip(inputs, shapes, strict=True)
            ]
        candidates: Iterable[list[Array]] = [inputs]
    else:
        candidates = generated(source, shapes, are_ids, rng)
    fallback, failure = None, None
    for inputs in candidates:
        if fallback is not None and fallback.shapes != tuple(x.shape for x in inputs):
            break
        try:
            probe = Probe(inputs, source.run(inputs))
        except Exception as error:  # The model's own code may raise anything.
            failure = failure or error
            continue
        if probe.is_finite and all(y.size for y in probe.expected):
            return probe
        fallback = fallback or probe
    if fallback is not None:
        return fallback
    assert failure is not None
    what = "generated inputs; pass sample_inputs" if source.samples is None else "sample_inputs"
    raise ValueError(f"the model itself fails on {what} ({summary(failure)})") from failure


def _resized(
    inputs: Sequence[Array],
    axes: Sequence[Sequence[int]],
    batch: int | None,
    rule: Any,
    rng: np.random.Generator,
    *,
    apart: bool = False,
) -> list[Array]:
    """Resample along the dynamic axes. Rows stay together, and equal lengths unless `apart`."""
    picks: dict[tuple[bool, int, int], Array] = {}
    earlier: list[int] = []
    result = []
    for x, dynamic in zip(inputs, axes, strict=True):
        for axis in dynamic:
            old = x.shape[axis]
            new = rule(old) if axis else old if batch is None else batch + (batch == old > 1)
            if apart and axis:
                new += earlier.count(old) * (new - old)
                earlier.append(old)
            # Lengths keep their order, so that padding stays at the ends.
            index = np.arange(new) * old // new if axis else np.resize(rng.permutation(old), new)
            x = x.take(picks.setdefault((axis > 0, old, new), index), axis)
        result.append(x)
    return result
