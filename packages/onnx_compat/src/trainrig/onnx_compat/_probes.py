"""Chooses the inputs that a file is checked on, and runs the model on them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ._errors import summary
from ._handlers.builder import Array
from ._source import Source

_MOST_ROWS = 64
_LENGTHS = (
    8,
    32,
    64,
    256,
    1024,
    16384,
)  # Tried in turn for a dynamic axis without a sample.
_WORDS = ("the", "Cat", "", "naïve café", "42")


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


def make_probes(source: Source, shapes: Sequence[Any]) -> tuple[list[Probe], list[str]]:
    """Return the probes, the sample's first, and warnings. `shapes` tells which axes may vary."""
    rng = np.random.default_rng(0)
    first = _first_probe(source, shapes, rng)
    others = (xs for xs in _other_values(first.inputs, rng) if not _same(xs, first.inputs))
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


def _first_probe(source: Source, shapes: Sequence[Any], rng: np.random.Generator) -> Probe:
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
        candidates = _generated(source, shapes, rng)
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
    raise ValueError(f"the model itself fails on {what}. {summary(failure)}") from failure


def _generated(
    source: Source, shapes: Sequence[Any], rng: np.random.Generator
) -> Iterator[list[Array]]:
    """Yield guesses at valid inputs, from the most telling to the most harmless."""
    known: list[Any] = [
        word
        for layer in source.layers
        if isinstance(layer, keras.layers.StringLookup | keras.layers.IntegerLookup)
        for word in layer.get_vocabulary()[:50]
    ]
    embeddings = [x.input_dim for x in source.layers if isinstance(x, keras.layers.Embedding)]
    words = [str(w) for w in known if isinstance(w, str)]
    numbers = [int(w) for w in known if not isinstance(w, str) and w >= 0]
    pools = [
        ([*range(min([*embeddings, 1000]) if embeddings else 10), *numbers], [*_WORDS, *words]),
        (numbers or [0, 1], words or ["1", "2"]),
    ]
    has_lengths = any(None in list(shape)[1:] for shape in shapes)
    for length in _LENGTHS if has_lengths else _LENGTHS[:1]:
        sizes = [[n or (length if axis else 2) for axis, n in enumerate(shape)] for shape in shapes]
        if length > _LENGTHS[0] and max(map(np.prod, sizes)) > 2**25:
            return
        for floats in ("normal", "ids", "positive"):
            for ids, texts in pools:
                yield [
                    _draw(spec.dtype, size, floats, ids, texts, rng)
                    for spec, size in zip(source.inputs, sizes, strict=True)
                ]


def _draw(
    dtype: Any,
    size: list[int],
    floats: str,
    ids: list[int],
    words: list[str],
    rng: np.random.Generator,
) -> Array:
    values: Any
    if dtype == tf.string:
        return np.resize(rng.permutation(np.array(words, object)), size)
    if dtype == tf.bool:
        values = rng.random(size) < 0.7
    elif dtype == tf.uint8 and len(size) > 2:
        values = rng.integers(0, 256, size)
    elif dtype.is_integer or floats == "ids":
        values = rng.choice(ids, size)
    else:
        values = rng.standard_normal(size) if floats == "normal" else rng.uniform(0.1, 0.9, size)
    return np.asarray(values).astype(dtype.as_numpy_dtype)


def _other_values(inputs: Sequence[Array], rng: np.random.Generator) -> Iterator[list[Array]]:
    """Yield inputs of the same shapes and range, from the boldest to the most careful."""

    def drawn(x: Array, share: float) -> Array:
        if x.dtype.kind != "f" and (x == x.flat[0]).all():
            return (
                x if x.dtype == object or share < 1 else rng.integers(0, 2, x.shape).astype(x.dtype)
            )
        finite = x[np.isfinite(x)] if x.dtype.kind == "f" else None
        if finite is None or not finite.size or (share < 1 and (finite == finite.round()).all()):
            return rng.permutation(x.ravel()).reshape(x.shape) if share == 1 else x
        low, high = float(finite.min()), float(finite.max())
        other = rng.uniform(low, high + (low == high), x.shape)
        kept = np.where(np.isfinite(x), (1 - share) * np.nan_to_num(x), x)
        return np.asarray(kept + share * other, x.dtype)

    yield [drawn(x, 1) for x in inputs]
    yield [drawn(x, 0.05) for x in inputs]
    yield [np.roll(x, 1) for x in inputs]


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


def nudged(inputs: Sequence[Array], rng: np.random.Generator, epsilon: float) -> list[Array]:
    """Move each float by about its rounding error. Whole numbers, which may be ids, stay."""
    return [
        np.asarray(
            np.where(x == x.round(), x, x * rng.choice([1 - epsilon, 1 + epsilon], x.shape)),
            x.dtype,
        )
        if x.dtype.kind == "f"
        else x
        for x in inputs
    ]
