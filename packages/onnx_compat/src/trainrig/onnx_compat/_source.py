"""Brings every kind of model into one form: named flat inputs, and a function of them."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from . import _keras_api
from ._errors import ExportError, summary
from ._handlers.builder import Array
from ._loading import load


@dataclass
class Source:
    name: str
    inputs: list[Any]
    """One named tf.TensorSpec per input."""
    call: Callable[..., Any]
    """Takes one tensor per input, and returns any structure of tensors."""
    samples: list[Array] | None = None
    output_names: Sequence[str] = ()
    layers: Sequence[Any] = field(default_factory=list)

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        tensors = [tf.constant(x, spec.dtype) for x, spec in zip(arrays, self.inputs, strict=True)]
        return [to_array(y) for _, y in named_leaves(self.call(*tensors))]


def to_array(value: Any) -> Array:
    """Convert a tensor to what onnxruntime takes and gives: float32 for bfloat16, str for bytes."""
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    if array.dtype.kind in "OSU":
        texts = [
            x.decode(errors="replace") if isinstance(x, bytes) else x
            for x in array.ravel().tolist()
        ]
        return np.array(texts, dtype=object).reshape(array.shape)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def named_leaves(structure: Any) -> Iterator[tuple[str, Any]]:
    """Yield the leaves that are not None. Those in a dict are named by their path, others ""."""
    for path, leaf in keras.tree.flatten_with_path(structure):
        if leaf is not None:
            has_key = any(isinstance(step, str) for step in path)
            yield "_".join(map(str, path)) if has_key else "", leaf


def distinct(names: Sequence[str], taken: Sequence[str] = ()) -> list[str]:
    result: list[str] = []
    for name in names:
        candidate, count = name, 0
        while candidate in result or candidate in taken or (count and candidate in names):
            count += 1
            candidate = f"{name}_{count}"
        result.append(candidate)
    return result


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
        source.layers = [model]  # The function does not keep its variables alive.
    else:
        raise TypeError(
            f"cannot export a {type(model).__module__}.{type(model).__qualname__}; expected a "
            "Keras 3 model, a tf.function, or the path of a .keras file, .h5 file or SavedModel"
        )
    if samples is not None:
        source.samples = _match_samples(source.inputs, samples)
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
    graph = model if _keras_api.is_functional(model) else None
    if isinstance(model, keras.Sequential) and hasattr(model, "inputs"):
        graph = model
    keywords: dict[str, Any] = {}
    output_names: Sequence[str] = ()
    if graph is not None:
        structure = model.inputs if isinstance(model, keras.Sequential) else model.input
        if isinstance(structure, list) and len(structure) == 1:
            structure = structure[0]
        arguments, names = [structure], ["input"]
        output_names = _keras_api.output_names(model)
    else:
        names = _required_parameters(model.call)
        given = signature if signature is not None else samples
        if given is None:
            arguments = _specs_from_build(model)
        else:
            arguments = _as_arguments(given, names, _keras_api.build_shapes(model))
            if signature is None:
                arguments = _specs_from_samples(
                    arguments, model.input_dtype, _keras_api.build_shapes(model)
                )
        signature = None
    source = _flattened(
        model.name, arguments, names, lambda *args: model(*args, **keywords), signature
    )
    parameters = inspect.signature(model.call).parameters.values()
    if isinstance(model, keras.Model) or any(p.name == "training" for p in parameters):
        keywords["training"] = False
    source.output_names, source.layers = output_names, _keras_api.all_layers(model)
    return source


def _from_function(function: Any, samples: Any, signature: Any) -> Source:
    name = getattr(function, "__name__", "model")
    concrete = function if hasattr(function, "structured_input_signature") else None
    if concrete is None and function.input_signature is not None:
        concrete = function.get_concrete_function()
    if concrete is not None:
        arguments = concrete.structured_input_signature
        return _flattened(name, arguments, [], lambda a, k: concrete(*a, **k), signature)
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
    if _is_array_like(given):
        return [given]
    if isinstance(given, Mapping):
        return [given[name] for name in names] if set(given) == set(names) else [dict(given)]
    built_on_list = bool(built) and isinstance(built[0], list) and not _is_shape(built[0])
    if len(names) > 1 or "*" in names or (len(given) == 1 and not built_on_list):
        return list(given)
    return [given]


def _is_array_like(value: Any) -> bool:
    """Tell an array, which may be written as nested lists of numbers, from a list of arrays."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
        if isinstance(value, int | float | str | bytes):
            return True
        if not isinstance(value, list | tuple):
            return False
    return not isinstance(value, Mapping | list | tuple)


