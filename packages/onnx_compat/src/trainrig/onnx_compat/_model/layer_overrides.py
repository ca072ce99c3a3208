"""Makes the Keras layers that change their behaviour under tracing act as they do when called."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from .._core import keras_private
from .._core.swap import intercepted


@contextlib.contextmanager
def as_when_called() -> Iterator[None]:
    """Apply the overrides to what this thread traces. Hold `swap.LOCK`."""
    with (
        intercepted(keras_private.data_layer(), "__call__", _call_preprocessing),
        intercepted(keras.layers.TimeDistributed, "call", _call_time_distributed),
        intercepted(keras.layers.CenterCrop, keras_private.CENTER_CROP, _center_crop),
        intercepted(keras.Layer, keras_private.OPEN_NAME_SCOPE, _open_name_scope),
    ):
        yield


def _call_preprocessing(plain: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a preprocessing layer as any other, leaving out what Keras adds for tf.data.

    In a graph, Keras casts the inputs to float, so Resizing no longer rounds uint8 images.
    """
    return keras.Layer.__call__(layer, *args, **kwargs)


def _open_name_scope(plain: Callable[..., Any], layer: Any) -> Any:
    """Spell a name such as "my model" as a graph allows. A direct call takes any."""
    scope = plain(layer)
    allowed = re.sub(r"^[^A-Za-z0-9.]|[^A-Za-z0-9_.>-]", ".", layer.name)
    return scope if allowed == layer.name else keras.name_scope(allowed, caller=layer)


def _center_crop(
    plain: Callable[..., Any], layer: Any, images: Any, interpolation: str = "bilinear"
) -> Any:
    """Enlarge an image that is smaller than the crop. Keras does that only for static sizes."""
    first_axis = -2 if layer.data_format == "channels_first" else -3
    height, width = keras.ops.shape(images)[first_axis:][:2]
    if isinstance(height, int) and isinstance(width, int):
        return plain(layer, images, interpolation)

    def enlarged() -> Any:
        size = [layer.height, layer.width]
        resize = keras.preprocessing.image.smart_resize
        return tf.cast(resize(images, size, interpolation, layer.data_format), images.dtype)

    fits = tf.logical_and(height >= layer.height, width >= layer.width)
    result = tf.cond(fits, lambda: plain(layer, images, interpolation), enlarged)
    return tf.ensure_shape(result, layer.compute_output_shape(tuple(images.shape)))


def _call_time_distributed(
    plain: Callable[..., Any], layer: Any, inputs: Any, training: Any = None, mask: Any = None
) -> Any:
    """Treat the steps as a larger batch: (batch, time, ...) becomes (batch * time, ...) and back.

    Keras copies the inner layer for each step; and in 3.16, if their number is dynamic, it takes
    the batch size for it.
    """
    inner = layer.layer
    # A custom layer might mix the rows of a batch, so it is left to Keras where Keras is right.
    has_static_length = inputs.shape[1] is not None
    if has_static_length and any(map(_runs_user_code, keras_private.all_layers(inner))):
        return plain(layer, inputs, training=training, mask=mask)

    options = {}
    accepted = inspect.signature(inner.call).parameters
    if training is not None and "training" in accepted:
        options["training"] = training
    if mask is not None and "mask" in accepted:
        options["mask"] = _merge_batch_and_time(mask)

    outputs = inner.call(_merge_batch_and_time(inputs), **options)
    batch_and_time = keras.ops.shape(inputs)[:2]
    return tf.reshape(outputs, [*batch_and_time, *keras.ops.shape(outputs)[1:]])


def _runs_user_code(layer: Any) -> bool:
    package = type(layer).__module__.partition(".")[0]
    return package != keras.__name__ or isinstance(layer, keras.layers.Lambda)


def _merge_batch_and_time(tensor: Any) -> Any:
    return tf.reshape(tensor, [-1, *keras.ops.shape(tensor)[2:]])
