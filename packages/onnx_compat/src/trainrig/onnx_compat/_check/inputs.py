"""Invents values for a model's inputs."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from .._core.types import Array
from .._model.source import Source

_LENGTHS = (8, 32, 64, 256, 1024, 16384)  # Tried in turn for a dynamic axis without a sample.
_WORDS = ("the", "Cat", "", "naïve café", "42")


def generated(
    source: Source, shapes: Sequence[Any], are_ids: Sequence[bool], rng: np.random.Generator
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
        for floats in ("pixels" if _scales_pixels(source) else "normal", "ids", "positive"):
            for ids, texts in pools:
                yield [
                    _draw(spec.dtype, size, "ids" if is_ids else floats, ids, texts, rng)
                    for spec, size, is_ids in zip(source.inputs, sizes, are_ids, strict=True)
                ]


def _scales_pixels(source: Source) -> bool:
    """A model that divides by 255 would see a black image in values around 0."""
    scales = [x.scale for x in source.layers if isinstance(x, keras.layers.Rescaling)]
    return any(0 < np.abs(scale).max() < 0.01 for scale in scales)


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
    elif floats == "pixels" and len(size) > 2:
        values = rng.uniform(0, 255, size)
    else:
        values = rng.uniform(0.1, 0.9, size) if floats == "positive" else rng.standard_normal(size)
    return np.asarray(values).astype(dtype.as_numpy_dtype)


def other_values(inputs: Sequence[Array], rng: np.random.Generator) -> Iterator[list[Array]]:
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


def padded(source: Source, inputs: Sequence[Array], are_ids: Sequence[bool]) -> list[Array]:
    """End every other sequence early, so that masks have something to do."""
    embeds = any(isinstance(x, keras.layers.Embedding) for x in source.layers)
    blanks = [x.mask_value for x in source.layers if isinstance(x, keras.layers.Masking)]
    result = [x.copy() for x in inputs]
    for x, is_ids in zip(result, are_ids, strict=True):
        if x.ndim == 2 and embeds and (is_ids or x.dtype.kind in "biu"):
            x[::2, (x.shape[1] + 1) // 2 :] = 0
        elif x.ndim > 2 and blanks and x.dtype.kind == "f":
            x[::2, (x.shape[1] + 1) // 2 :] = blanks[0]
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
