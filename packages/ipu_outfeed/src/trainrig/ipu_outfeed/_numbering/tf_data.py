"""Numbers a `tf.data.Dataset`, by the order that its examples have before they are shuffled.

A data set is a chain of *stages*, such as `source.map(f).shuffle(n).batch(b)`. The examples are
counted just before the first stage that shuffles, repeats or batches them, and the stages from
there on are applied again to the numbered examples.
"""

from typing import Any

import tensorflow as tf

from .._backends.tensorflow import data_private
from .._backends.tensorflow.data_private import Stage
from .._core import rows

_NUMBER_EARLIER = "call numbered before that, as in numbered(examples).shuffle(1000).batch(32)"


def number_dataset(dataset: Any, ids: Any) -> Any:
    """Return a data set like this one, whose examples have their rows."""
    rows.refuse_if_numbered(dataset.element_spec)
    stages = []
    while data_private.moves_examples(dataset):
        stage = data_private.last_stage(dataset)
        if stage is None:
            raise ValueError(
                f"cannot follow the examples through this data set's {type(dataset).__name__}, "
                f"which comes after they are shuffled, repeated or batched; {_NUMBER_EARLIER}"
            )
        stages.append(stage)
        dataset = stage.source

    will_batch = any(stage.batches for stage in stages)
    if not will_batch and _yields_batches(dataset):
        numbered = _count_in_batches(dataset, _lookup(ids, count=None))
    else:
        known_count = int(dataset.cardinality())
        look_up = _lookup(ids, known_count if known_count >= 0 else None)
        numbered = _count(dataset, look_up)
        if ids is not None and known_count == tf.data.UNKNOWN_CARDINALITY:
            # Each example that a `filter` or `ignore_errors` drops would shift all the later ids.
            numbered = numbered.apply(tf.data.experimental.assert_cardinality(len(ids)))
    for stage in reversed(stages):
        numbered = _apply(stage, numbered)
    return numbered


def _yields_batches(dataset: Any) -> bool:
    """Whether a source looks like a generator of batches: nothing has a known first axis."""
    shapes = [getattr(spec, "shape", None) for spec in tf.nest.flatten(dataset.element_spec)]
    return all(shape is not None and shape.rank and shape[0] is None for shape in shapes)


def _lookup(ids: Any, count: int | None) -> Any:
    """Return the function from positions to encoded rows."""
    if ids is None:
        return lambda positions: tf.cast(positions, tf.int32)
    encoded = tf.constant(rows.encode(ids, count))

    def look_up(positions: Any) -> Any:
        limit = tf.constant(len(encoded), tf.int64)
        check = tf.debugging.assert_less(positions, limit, "there are more examples than ids")
        with tf.control_dependencies([check]):
            return tf.gather(encoded, positions)

    return look_up


def _count(dataset: Any, look_up: Any) -> Any:
    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def number(position: Any, example: Any) -> Any:
        return rows.add(example, look_up(position))

    return dataset.enumerate().map(number)


def _count_in_batches(dataset: Any, look_up: Any) -> Any:
    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def number(start: Any, batch: Any) -> tuple[Any, Any]:
        stop = start + tf.shape(tf.nest.flatten(batch)[0], tf.int64)[0]
        return stop, rows.add(batch, look_up(tf.range(start, stop)))

    return dataset.scan(tf.constant(0, tf.int64), number)


def _apply(stage: Stage, numbered: Any) -> Any:
    """Apply a stage to numbered elements, and keep its function from seeing the rows."""
    if stage.function is None:
        return stage.apply(numbered, None)
    is_tuple = isinstance(numbered.element_spec, tuple)
    user_function = stage.function
    structure = stage.source.element_spec

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def function(*parts: Any) -> Any:
        element, encoded = rows.take(parts if is_tuple else parts[0])
        if hasattr(structure, "_fields"):  # numbering made a plain tuple of a named one
            element = type(structure)(*element)
        result = user_function(element)
        return result if stage.filters else rows.add(result, encoded)

    return stage.apply(numbered, function)
