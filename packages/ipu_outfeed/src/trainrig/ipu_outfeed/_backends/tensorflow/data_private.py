"""Takes a `tf.data.Dataset` apart into its stages, which only private attributes tell of."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from ..._core import rows
from ..._core.frameworks import TENSORFLOW

_TOOL = "numbered on a tf.data.Dataset"


class Stage(NamedTuple):
    """The last method that was called to make a data set."""

    source: Any
    """The data set that it was called on."""
    apply: Callable[[Any, Any], Any]
    """Calls it on a numbered data set instead, with a stand-in for `function`."""
    function: Any = None
    """What the user gave to `map` or `filter`, as a function of one whole element."""
    filters: bool = False
    batches: bool = False


def _shuffle(old: Any, new: Any, _: Any) -> Any:
    # TensorFlow makes two seeds out of the global one and the user's, if there is either. Passing
    # the second again gives the same pair, and so the order of the data set without numbers.
    is_seeded = bool(old._seed != 0 or old._seed2 != 0)
    seed = int(old._seed2) if is_seeded else None
    return new.shuffle(old._buffer_size, seed, old._reshuffle_each_iteration)


def _batch(old: Any, new: Any, _: Any) -> Any:
    return new.batch(old._batch_size, old._drop_remainder)


def _padded_batch(old: Any, new: Any, _: Any) -> Any:
    _, row = rows.take(new.element_spec)
    shapes = rows.add(old._padded_shapes, row.shape)
    values = rows.add(old._padding_values, tf.zeros((), row.dtype))
    return new.padded_batch(old._batch_size, shapes, values, old._drop_remainder)


def _parallel_map(old: Any, new: Any, function: Any) -> Any:
    deterministic = {"true": True, "false": False}.get(old._deterministic)
    return new.map(function, old._num_parallel_calls, deterministic)


def _cache(old: Any, new: Any, _: Any) -> Any:
    # A file must not be shared with the data set without numbers, whose elements differ.
    path = old._filename.numpy()
    return new.cache(path + b".numbered" if path else "")


@functools.cache
def _appliers() -> dict[type, Callable[[Any, Any, Any], Any]]:
    """Return how to repeat each kind of stage, by its class. That is found by making a sample."""
    sample = tf.data.Dataset.range(1)
    same = tf.autograph.experimental.do_not_convert(lambda x: x)
    always = tf.autograph.experimental.do_not_convert(lambda _: True)
    return {
        # With a seed, so as to draw none from the user's sequence.
        type(sample.shuffle(1, seed=0)): _shuffle,
        type(sample.batch(1)): _batch,
        type(sample.batch(1, num_parallel_calls=1)): _batch,
        type(sample.padded_batch(1)): _padded_batch,
        type(sample.map(same)): lambda old, new, function: new.map(function),
        type(sample.map(same, num_parallel_calls=1)): _parallel_map,
        type(sample.filter(always)): lambda old, new, function: new.filter(function),
        type(sample.cache()): _cache,
        # TensorFlow 2.20 takes no tensor for this size.
        type(sample.prefetch(1)): lambda old, new, _: new.prefetch(int(old._buffer_size)),
        type(sample.repeat()): lambda old, new, _: new.repeat(old._count),
        type(sample.take(1)): lambda old, new, _: new.take(old._count),
        type(sample.skip(1)): lambda old, new, _: new.skip(old._count),
        type(sample.shard(1, 0)): lambda old, new, _: new.shard(old._num_shards, old._index),
        type(sample.with_options(tf.data.Options())): (
            lambda old, new, _: new.with_options(old.options())
        ),
    }


@functools.cache
def _batching_types() -> tuple[type, ...]:
    sample = tf.data.Dataset.range(1)
    parallel = sample.batch(1, num_parallel_calls=1)
    return type(sample.batch(1)), type(parallel), type(sample.padded_batch(1))


@functools.cache
def _moving_types() -> tuple[type, ...]:
    """Return the kinds of stage after which an element's position is not one example's."""
    sample = tf.data.Dataset.range(1)
    shuffled, random = sample.shuffle(1, seed=0), tf.data.Dataset.random(0)
    length = tf.autograph.experimental.do_not_convert(lambda _: 1)
    bucketed = sample.bucket_by_sequence_length(length, [1], [1, 1])
    return (*_batching_types(), *map(type, (shuffled, random, sample.repeat(), bucketed)))


def moves_examples(dataset: Any) -> bool:
    """Whether any stage of a data set shuffles, repeats or batches, or has no fixed order."""
    if not hasattr(dataset, "_inputs"):
        raise TENSORFLOW.lacks("Dataset._inputs", tool=_TOOL)
    if isinstance(dataset, _moving_types()):
        return True
    if getattr(dataset, "_deterministic", None) == "false":
        return True
    return any(map(moves_examples, dataset._inputs()))


def last_stage(dataset: Any) -> Stage | None:
    """Return the stage that made a data set, or None if it is of a kind that we cannot repeat."""
    applier = _appliers().get(type(dataset))
    if applier is None:
        return None

    def apply(numbered: Any, function: Any) -> Any:
        try:
            return applier(dataset, numbered, function)
        except AttributeError as error:
            raise TENSORFLOW.lacks(f"{type(dataset).__name__}.{error.name}", tool=_TOOL) from error

    (source,) = dataset._inputs()
    traced = dataset._functions()
    function = _as_it_was_traced(traced[0], source.element_spec) if traced else None
    filters = hasattr(dataset, "_predicate")
    return Stage(source, apply, function, filters, isinstance(dataset, _batching_types()))


def _as_it_was_traced(traced: Any, element_spec: Any) -> Callable[[Any], Any]:
    """Return a function that runs the graph of a `map` or `filter` on an element.

    The user's Python function must not be traced again, as what it refers to may have changed: the
    lambdas of `for f in augmentations: data = data.map(lambda x: f(x))` would all get the last `f`.
    """
    module = "tensorflow.python.data.util.structure"
    flatten = TENSORFLOW.require(f"{module}:to_tensor_list", tool=_TOOL)
    unflatten = TENSORFLOW.require(f"{module}:from_compatible_tensor_list", tool=_TOOL)

    def function(element: Any) -> Any:
        results = traced.function(*flatten(element_spec, element))
        return unflatten(traced.output_structure, results)

    return function
