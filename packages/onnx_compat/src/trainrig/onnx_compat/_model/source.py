"""Brings every kind of model into one form: named flat inputs, and a function of them."""

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

import keras
import tensorflow as tf

from .._core import keras_private
from .._core.types import Array
from .._report import State
from .arguments import Arguments
from .loading import load
from .signature import Declared, Undeclared, resolve_signature
from .structures import named_leaves, to_array

Results: TypeAlias = list[tuple[str, Any]]
"""A model's outputs, each with its path in a dict, or "" if it is in none."""


class Original(Protocol):
    """The user's model, where it lives in another process and on another back end."""

    backend: str

    def run(self, arrays: Sequence[Array]) -> list[Array]: ...

    def layer_results(self, arrays: Sequence[Array]) -> list[tuple[int, list[Array]]]: ...


@dataclass(frozen=True)
class Source:
    """A model in inference mode, whatever kind it was."""

    name: str
    inputs: tuple[Any, ...]
    """One named tf.TensorSpec per input."""
    call: Callable[..., Results]
    """Takes one tensor per input."""
    samples: tuple[Array, ...] | None
    """The user's value for each input, if there are any."""
    output_names: Sequence[str]
    """The names of a Functional model's last layers. Empty for other kinds."""
    layers: Sequence[Any]
    """A Keras model and all the layers in it. Empty for a tf.function or a SavedModel."""
    owner: Any
    """The model itself. The functions of a loaded SavedModel do not keep its variables alive."""

    has_declared_inputs: bool = False
    is_loaded: bool = False
    """Whether it came from a file, and so may have been trained on another back end."""
    state: tuple[State, ...] = ()
    """The last inputs and outputs, if they carry state; see `serving.with_state`."""
    freed_axes: Mapping[tuple[int, int], int] = field(default_factory=dict)
    """The model's own size for each axis that `dynamic_axes` freed, by input and axis."""
    original: Original | None = None
    """If the model here is only a twin on TensorFlow, the user's own; see `twin`."""

    def describe_axes(self, places: Iterable[tuple[int, int]]) -> str:
        """Refer to axes of the inputs in a message, as in "axis 1 of 'x' and axis 2 of 'x'"."""
        names = [f"axis {axis} of {self.inputs[position].name!r}" for position, axis in places]
        return " and ".join(names)

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        """Call the user's model directly on one array per input, and return one per output."""
        if self.original is not None:
            return self.original.run(arrays)
        return self.run_here(arrays)

    def run_here(self, arrays: Sequence[Array]) -> list[Array]:
        """The same with the model in this process, which may be a twin."""
        pairs = list(zip(arrays, self.inputs, strict=True))
        if self.layers and keras.backend.backend() != "tensorflow":
            return self._run_on_another_backend(pairs)

        def flat(*tensors: Any) -> list[Any]:
            return [result for _, result in self.call(*tensors)]

        tensors = [tf.constant(array, spec.dtype) for array, spec in pairs]
        try:
            results = flat(*tensors)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
            # Some channels_first and dilated ops have a CPU kernel in XLA only. TensorFlow has no
            # error class for that, so should its wording change, users get the error itself.
            # Other errors must not be retried: XLA accepts an index that is out of range.
            if "support" not in error.message:
                raise
            results = tf.function(flat, jit_compile=True, autograph=False)(*tensors)
        return list(map(to_array, results))

    def _run_on_another_backend(self, pairs: Sequence[tuple[Array, Any]]) -> list[Array]:
        tensors = []
        for array, spec in pairs:
            is_text = spec.dtype == tf.string  # Only TensorFlow has tensors of text.
            tensors.append(
                tf.constant(array) if is_text else keras.ops.convert_to_tensor(array.copy())
            )
        torch = sys.modules.get("torch")
        with torch.no_grad() if torch else contextlib.nullcontext():
            return [to_array(result) for _, result in self.call(*tensors)]


class _Callee(NamedTuple):
    """What differs between the kinds of model."""

    name: str
    call: Callable[..., Any]
    """Takes the model's own nested arguments."""
    inputs: Declared | Undeclared
    output_names: Sequence[str] = ()
    layers: Sequence[Any] = ()


def resolve(
    model: Any, sample_inputs: Any, input_signature: Any, *, may_be_channels_first: bool = False
) -> Source:
    """Return the source for these three arguments of `export` or `verify`.

    With `may_be_channels_first`, a sample of images may have either layout.
    """
    is_loaded = isinstance(model, str | os.PathLike)
    if is_loaded:
        model = load(Path(model).expanduser())

    callee = _callee(model)
    signature = resolve_signature(
        callee.name, callee.inputs, sample_inputs, input_signature, may_be_channels_first
    )

    def flat_call(*tensors: Any) -> Results:
        arguments = signature.nest(tensors)
        return list(named_leaves(callee.call(*arguments.positional, **arguments.named)))

    return Source(
        name=callee.name,
        inputs=signature.specs,
        call=flat_call,
        samples=signature.samples,
        output_names=callee.output_names,
        layers=callee.layers,
        owner=model,
        is_loaded=is_loaded,
        has_declared_inputs=isinstance(callee.inputs, Declared),
    )


def _callee(model: Any) -> _Callee:
    if isinstance(model, keras.Layer):
        return _from_keras(model)
    if is_function(model):
        return _from_function(model)
    if isinstance(getattr(model, "signatures", None), Mapping):  # A loaded SavedModel.
        return _from_function(_serving_function(model))
    raise TypeError(
        f"cannot export a {type(model).__module__}.{type(model).__qualname__}; expected a "
        "Keras 3 model, a tf.function, or the path of a .keras file, .h5 file or SavedModel"
    )


def is_function(model: Any) -> bool:
    """Recognise a tf.function, or a concrete function that was traced from one."""
    if isinstance(model, tf.types.experimental.Callable):
        return True
    return hasattr(model, "get_concrete_function")


def _serving_function(loaded: Any) -> Any:
    names = sorted(loaded.signatures)
    if len(names) == 1:
        return loaded.signatures[names[0]]
    if "serving_default" in names:
        return loaded.signatures["serving_default"]
    raise ValueError(
        f"the SavedModel has no default signature (it has {names or 'none'}); pass one of its "
        "functions, as in export(tf.saved_model.load(folder).signatures[name], path)"
    )


def _from_keras(model: Any) -> _Callee:
    call = model
    # Without this, layers whose `training` defaults to True, such as augmentations, stay on.
    if isinstance(model, keras.Model) or "training" in inspect.signature(model.call).parameters:
        call = functools.partial(model, training=False)
    layers = keras_private.all_layers(model)

    structure = keras_private.input_structure(model)
    if structure is None:
        undeclared = Undeclared(
            model.call,
            is_keras=True,
            build_shapes=keras_private.build_shapes(model),
            input_dtype=model.input_dtype,
        )
        return _Callee(model.name, call, undeclared, layers=layers)

    declared = Declared(Arguments([structure], {}), parameters=["input"])
    output_names = list(map(keras_private.tensor_name, model.outputs))
    return _Callee(model.name, call, declared, output_names, layers)


def _from_function(function: Any) -> _Callee:
    name = getattr(function, "__name__", "model")
    if hasattr(function, "structured_input_signature"):
        concrete = function
    elif function.input_signature is not None:
        concrete = function.get_concrete_function()
    else:
        return _Callee(name, function, Undeclared(function.python_function))
    return _Callee(name, concrete, Declared(Arguments(*concrete.structured_input_signature)))
