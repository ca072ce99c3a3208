"""Replacements for tf2onnx's `from_function` and `from_keras`, and for Keras's own tracing.

They keep the arguments and results of what they replace, and trace and freeze as `export` does.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf
from tf2onnx import convert, optimizer, utils
from tf2onnx.graph import ExternalTensorStorage

from .._convert import tf2onnx_private
from .._convert.driver import run_tf2onnx
from .._convert.freeze import freeze
from .._core.swap import LOCK
from .._model.layer_overrides import as_when_called
from .._model.recurrent import marking_recurrences
from .._model.source import Source, resolve
from .._model.tracing import trace

# The options that list tensors by name, to be transposed to channels first.
_NCHW_OPTIONS = ("inputs_as_nchw", "outputs_as_nchw")


def wrap_from_function(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Return the replacement for `from_function`. Without a signature, tf2onnx raises as before."""

    def has_signature(function: Any, options: Mapping[str, Any]) -> bool:
        return options.get("input_signature") is not None

    return _replacing(stock, _from_function, applies=has_signature)


def wrap_from_keras(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Return the replacement for `from_keras`. It leaves the models of Keras 2 to tf2onnx."""

    def is_keras_3(model: Any, options: Mapping[str, Any]) -> bool:
        return isinstance(model, keras.Model)

    return _replacing(stock, _from_keras, applies=is_keras_3)


def get_concrete_fn(model: Any, input_signature: Any) -> Any:
    """Replaces the function that traces for `model.export(format="onnx")`.

    Keras leaves `training` unset there, so augmentation layers stay switched on.
    """

    def infer(*args: Any) -> Any:
        with LOCK, as_when_called():
            return model(*args, training=False)

    return tf.function(infer, autograph=False)


def _replacing(
    stock: Callable[..., Any],
    ours: Callable[..., Any],
    *,
    applies: Callable[[Any, Mapping[str, Any]], bool],
) -> Callable[..., Any]:
    """Return a function like `stock` that calls `ours(model, **options)` where that `applies`."""
    # Binding to tf2onnx's own signature keeps positional calls right in each of its versions.
    signature = inspect.signature(stock)
    first_parameter = next(iter(signature.parameters))

    @functools.wraps(stock)
    def entry_point(*args: Any, **kwargs: Any) -> Any:
        options = signature.bind(*args, **kwargs).arguments
        model = options.pop(first_parameter)
        # A shape override names the tensors of tf2onnx's own frozen graph, which ours lacks.
        shape_override = options.pop("shape_override", None)
        with LOCK:
            if shape_override or not applies(model, options):
                return stock(*args, **kwargs)
            return ours(model, **options)

    return entry_point


def _from_function(function: Any, input_signature: Any, **options: Any) -> Any:
    with marking_recurrences(options.get("opset")):
        concrete = function.get_concrete_function(*input_signature)

    input_count = len(concrete.inputs) - len(concrete.captured_inputs)
    inputs = [tensor.name for tensor in concrete.inputs[:input_count]]
    outputs = [tensor.name for tensor in concrete.outputs if tensor.dtype != tf.resource]

    # As in tf2onnx, "x:0" gives way to the name in the signature, and "Identity:0" to a dict key.
    new_names = convert.tensor_names_from_structed(concrete, inputs, outputs)
    if isinstance(concrete.structured_outputs, dict):
        keys = sorted(concrete.structured_outputs)  # The order in which TensorFlow flattens it.
        new_names.update(zip(outputs, keys, strict=False))

    def renamed(names: Sequence[str]) -> list[str]:
        return [new_names.get(name) or name for name in names]

    for option in _NCHW_OPTIONS:
        options[option] = renamed(options.get(option) or ())
    return _convert(concrete, renamed(inputs), renamed(outputs), **options)


def _from_keras(model: Any, input_signature: Any = None, **options: Any) -> Any:
    source = resolve(model, sample_inputs=None, input_signature=input_signature)
    if input_signature is not None:
        source = _named_by_signature(source, input_signature)
    traced = trace(source, options.get("opset"))

    for option in _NCHW_OPTIONS:
        options[option] = [name.removesuffix(":0") for name in options.get(option) or ()]
    with traced.naming_layers(keeps_type=True):
        return _convert(traced.function, traced.input_names, traced.output_names, **options)


def _named_by_signature(source: Source, input_signature: Any) -> Source:
    """tf2onnx names each input after its spec, where `export` prefers the model's own name."""
    specs = []
    for spec, given in zip(source.inputs, tf.nest.flatten(input_signature), strict=True):
        specs.append(tf.TensorSpec.from_spec(spec, getattr(given, "name", None)))
    return dataclasses.replace(source, inputs=tuple(specs))


def _convert(
    function: Any,
    inputs: Sequence[str],
    outputs: Sequence[str],
    *,
    opset: int | None = None,
    custom_ops: dict[str, str] | None = None,
    custom_op_handlers: dict[str, Any] | None = None,
    large_model: bool = False,
    output_path: Any = None,
    optimizers: Any = None,
    **options: Any,
) -> tuple[Any, Any]:
    """Convert a concrete function, given the options of tf2onnx's entry points.

    Return what they return: the model, and its external tensors if `large_model` is true.
    """
    handlers = dict(custom_op_handlers or {})
    for op_type, domain in (custom_ops or {}).items():
        handlers[op_type] = (convert.make_default_custom_op_handler(domain), [])
    if optimizers is None:
        optimizers = tf2onnx_private.optimizers()

    # The user's own handlers and rewriters may read the weights, so none is held out.
    frozen = freeze(function, inputs, outputs, hold_out=False)
    graph = run_tf2onnx(frozen, opset, custom_op_handlers=handlers or None, **options)
    # To catch errors, tf2onnx copies the graph before each pass, which a large model cannot afford.
    graph = optimizer.optimize_graph(graph, catch_errors=not large_model, optimizers=optimizers)

    storage = ExternalTensorStorage() if large_model else None
    description = f"converted from {tf.compat.as_text(function.name)}"
    model = graph.make_model(description, external_tensor_storage=storage)
    if output_path and large_model:
        utils.save_onnx_zip(output_path, model, storage)
    elif output_path:
        utils.save_protobuf(output_path, model)
    return model, storage
