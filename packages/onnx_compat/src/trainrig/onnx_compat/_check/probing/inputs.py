"""Invents values for a model's inputs: from nothing, or as variations of others.

Most of these functions offer several candidates, since only running the model shows which of them
it accepts. `are_ids` tells, for each input, whether the model reads it as integers.
"""

import enum
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from ..._core.types import Array
from ..._model.source import Source

_BATCH_SIZE = 2
# Tried in turn for the other dynamic axes, since pooling or a Fourier transform may need many.
_LENGTHS = (8, 32, 64, 256, 1024, 16384)
_MOST_ELEMENTS = 2**25  # No longer length is tried once an input would be larger than this.

_WORDS = ("the", "Cat", "", "naïve café", "42")
_ENTRIES_PER_LOOKUP = 50  # How much of each lookup layer's vocabulary is used.
_MOST_EMBEDDING_IDS = 1000
_IDS_WITHOUT_EMBEDDING = 10

_SHARE_OF_TRUE = 0.7  # Booleans are often masks, which should leave most of the data in.
_PIXEL_SCALE = 0.01  # A Rescaling layer with a smaller factor than this expects pixels.
_SMALL_STEP = 0.05  # How far toward other values a careful variation moves.


class _Floats(enum.Enum):
    """What to fill a float input with."""

    NORMAL = enum.auto()
    PIXELS = enum.auto()  # From 0 to 255, in inputs that have the rank of an image.
    IDS = enum.auto()
    POSITIVE = enum.auto()  # Safely inside the domains of log, sqrt and their kin.


class _Pool(NamedTuple):
    """The values that integer inputs and string inputs are drawn from."""

    ids: list[int]
    words: list[str]


def generated(
    source: Source, shapes: Sequence[Any], are_ids: Sequence[bool], rng: np.random.Generator
) -> Iterator[list[Array]]:
    """Yield guesses at valid inputs, from the most telling to the most harmless."""
    pools = _pools(source)
    most_telling = _Floats.PIXELS if _scales_pixels(source) else _Floats.NORMAL
    for sizes in _candidate_sizes(shapes, source.freed_axes):
        for floats in (most_telling, _Floats.IDS, _Floats.POSITIVE):
            for pool in pools:
                inputs = []
                for spec, size, is_ids in zip(source.inputs, sizes, are_ids, strict=True):
                    own_floats = _Floats.IDS if is_ids else floats
                    inputs.append(_draw(spec.dtype, size, own_floats, pool, rng))
                yield inputs


def _layers_of(source: Source, kind: Any) -> list[Any]:
    return [layer for layer in source.layers if isinstance(layer, kind)]


def _pools(source: Source) -> list[_Pool]:
    """Return a wide pool, which has values outside the vocabularies too, and a safe one."""
    known_words = []
    known_ids = []
    for lookup in _layers_of(source, keras.layers.StringLookup | keras.layers.IntegerLookup):
        for entry in lookup.get_vocabulary()[:_ENTRIES_PER_LOOKUP]:
            if isinstance(entry, str):
                known_words.append(str(entry))
            elif entry >= 0:  # -1 stands for every unknown value.
                known_ids.append(int(entry))

    # An id has to fit the smallest table, as we do not know which input goes to which.
    table_sizes = [layer.input_dim for layer in _layers_of(source, keras.layers.Embedding)]
    id_count = _IDS_WITHOUT_EMBEDDING
    if table_sizes:
        id_count = min(*table_sizes, _MOST_EMBEDDING_IDS)

    wide = _Pool(ids=[*range(id_count), *known_ids], words=[*_WORDS, *known_words])
    safe = _Pool(ids=known_ids or [0, 1], words=known_words or ["1", "2"])
    return [wide, safe]


def has_scaled_pixels(source: Source) -> bool:
    """Tell whether the samples look divided by 255, for a model that does that itself."""
    floats = [sample for sample in source.samples or () if sample.dtype.kind == "f"]
    are_small = all(np.abs(sample).max(initial=0) <= 1 for sample in floats)
    return bool(floats) and are_small and _scales_pixels(source)


def _scales_pixels(source: Source) -> bool:
    """A model that divides by 255 would see a black image in values around 0."""
    for rescaling in _layers_of(source, keras.layers.Rescaling):
        if 0 < np.abs(rescaling.scale).max() < _PIXEL_SCALE:
            return True
    return False


def _candidate_sizes(
    shapes: Sequence[Any], declared: Mapping[tuple[int, int], int]
) -> Iterator[list[list[int]]]:
    """Yield a full shape for each input, with ever longer dynamic axes.

    An axis that the model has `declared` a size for keeps it, since that one is sure to work.
    """
    shapes = [
        [declared.get((position, axis), size) for axis, size in enumerate(shape)]
        for position, shape in enumerate(shapes)
    ]
    yield [_filled(shape, _LENGTHS[0]) for shape in shapes]

    has_dynamic_length = any(None in list(shape)[1:] for shape in shapes)
    if not has_dynamic_length:
        return
    for length in _LENGTHS[1:]:
        sizes = [_filled(shape, length) for shape in shapes]
        if max(map(np.prod, sizes)) > _MOST_ELEMENTS:
            return
        yield sizes


