"""Settles the names, shapes and dtypes of a model's inputs. `resolve_signature` has the rules."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from .._core import keras_private
from .._core.types import IMAGE_RANK, Array
from .._errors import ExportError, summary
from .arguments import VARIADIC, Arguments, as_arguments, parameter_names, required_names
from .structures import (
    distinct,
    in_order,
    is_array_like,
    is_shape,
    map_leaves,
    named_leaves,
    to_array,
)


@dataclass(frozen=True)
class Declared:
    """The inputs of a model that states them: a Functional model, or a concrete function."""

    arguments: Arguments
    """Symbolic tensors or specs, nested as the model takes them."""
    parameters: Sequence[str] = ()
    """Names for the positional arguments that have none of their own."""


@dataclass(frozen=True)
class Undeclared:
    """What is known about the inputs of a subclassed model, or of a plain tf.function."""

    function: Callable[..., Any]
    """The Python function whose parameters receive them."""
    is_keras: bool = False
    build_shapes: Mapping[str, Any] = field(default_factory=dict)
    """The shapes that Keras built the model with, by parameter."""
    input_dtype: str | None = None
    """The dtype that Keras casts float inputs to."""


@dataclass(frozen=True)
class Signature:
    """A model's inputs as a flat list, and the way back to its nested arguments."""

    specs: tuple[Any, ...]
    """One named spec of known rank per input."""
    samples: tuple[Array, ...] | None
    """One array per input, if the user gave samples. It fits its spec, but may have more rows."""
    nest: Callable[[Sequence[Any]], Arguments]
    """Puts one tensor per input in its place among the model's arguments."""


def resolve_signature(
    name: str,
    inputs: Declared | Undeclared,
    sample_inputs: Any,
    input_signature: Any,
    may_be_channels_first: bool = False,
) -> Signature:
    """Combine what the model called `name` says about its inputs with what the user says.

    The shapes and dtypes come from the first of these that exists:

    1. tf.TensorSpecs in `input_signature`.
    2. What the model declares.
    3. `sample_inputs`, with a dynamic first axis.
    4. The shapes that Keras built the model with, with a dynamic first axis.

    Then plain shapes in `input_signature`, such as {"image": (1, None, None, 3)}, replace the
    shapes of the inputs that they name. An input whose rank is still unknown takes its sample's.

    Which inputs there are, and what they are called, follows the same order, except that a model
    that declares its inputs always decides. See `_input_names`.
    """
    given_specs, given_shapes = _split_input_signature(input_signature)

    if isinstance(inputs, Declared):
        arguments = inputs.arguments
        parameters = inputs.parameters
    else:
        arguments = _infer_arguments(name, inputs, given_specs, sample_inputs)
        parameters = parameter_names(inputs.function)

    tensors, nest = _flatten(arguments)
    names = _input_names(arguments, parameters)
    if not all(map(_is_dense, tensors)):
        raise ExportError(f"{name!r} has a sparse or ragged input; ONNX needs dense ones")
    if isinstance(inputs, Declared) and given_specs is not None:
        tensors = in_order(names, given_specs, "input_signature")

    specs = []
    for tensor, input_name in zip(tensors, names, strict=True):
        specs.append(tf.TensorSpec(tensor.shape, tensor.dtype, input_name))
    if given_shapes is not None:
        specs = _reshaped(specs, given_shapes)

    samples = None
    if sample_inputs is not None:
        ordered = in_order(names, sample_inputs, "sample_inputs")
        if may_be_channels_first:
            ordered = list(map(_with_channels_last, specs, ordered))
        samples = tuple(map(_fit_sample, specs, ordered))
    return Signature(_with_known_ranks(specs, samples), samples, nest)


def _split_input_signature(input_signature: Any) -> tuple[Any, Any]:
    """Return the user's specs and the user's plain shapes. At least one of the two is None."""
    if input_signature is None:
        return None, None

    if isinstance(input_signature, Mapping):
        holds_shapes = all(map(is_shape, input_signature.values()))
    else:
        holds_shapes = is_shape(input_signature)
    if holds_shapes:
        return None, input_signature

    if not all(hasattr(leaf, "dtype") for leaf in keras.tree.flatten(input_signature)):
        raise TypeError(
            f"input_signature is {input_signature!r}; expected tf.TensorSpecs, a shape such as "
            "(1, None, 3), or a dict of shapes by input name"
        )
    return input_signature, None


