"""Makes the Keras layers that change their behaviour under tracing act as they do when called."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from .._core import keras_private
from .._core.swap import intercepted


@contextlib.contextmanager
def as_when_called() -> Iterator[None]:
    with (
        intercepted(keras_private.data_layer(), "__call__", _preprocess),
        intercepted(keras.layers.TimeDistributed, "call", _time_distributed),
    ):
        yield


def _preprocess(_: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    """In a graph, Keras casts the inputs to float, so Resizing no longer rounds uint8 images."""
    return keras.Layer.__call__(layer, *args, **kwargs)


def _time_distributed(
    plain: Callable[..., Any], layer: Any, inputs: Any, training: Any = None, mask: Any = None
) -> Any:
    """Treat the steps as a larger batch.

    Keras copies the inner layer for each step; and in 3.16, if their number is dynamic, it takes
    the batch size for it.
    """
    inner = layer.layer
    # A custom layer might mix the rows of a batch, so it is left to Keras where Keras is right.
    is_custom = any(
        not type(part).__module__.startswith("keras.") or isinstance(part, keras.layers.Lambda)
        for part in keras_private.all_layers(inner)
    )
    if inputs.shape[1] is not None and is_custom:
        return plain(layer, inputs, training=training, mask=mask)

    def merged(x: Any) -> Any:
        return tf.reshape(x, [-1, *keras.ops.shape(x)[2:]])

    options = {"training": training, "mask": None if mask is None else merged(mask)}
    accepted = inspect.signature(inner.call).parameters
    options = {
        key: value for key, value in options.items() if key in accepted and value is not None
    }
    outputs = inner.call(merged(inputs), **options)
    return tf.reshape(outputs, [*keras.ops.shape(inputs)[:2], *keras.ops.shape(outputs)[1:]])
