"""Brings every kind of model into one form: named flat inputs, and a function of them."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from .._core import keras_private
from .._core.types import Array
from .._errors import ExportError
from .loading import load
from .signature import as_arguments, parameter_names, specs_from_build, specs_from_samples
from .structures import (
    distinct,
    in_order,
    is_shape,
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
    shapes, signature = (signature, None) if _holds_shapes(signature) else (None, signature)
    if signature is not None and not all(
        hasattr(x, "dtype") for x in keras.tree.flatten(signature)
    ):
        raise TypeError(
            f"input_signature is {signature!r}; expected tf.TensorSpecs, a shape such as "
            "(1, None, 3), or a dict of shapes by input name"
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
    if shapes is not None:
        source.inputs = _reshaped(source.inputs, shapes)
    if samples is not None:
        source.samples = match_samples(source.inputs, samples)
    for i, spec in enumerate(source.inputs):
        if spec.shape.rank is None:  # ONNX wants to know it.
            if source.samples is None:
                raise ValueError(f"input {spec.name!r} has unknown rank; pass sample_inputs")
            source.inputs[i] = tf.TensorSpec([None] * source.samples[i].ndim, spec.dtype, spec.name)
    return source


def _holds_shapes(signature: Any) -> bool:
    return all(map(is_shape, signature.values() if isinstance(signature, Mapping) else [signature]))


def _reshaped(specs: Sequence[Any], shapes: Any) -> list[Any]:
    """Give some inputs other shapes; they keep their dtypes."""
    by_name = {spec.name: spec for spec in specs}
    if not isinstance(shapes, Mapping):
        if len(specs) != 1:
            raise ValueError(f"got one shape for the inputs {list(by_name)}; name its input")
        shapes = {specs[0].name: shapes}
    for name, shape in shapes.items():
        if (spec := by_name.get(name)) is None:
            raise ValueError(f"got a shape for {name!r}, but the inputs are {list(by_name)}")
        if spec.shape.rank not in (None, len(shape)) or any(n is not None and n < 1 for n in shape):
            raise ValueError(
                f"got the shape {tuple(shape)} for input {name!r}, which is {spec.shape}; give "
                "every axis, the batch too, as a positive size or None"
            )
        by_name[name] = tf.TensorSpec(shape, spec.dtype, name)
    return list(by_name.values())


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
    if (structure := keras_private.input_structure(model)) is not None:
        source = _flattened(model.name, [structure], {}, ["input"], call, signature)
        source.output_names = [keras_private.tensor_name(y) for y in model.outputs]
    elif samples is None and signature is None:
        names = parameter_names(model.call)
        source = _flattened(model.name, *specs_from_build(model), names, call, None)
    else:
        built = list(keras_private.build_shapes(model).values())
        given = as_arguments(samples if signature is None else signature, model.call, built)
        if signature is None:
            given = specs_from_samples(given, model.input_dtype, built)
        source = _flattened(model.name, *given, parameter_names(model.call), call, None)
    source.layers = keras_private.all_layers(model)
    return source


def _from_function(function: Any, samples: Any, signature: Any) -> Source:
    name = getattr(function, "__name__", "model")
    concrete = function if hasattr(function, "structured_input_signature") else None
    if concrete is None and function.input_signature is not None:
        concrete = function.get_concrete_function()
    if concrete is not None:
        positional, named = concrete.structured_input_signature
        return _flattened(name, positional, named, [], concrete, signature)
    if samples is None and signature is None:
        raise ValueError(
            f"the tf.function {name!r} has no signature; pass sample_inputs, or tf.TensorSpecs as "
            "input_signature"
        )
    plain = function.python_function
    given = as_arguments(samples if signature is None else signature, plain, [])
    if signature is None:
        given = specs_from_samples(given, None, [])
    return _flattened(name, *given, parameter_names(plain), function, None)


def _flattened(
    name: str,
    positional: Sequence[Any],
    named: Mapping[str, Any],
    parameters: Sequence[str],
    call: Callable[..., Any],
    signature: Any,
) -> Source:
    """Flatten structured arguments. `signature`, if given, overrides their shapes."""
    arguments = [*positional, dict(named)]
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
        *args, kwargs = keras.tree.pack_sequence_as(arguments, filled)
        return call(*args, **kwargs)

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
            names.append(key or keras_private.tensor_name(leaf) or default)
    return distinct(names)