def _infer_arguments(name: str, inputs: Undeclared, given_specs: Any, samples: Any) -> Arguments:
    """Return the nested specs of a model that declares none."""
    built = list(inputs.build_shapes.values())
    if given_specs is not None:
        return as_arguments(given_specs, inputs.function, built)
    if samples is not None:
        return _specs_from_samples(as_arguments(samples, inputs.function, built), inputs)
    if inputs.is_keras:
        return _specs_from_build(name, inputs)
    raise ValueError(
        f"the tf.function {name!r} has no signature; pass sample_inputs, or tf.TensorSpecs as "
        "input_signature"
    )


def _specs_from_samples(samples: Arguments, inputs: Undeclared) -> Arguments:
    """Make the first axis dynamic, and any other that the model was built to leave open."""
    positional = [map_leaves(to_array, sample, is_array_like) for sample in samples.positional]
    nested = [positional, map_leaves(to_array, samples.named, is_array_like)]
    arrays = keras.tree.flatten(nested)
    built = keras.tree.flatten(_built_specs(inputs.build_shapes, "float32"))

    specs = []
    for position, array in enumerate(arrays):
        shape: list[int | None] = list(array.shape)
        if shape:
            shape[0] = None
        if len(built) == len(arrays) and built[position].shape.rank == array.ndim:
            # A model built for (None, None, 8) takes any length, though a sample is (2, 5, 8).
            for axis, size in enumerate(built[position].shape):
                if size is None:
                    shape[axis] = None

        # float64 is NumPy's default rather than the user's choice, and Keras would cast it anyway.
        dtype = array.dtype
        if dtype == np.float64 and inputs.input_dtype not in (None, "float64"):
            dtype = np.dtype(np.float32)
        specs.append(tf.TensorSpec(shape, dtype))
    return Arguments(*keras.tree.pack_sequence_as(nested, specs))


def _specs_from_build(name: str, inputs: Undeclared) -> Arguments:
    """Keras records no dtypes when it builds a model, so every input is taken to be a float."""
    shapes = inputs.build_shapes
    if not shapes or len(shapes) < len(required_names(inputs.function)):
        state = "does not record the shapes of all its inputs" if shapes else "has not been built"
        raise ValueError(
            f"the model {name!r} {state}; pass sample_inputs, or tf.TensorSpecs as input_signature"
        )

    specs = _built_specs(shapes, inputs.input_dtype)
    # By name if possible: `call(x, scale=None, shift=None)` may have been built on x and shift.
    if len(specs) > 1 and set(shapes) <= set(inspect.signature(inputs.function).parameters):
        return as_arguments(dict(zip(shapes, specs, strict=True)), inputs.function, built=[])
    return Arguments(specs, {})


def _built_specs(build_shapes: Mapping[str, Any], dtype: str | None) -> list[Any]:
    """Return nested specs for each parameter, with the batch size left open."""

    def spec(shape: Sequence[int | None]) -> Any:
        return tf.TensorSpec([None, *shape[1:]], dtype)

    return [map_leaves(spec, shapes, is_shape) for shapes in build_shapes.values()]


def _is_tensor(leaf: Any) -> bool:
    """Tell an input from a constant argument, such as a flag that a function was traced with."""
    return hasattr(leaf, "shape")


def _flatten(arguments: Arguments) -> tuple[list[Any], Callable[[Sequence[Any]], Arguments]]:
    """Return the tensors among the arguments, and a function that puts others in their places."""
    nested = [*arguments.positional, dict(arguments.named)]
    leaves = keras.tree.flatten(nested)
    places = [place for place, leaf in enumerate(leaves) if _is_tensor(leaf)]

    def nest(tensors: Sequence[Any]) -> Arguments:
        filled = list(leaves)
        for place, tensor in zip(places, tensors, strict=True):
            filled[place] = tensor
        *positional, named = keras.tree.pack_sequence_as(nested, filled)
        return Arguments(positional, named)

    return [leaves[place] for place in places], nest