def _is_shape(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(n is None or isinstance(n, int) for n in value)


def _map_leaves(
    function: Callable[[Any], Any], structure: Any, is_leaf: Callable[[Any], bool]
) -> Any:
    if is_leaf(structure):
        return function(structure)
    if isinstance(structure, Mapping):
        return {key: _map_leaves(function, value, is_leaf) for key, value in structure.items()}
    items = [_map_leaves(function, item, is_leaf) for item in structure]
    return tuple(items) if isinstance(structure, tuple) else items


def _built_specs(shapes: Sequence[Any], dtype: str) -> list[Any]:
    return [
        _map_leaves(lambda shape: tf.TensorSpec([None, *shape[1:]], dtype), each, _is_shape)
        for each in shapes
    ]


def _specs_from_build(model: Any) -> list[Any]:
    if shapes := _keras_api.build_shapes(model):
        return _built_specs(shapes, model.input_dtype)
    raise ValueError(
        f"the model {model.name!r} has not been built, so its inputs are unknown; pass "
        "sample_inputs or input_signature"
    )


def _specs_from_samples(arguments: list[Any], float_type: str | None, built: Sequence[Any]) -> Any:
    """Make the first axis dynamic, and any other that the model was built to leave open."""
    arrays = _map_leaves(to_array, arguments, _is_array_like)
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
    arguments: Sequence[Any],
    parameters: Sequence[str],
    call: Callable[..., Any],
    signature: Any,
) -> Source:
    """Flatten structured arguments. `signature`, if given, overrides their shapes."""
    leaves = keras.tree.flatten(list(arguments))
    places = [i for i, leaf in enumerate(leaves) if hasattr(leaf, "shape")]
    names = []
    for position, argument in enumerate(arguments):
        stem = parameters[position] if position < len(parameters) else "*"
        found = [(key, leaf) for key, leaf in named_leaves(argument) if hasattr(leaf, "shape")]
        for i, (key, leaf) in enumerate(found):
            if (
                getattr(leaf, "sparse", False)
                or getattr(leaf, "ragged", False)
                or (hasattr(leaf, "value_type") and not isinstance(leaf, tf.TensorSpec))
            ):
                raise ExportError(f"{name!r} has a sparse or ragged input; ONNX needs dense ones")
            fallback = (
                f"input_{len(names)}" if stem == "*" else f"{stem}_{i}" if len(found) > 1 else stem
            )
            own = getattr(leaf, "name", None)
            names.append((key or own if parameters else own or key) or fallback)
    names = distinct(names)
    shaped = [leaves[i] for i in places]
    if signature is not None:
        shaped = _in_order(names, signature, "input_signature")
    specs = [tf.TensorSpec(x.shape, x.dtype, name) for x, name in zip(shaped, names, strict=True)]

    def flat_call(*tensors: Any) -> Any:
        filled = list(leaves)
        for place, tensor in zip(places, tensors, strict=True):
            filled[place] = tensor
        return call(*keras.tree.pack_sequence_as(list(arguments), filled))

    return Source(name, specs, flat_call)


def _in_order(names: Sequence[str], given: Any, what: str) -> list[Any]:
    """Line up an array, list or dict with the inputs."""
    if isinstance(given, Mapping) and set(given) == set(names):
        return [given[name] for name in names]
    boxed = _map_leaves(lambda leaf: lambda: leaf, given, _is_array_like)
    found = [(key, box()) for key, box in named_leaves(boxed)]
    if isinstance(given, Mapping) and all(map(_is_array_like, given.values())):
        raise ValueError(f"{what} has the keys {sorted(given)}, but the inputs are {list(names)}")
    if len(found) != len(names):
        raise ValueError(f"{what} has {len(found)} entries, but the inputs are {list(names)}")
    return [leaf for _, leaf in found]


def _match_samples(specs: Sequence[Any], samples: Any) -> list[Array]:
    arrays = []
    for spec, sample in zip(
        specs, _in_order([s.name for s in specs], samples, "sample_inputs"), strict=True
    ):
        array = to_array(sample)
        if array.dtype == object and (spec.dtype == tf.string) != isinstance(
            next(array.flat, ""), str
        ):
            raise ValueError(f"input {spec.name!r} takes {spec.dtype.name}, unlike its sample")
        try:
            array = array.astype(spec.dtype.as_numpy_dtype, copy=False)
        except (TypeError, ValueError) as error:
            raise ValueError(f"bad sample for input {spec.name!r}: {summary(error)}") from error
        if (
            spec.shape.rank == array.ndim + 1
            and spec.shape[-1] == 1
            and spec.shape[:-1].is_compatible_with(array.shape)
        ):
            array = array[..., None]  # Keras accepts a missing last axis of size one, too.
        if not spec.shape.is_compatible_with(array.shape):
            lacks_batch = spec.shape[1:].is_compatible_with(array.shape)
            raise ValueError(
                f"input {spec.name!r} has shape {spec.shape}, but its sample has {array.shape}"
                + ("; add the batch axis with sample[None]" if lacks_batch else "")
            )
        if not array.size:
            raise ValueError(f"the sample for input {spec.name!r} is empty: {array.shape}")
        arrays.append(array)
    return arrays
