"""Brings every kind of model into one form: named flat inputs, and a function of them."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from . import _keras_private
from ._errors import ExportError
from ._handlers.builder import Array
from ._loading import load
from ._structures import (
    distinct,
    in_order,
    is_array_like,
    map_leaves,
    match_samples,
    named_leaves,
    to_array,
)


@dataclass
class Source:
    name: str
    inputs: list[Any]
    """One named tf.TensorSpec per input."""
    call: Callable[..., Any]
    """Takes one tensor per input, and returns any structure of tensors."""
    samples: list[Array] | None = None
    output_names: Sequence[str] = ()
    layers: Sequence[Any] = ()
    owner: Any = None
    """A loaded SavedModel, whose functions do not keep its variables alive."""

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        tensors = [tf.constant(x, spec.dtype) for x, spec in zip(arrays, self.inputs, strict=True)]
        try:
            results = self.call(*tensors)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
            # Some channels_first and dilated ops have a CPU kernel in XLA only.
            if "support" not in error.message:
                raise
            results = tf.function(self.call, jit_compile=True, autograph=False)(*tensors)
        return [to_array(y) for _, y in named_leaves(results)]


def resolve(model: Any, samples: Any, signature: Any) -> Source:
    if (backend := keras.backend.backend()) != "tensorflow" and not _is_function(model):
        raise ExportError(
            f"Keras runs on its {backend} back end in this process, and exporting needs the "
            'TensorFlow one. Call model.save("model.keras"), then run '
            "`trainrig-onnx export model.keras model.onnx`, which switches to it by itself"
        )
    if isinstance(model, str | os.PathLike):
        model = load(Path(model).expanduser())
    if isinstance(model, keras.Layer):
        source = _from_keras(model, samples, signature)
    elif _is_function(model):
        source = _from_function(model, samples, signature)
    elif isinstance(getattr(model, "signatures", None), Mapping):
        source = _from_function(_serving_function(model), samples, signature)
        source.owner = model
    else:
        raise TypeError(
            f"cannot export a {type(model).__module__}.{type(model).__qualname__}; expected a "
            "Keras 3 model, a tf.function, or the path of a .keras file, .h5 file or SavedModel"
        )
    if samples is not None:
        source.samples = match_samples(source.inputs, samples)
    for i, spec in enumerate(source.inputs):
        if spec.shape.rank is None:  # ONNX wants to know it.
            if source.samples is None:
                raise ValueError(f"input {spec.name!r} has unknown rank; pass sample_inputs")
            source.inputs[i] = tf.TensorSpec([None] * source.samples[i].ndim, spec.dtype, spec.name)
    return source


def _is_function(model: Any) -> bool:
    return isinstance(model, tf.types.experimental.Callable) or hasattr(
        model, "get_concrete_function"
    )


def _serving_function(loaded: Any) -> Any:
    names = sorted(loaded.signatures)
    if "serving_default" in names or len(names) == 1:
        return loaded.signatures[names[0] if len(names) == 1 else "serving_default"]
    raise ValueError(
        f"the SavedModel has no default signature (it has {names or 'none'}); pass one of its "
        "functions, as in export(tf.saved_model.load(folder).signatures[name], path)"
    )


def _from_keras(model: Any, samples: Any, signature: Any) -> Source:
    parameters = inspect.signature(model.call).parameters
    has_mode = isinstance(model, keras.Model) or "training" in parameters
    call = functools.partial(model, training=False) if has_mode else model
    if (structure := _keras_private.input_structure(model)) is not None:
        source = _flattened(model.name, [structure], ["input"], call, signature)
        source.output_names = _keras_private.output_names(model)
    else:
        names, built = _required_parameters(model.call), _keras_private.build_shapes(model)
        if signature is not None:
            arguments = _as_arguments(signature, names, built)
        elif samples is not None:
            arrays = _as_arguments(samples, names, built)
            arguments = _specs_from_samples(arrays, model.input_dtype, built)
        else:
            arguments = _specs_from_build(model)
        source = _flattened(model.name, arguments, names, call, None)
    source.layers = _keras_private.all_layers(model)
    return source


def _from_function(function: Any, samples: Any, signature: Any) -> Source:
    name = getattr(function, "__name__", "model")
    concrete = function if hasattr(function, "structured_input_signature") else None
    if concrete is None and function.input_signature is not None:
        concrete = function.get_concrete_function()
    if concrete is not None:
        positional, named = concrete.structured_input_signature

        def call(*arguments: Any) -> Any:
            return concrete(*arguments[:-1], **arguments[-1])

        return _flattened(name, [*positional, named], [], call, signature)
    if samples is None and signature is None:
        raise ValueError(
            f"the tf.function {name!r} has no signature; pass sample_inputs or input_signature"
        )
    names = _required_parameters(function.python_function)
    arguments = _as_arguments(signature if signature is not None else samples, names, [])
    if signature is None:
        arguments = _specs_from_samples(arguments, None, [])
    return _flattened(name, arguments, names, function, None)


def _required_parameters(function: Callable[..., Any]) -> list[str]:
    """Name the positional parameters without a default; "*" stands for *args."""
    return [
        "*" if p.kind is p.VAR_POSITIONAL else p.name
        for p in inspect.signature(function).parameters.values()
        if p.default is p.empty and p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)
    ]


def _as_arguments(given: Any, names: Sequence[str], built: Sequence[Any]) -> list[Any]:
    """Decide whether a list or dict holds the arguments, or is the only one."""
    if is_array_like(given):
        return [given]
    if isinstance(given, Mapping):
        return [given[name] for name in names] if set(given) == set(names) else [dict(given)]
    built_on_list = bool(built) and isinstance(built[0], list) and not _is_shape(built[0])
    if len(names) > 1 or "*" in names or (len(given) == 1 and not built_on_list):
        return list(given)
    return [given]


def _is_shape(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(n is None or isinstance(n, int) for n in value)


def _built_specs(shapes: Sequence[Any], dtype: str) -> list[Any]:
    return [
        map_leaves(lambda shape: tf.TensorSpec([None, *shape[1:]], dtype), each, _is_shape)
        for each in shapes
    ]


def _specs_from_build(model: Any) -> list[Any]:
    if shapes := _keras_private.build_shapes(model):
        return _built_specs(shapes, model.input_dtype)
    raise ValueError(
        f"the model {model.name!r} has not been built, so its inputs are unknown; pass "
        "sample_inputs or input_signature"
    )


def _specs_from_samples(arguments: list[Any], float_type: str | None, built: Sequence[Any]) -> Any:
    """Make the first axis dynamic, and any other that the model was built to leave open."""
    arrays = map_leaves(to_array, arguments, is_array_like)
    flat, specs = keras.tree.flatten(arrays), []
    hints = keras.tree.flatten(_built_specs(built, "float32"))
    for i, array in enumerate(flat):
        shape = [None, *array.shape[1:]][: array.ndim]
        if len(hints) == len(flat) and hints[i].shape.rank == array.ndim:
            shape = [hint and size for size, hint in zip(shape, hints[i].shape, strict=True)]
        narrow = float_type is not None and array.dtype == np.float64 and float_type != "float64"
        specs.append(tf.TensorSpec(shape, "float32" if narrow else array.dtype))
    return keras.tree.pack_sequence_as(arrays, specs)


def _flattened(
    name: str,
    arguments: list[Any],
    parameters: Sequence[str],
    call: Callable[..., Any],
    signature: Any,
) -> Source:
    """Flatten structured arguments. `signature`, if given, overrides their shapes."""
    leaves = keras.tree.flatten(arguments)
    places = [i for i, leaf in enumerate(leaves) if hasattr(leaf, "shape")]
    shaped, names = [leaves[i] for i in places], _input_names(arguments, parameters)
    if not all(map(_is_dense, shaped)):
        raise ExportError(f"{name!r} has a sparse or ragged input; ONNX needs dense ones")
    if signature is not None:
        shaped = in_order(names, signature, "input_signature")
    specs = [tf.TensorSpec(x.shape, x.dtype, name) for x, name in zip(shaped, names, strict=True)]

    def flat_call(*tensors: Any) -> Any:
        filled = list(leaves)
        for place, tensor in zip(places, tensors, strict=True):
            filled[place] = tensor
        return call(*keras.tree.pack_sequence_as(arguments, filled))

    return Source(name, specs, flat_call)


def _is_dense(spec: Any) -> bool:
    if isinstance(spec, tf.SparseTensorSpec | tf.RaggedTensorSpec):
        return False
    return not (getattr(spec, "sparse", False) or getattr(spec, "ragged", False))


def _input_names(arguments: Sequence[Any], parameters: Sequence[str]) -> list[str]:
    """Name each input by its dict key, else by its own name, else by its parameter."""
    names: list[str] = []
    for position, argument in enumerate(arguments):
        stem = parameters[position] if position < len(parameters) else "*"
        found = [(key, leaf) for key, leaf in named_leaves(argument) if hasattr(leaf, "shape")]
        for i, (key, leaf) in enumerate(found):
            default = f"{stem}_{i}" if len(found) > 1 else stem
            default = f"input_{len(names)}" if stem == "*" else default
            names.append(key or getattr(leaf, "name", None) or default)
    return distinct(names)