def _is_dense(spec: Any) -> bool:
    if isinstance(spec, tf.SparseTensorSpec | tf.RaggedTensorSpec):
        return False
    # Keras has one class of symbolic tensor, with flags.
    return not (getattr(spec, "sparse", False) or getattr(spec, "ragged", False))


def _input_names(arguments: Arguments, parameters: Sequence[str]) -> list[str]:
    """Name each input by its dict key, else by its own name, else by its parameter.

    Two unnamed tensors in the parameter `pair` become "pair_0" and "pair_1". Without a parameter,
    the third input of a model is "input_2".
    """
    names: list[str] = []
    for position, argument in enumerate([*arguments.positional, dict(arguments.named)]):
        parameter = parameters[position] if position < len(parameters) else VARIADIC
        tensors = [(key, leaf) for key, leaf in named_leaves(argument) if _is_tensor(leaf)]
        for index, (key, tensor) in enumerate(tensors):
            if parameter == VARIADIC:
                default = f"input_{len(names)}"
            elif len(tensors) > 1:
                default = f"{parameter}_{index}"
            else:
                default = parameter
            names.append(key or keras_private.tensor_name(tensor) or default)
    return distinct(names)


def _reshaped(specs: Sequence[Any], shapes: Any) -> list[Any]:
    """Give some inputs other shapes; they keep their dtypes."""
    by_name = {spec.name: spec for spec in specs}
    if not isinstance(shapes, Mapping):
        if len(specs) != 1:
            raise ValueError(f"got one shape for the inputs {list(by_name)}; name its input")
        shapes = {specs[0].name: shapes}

    for name, shape in shapes.items():
        if name not in by_name:
            raise ValueError(f"got a shape for {name!r}, but the inputs are {list(by_name)}")
        spec = by_name[name]
        keeps_rank = spec.shape.rank in (None, len(shape))
        if not keeps_rank or any(size is not None and size < 1 for size in shape):
            raise ValueError(
                f"got the shape {tuple(shape)} for input {name!r}, which is {spec.shape}; give "
                "every axis, the batch too, as a positive size or None"
            )
        by_name[name] = tf.TensorSpec(shape, spec.dtype, name)
    return list(by_name.values())


def _with_channels_last(spec: Any, sample: Any) -> Array:
    """Bring a sample of images into the model's layout, if only so it fits."""
    array = to_array(sample)
    if array.ndim != IMAGE_RANK or spec.shape[1:].is_compatible_with(array.shape[1:]):
        return array
    moved = np.moveaxis(array, 1, -1)
    return moved if spec.shape[1:].is_compatible_with(moved.shape[1:]) else array


def _fit_sample(spec: Any, sample: Any) -> Array:
    """Give a sample the dtype and shape of its input, or say why it cannot have them."""
    name, shape = spec.name, spec.shape
    array = to_array(sample)
    if not array.size:
        raise ValueError(f"the sample for input {name!r} is empty: {array.shape}")
    if isinstance(array.flat[0], str) != (spec.dtype == tf.string):
        raise ValueError(f"input {name!r} takes {spec.dtype.name}, unlike its sample")
    try:
        array = array.astype(spec.dtype.as_numpy_dtype, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"bad sample for input {name!r}: {summary(error)}") from error

    if shape.is_compatible_with(array.shape):
        return array
    # With a fixed batch size, further rows make further batches.
    if array.ndim == shape.rank and shape.is_compatible_with(array[: shape[0]].shape):
        return array
    # Keras accepts a missing last axis of size one, too.
    if shape.is_compatible_with((*array.shape, 1)) and shape[-1] == 1:
        return array[..., None]

    message = f"input {name!r} has shape {shape}, but its sample has {array.shape}"
    if shape.is_compatible_with((1, *array.shape)):
        message += "; add the batch axis with sample[None]"
    raise ValueError(message)


def _with_known_ranks(specs: Sequence[Any], samples: Sequence[Array] | None) -> tuple[Any, ...]:
    """ONNX wants the rank of each input. Where a spec leaves it open, take that of the sample."""
    ranked = []
    for position, spec in enumerate(specs):
        if spec.shape.rank is None:
            if samples is None:
                raise ValueError(f"input {spec.name!r} has unknown rank; pass sample_inputs")
            spec = tf.TensorSpec([None] * samples[position].ndim, spec.dtype, spec.name)
        ranked.append(spec)
    return tuple(ranked)