def _filled(shape: Any, length: int) -> list[int]:
    """Give each dynamic axis a size: (None, None, 3) becomes [2, length, 3]."""
    sizes = []
    for axis, size in enumerate(shape):
        default = _BATCH_SIZE if axis == 0 else length
        sizes.append(size or default)
    return sizes


def _draw(
    dtype: Any, size: list[int], floats: _Floats, pool: _Pool, rng: np.random.Generator
) -> Array:
    if dtype == tf.string:
        # Every word in turn, so that even a small input has several kinds.
        return np.resize(rng.permutation(np.array(pool.words, object)), size)

    values: Any
    could_be_image = len(size) > 2
    if dtype == tf.bool:
        values = rng.random(size) < _SHARE_OF_TRUE
    elif dtype == tf.uint8 and could_be_image:
        values = rng.integers(0, 256, size)
    elif dtype.is_integer or floats is _Floats.IDS:
        values = rng.choice(pool.ids, size)
    elif floats is _Floats.PIXELS and could_be_image:
        values = rng.uniform(0, 255, size)
    elif floats is _Floats.POSITIVE:
        values = rng.uniform(0.1, 0.9, size)
    else:
        values = rng.standard_normal(size)
    return np.asarray(values).astype(dtype.as_numpy_dtype)


def other_values(inputs: Sequence[Array], rng: np.random.Generator) -> Iterator[list[Array]]:
    """Yield inputs of the same shapes and range, from the boldest to the most careful."""
    yield [_redrawn(array, rng) for array in inputs]
    yield [_moved_slightly(array, rng) for array in inputs]
    yield [np.roll(array, 1) for array in inputs]


def _finite_floats(array: Array) -> Array:
    """Return the values that span an array's range. Only floats have one to draw from."""
    if array.dtype.kind != "f":
        return np.empty(0)
    finite: Array = array[np.isfinite(array)]
    return finite


def _redrawn(array: Array, rng: np.random.Generator) -> Array:
    """Draw new floats. Shuffle anything else, as other ids or words might not be valid."""
    if _finite_floats(array).size:
        return _mixed_with_random(array, 1, rng)

    is_constant = array.dtype.kind != "f" and (array == array.flat[0]).all()
    if not is_constant:
        return rng.permutation(array.ravel()).reshape(array.shape)
    if array.dtype == object:
        return array
    # Shuffling a sample of all zeros would change nothing.
    return rng.integers(0, 2, array.shape).astype(array.dtype)


def _moved_slightly(array: Array, rng: np.random.Generator) -> Array:
    """Move floats a little, unless all are whole numbers, which may be ids."""
    finite = _finite_floats(array)
    if (finite == finite.round()).all():
        return array
    return _mixed_with_random(array, _SMALL_STEP, rng)


def _mixed_with_random(array: Array, share: float, rng: np.random.Generator) -> Array:
    """Mix in a `share` of uniform values from the array's range."""
    finite = _finite_floats(array)
    low, high = float(finite.min()), float(finite.max())
    if low == high:
        high += 1
    random = rng.uniform(low, high, array.shape)
    return np.asarray((1 - share) * array + share * random, array.dtype)


def padded(source: Source, inputs: Sequence[Array], are_ids: Sequence[bool]) -> list[Array]:
    """End every other sequence halfway, so that masks have something to do."""
    has_embedding = bool(_layers_of(source, keras.layers.Embedding))
    maskings = _layers_of(source, keras.layers.Masking)

    result = []
    for array, is_ids in zip(inputs, are_ids, strict=True):
        blank = None
        if array.ndim == 2 and has_embedding and (is_ids or array.dtype.kind in "biu"):
            blank = 0
        elif array.ndim > 2 and maskings and array.dtype.kind == "f":
            blank = maskings[0].mask_value

        copy = array.copy()
        if blank is not None:
            halfway = (array.shape[1] + 1) // 2
            copy[::2, halfway:] = blank
        result.append(copy)
    return result


def made_finite(array: Array, rng: np.random.Generator) -> Array:
    """Replace NaN and infinities by other values of the array, since they may hide all else."""
    if array.dtype.kind != "f" or np.isfinite(array).all():
        return array
    finite = _finite_floats(array)
    others = rng.choice(finite, array.shape) if finite.size else rng.standard_normal(array.shape)
    return np.where(np.isfinite(array), array, others).astype(array.dtype)
