"""Gives a source the inputs and outputs that the file is to have, where they are not the model's.

Each function returns a new source, which is traced and verified like any other.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from .._core import keras_private
from .._core.swap import LOCK, intercepted
from .._core.types import IMAGE_RANK
from .._errors import ExportError
from .._report import State
from .source import Results, Source
from .structures import distinct

TO_CHANNELS_FIRST = (0, 3, 1, 2)
TO_CHANNELS_LAST = (0, 2, 3, 1)


def with_channels_first(source: Source) -> Source:
    """Take each image, which is any input of four axes, as (batch, channels, height, width)."""
    images = [i for i, spec in enumerate(source.inputs) if spec.shape.rank == IMAGE_RANK]
    if not images:
        shapes = ", ".join(str(spec.shape) for spec in source.inputs)
        raise ValueError(f"channels_first needs an input of four axes, but the inputs are {shapes}")
    formats = {getattr(layer, "data_format", None) for layer in source.layers}
    if "channels_first" in formats and "channels_last" not in formats:
        return source  # It takes them so already.

    specs, samples = list(source.inputs), list(source.samples or ())
    for position in images:
        spec = specs[position]
        shape = [spec.shape[axis] for axis in TO_CHANNELS_FIRST]
        specs[position] = tf.TensorSpec(shape, spec.dtype, spec.name)
        if samples:
            samples[position] = samples[position].transpose(TO_CHANNELS_FIRST)

    # A tf.function takes TensorFlow's tensors, whichever back end Keras has.
    transpose = keras.ops.transpose if source.layers else tf.transpose

    def call(*tensors: Any) -> Results:
        own = [transpose(x, TO_CHANNELS_LAST) if i in images else x for i, x in enumerate(tensors)]
        return source.call(*own)

    return dataclasses.replace(
        source, inputs=tuple(specs), call=call, samples=tuple(samples) or None
    )


def with_state(source: Source) -> Source:
    """Pass the state of each stateful RNN in and out, after the model's own inputs and outputs."""
    variables, names = [], []
    for layer in source.layers:
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            if not layer.built:
                raise ValueError(
                    f"the stateful layer {layer.name!r} has no state yet; call the model"
                )
            own = keras.tree.flatten(layer.states)
            variables += own
            names += [f"{layer.name}_state_{index}" for index in range(len(own))]
    if not variables:
        return source

    taken = [*(spec.name for spec in source.inputs), *source.output_names]
    state = tuple(State(name, f"{name}_next") for name in distinct(names, taken))
    pairs = list(zip(variables, state, strict=True))
    specs = [
        tf.TensorSpec(variable.shape, variable.dtype, names.input) for variable, names in pairs
    ]
    count = len(source.inputs)

    def call(*tensors: Any) -> Results:
        run = _run_with_state if tf.executing_eagerly() else _trace_with_state
        results, new_values = run(source, tensors[:count], variables, tensors[count:])
        return [*results, *zip((each.output for each in state), new_values, strict=True)]

    samples = source.samples
    if samples is not None:
        samples += tuple(tf.zeros(spec.shape, spec.dtype).numpy() for spec in specs)
    output_names = source.output_names and [*source.output_names, *(each.output for each in state)]
    return dataclasses.replace(
        source,
        inputs=(*source.inputs, *specs),
        call=call,
        samples=samples,
        output_names=output_names,
        state=state,
    )


def _run_with_state(
    source: Source, inputs: Sequence[Any], variables: Sequence[Any], values: Sequence[Any]
) -> tuple[Results, list[Any]]:
    """Run the model as the user does, from a given state, and leave its own state as it was."""
    with LOCK:
        before = [keras.ops.copy(variable.value) for variable in variables]
        try:
            _assign(variables, values)
            return source.call(*inputs), [keras.ops.copy(each.value) for each in variables]
        finally:
            _assign(variables, before)


def _assign(variables: Sequence[Any], values: Sequence[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def _trace_with_state(
    source: Source, inputs: Sequence[Any], variables: Sequence[Any], values: Sequence[Any]
) -> tuple[Results, list[Any]]:
    with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
        results = source.call(*inputs)

    # The scope has swallowed the changes to any other variable too.
    for other in source.layers[0].variables:
        is_state = any(other is variable for variable in variables)
        if not is_state and scope.get_current_value(other) is not None:
            raise ExportError(
                f"cannot export {source.name!r}: its variable {other.path!r} changes with every "
                "call, and an ONNX file keeps no state; pass it in as an input"
            )
    return results, [scope.get_current_value(variable) for variable in variables]


def read_dynamic_axes(dynamic_axes: Any) -> dict[str, dict[int, str | None]]:
    """Bring the argument `dynamic_axes` into one form. An axis without a name gets None.

    >>> read_dynamic_axes({"x": {0: "batch"}, "y": [0, 1]})
    {'x': {0: 'batch'}, 'y': {0: None, 1: None}}
    """
    expected = "expected a dict such as {'tokens': {0: 'batch', 1: 'length'}} or {'tokens': [0, 1]}"
    if dynamic_axes is not None and not isinstance(dynamic_axes, Mapping):
        raise TypeError(f"dynamic_axes is {dynamic_axes!r}; {expected}")
    result = {}
    for name, axes in (dynamic_axes or {}).items():
        named = dict.fromkeys(axes) if isinstance(axes, list | tuple) else axes
        is_valid = isinstance(named, Mapping) and all(
            isinstance(axis, int) and isinstance(label, str | None) and label != ""
            for axis, label in named.items()
        )
        if not is_valid:
            raise TypeError(f"dynamic_axes has {axes!r} for {name!r}; {expected}")
        result[name] = dict(named)
    return result


def checked_axes(spec: Any, axes: Mapping[int, str | None]) -> dict[int, str | None]:
    """Count the axes of a tensor from the front, or raise ValueError for one that it lacks."""
    rank = spec.shape.rank
    for axis in axes:
        if not -rank <= axis < rank:
            raise ValueError(
                f"dynamic_axes names axis {axis} of {spec.name!r}, which is {spec.shape}"
            )
    return {axis % rank: label for axis, label in axes.items()}


def with_dynamic_axes(source: Source, dynamic_axes: Mapping[str, Mapping[int, Any]]) -> Source:
    """Free the listed axes of the inputs. The others stay as the model has them."""
    specs = []
    freed: dict[tuple[int, int], int] = {}
    for position, spec in enumerate(source.inputs):
        listed = checked_axes(spec, dynamic_axes.get(spec.name, {}))
        shape = [None if axis in listed else size for axis, size in enumerate(spec.shape)]
        specs.append(tf.TensorSpec(shape, spec.dtype, spec.name))
        freed |= {(position, axis): spec.shape[axis] for axis in listed if spec.shape[axis]}
    if not freed:
        return source
    if not source.layers and source.has_declared_inputs:
        raise ValueError(
            f"dynamic_axes frees an axis that {source.name!r} was traced with a fixed size for; "
            "trace it with None there"
        )
    return dataclasses.replace(source, inputs=tuple(specs), freed_axes=freed)


def with_any_sizes(source: Source) -> Source:
    """Let a model take other sizes than its Input layers declare. Its layers still check theirs."""

    def check(plain: Callable[..., Any], layer: Any, inputs: Any) -> None:
        if not isinstance(layer, keras.Model):
            plain(layer, inputs)

    def call(*tensors: Any) -> Results:
        with LOCK, intercepted(keras.Layer, keras_private.CHECK_INPUTS, check):
            return source.call(*tensors)

    return dataclasses.replace(source, call=call)
