"""Works out the arguments of a model that declares none, from samples or from how it was built."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from .._core import keras_private
from .structures import is_array_like, is_shape, map_leaves, to_array


def parameter_names(function: Callable[..., Any]) -> list[str]:
    """Name the parameters that can take an input by position; "*" stands for *args."""
    names = []
    for p in inspect.signature(function).parameters.values():
        if p.name == "training" or p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD):
            break
        names.append("*" if p.kind is p.VAR_POSITIONAL else p.name)
    return names


def _required(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters
    names = parameter_names(function)
    return [n for n in names if n == "*" or parameters[n].default is inspect.Parameter.empty]


def as_arguments(
    given: Any, function: Callable[..., Any], built: Sequence[Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Decide whether a list or dict holds the arguments, or is the only one.

    Return the positional arguments, and those to pass by keyword.
    """
    if is_array_like(given):
        return [given], {}
    parameters, names = inspect.signature(function).parameters, parameter_names(function)
    required = _required(function)
    if isinstance(given, Mapping):
        is_first = bool(built) and isinstance(built[0], Mapping) and set(built[0]) == set(given)
        if set(required) <= set(given) <= set(parameters) and not is_first:
            optional = {key: value for key, value in given.items() if key not in required}
            return [given[name] for name in required], optional
        return [dict(given)], {}
    # What the first parameter was built on tells a list of inputs from `x, mask`.
    is_spread = is_shape(built[0]) and len(given) <= len(names) if built else len(given) == 1
    return list(given) if is_spread or len(required) > 1 or "*" in names else [given], {}


def _built_specs(shapes: Sequence[Any], dtype: str) -> list[Any]:
    return [
        map_leaves(lambda shape: tf.TensorSpec([None, *shape[1:]], dtype), each, is_shape)
        for each in shapes
    ]


def specs_from_build(model: Any) -> tuple[list[Any], dict[str, Any]]:
    shapes = keras_private.build_shapes(model)
    if len(shapes) < max(len(_required(model.call)), 1):
        state = "does not record the shapes of all its inputs" if shapes else "has not been built"
        raise ValueError(
            f"the model {model.name!r} {state}; pass sample_inputs, or tf.TensorSpecs as "
            "input_signature"
        )
    specs = _built_specs(list(shapes.values()), model.input_dtype)
    if len(specs) > 1 and set(shapes) <= set(inspect.signature(model.call).parameters):
        return as_arguments(dict(zip(shapes, specs, strict=True)), model.call, [])
    return specs, {}


def specs_from_samples(arguments: Any, float_type: str | None, built: Sequence[Any]) -> Any:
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
