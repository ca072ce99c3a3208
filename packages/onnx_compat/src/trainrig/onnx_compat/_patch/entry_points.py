"""Replacements for tf2onnx's `from_function` and `from_keras`, and for the tracing in Keras's
`model.export(format="onnx")`. They keep those interfaces, and freeze as `export` does."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from tf2onnx import convert, optimizer, utils
from tf2onnx.graph import ExternalTensorStorage

from .._convert.driver import run_tf2onnx
from .._convert.freeze import freeze
from .._convert.tf2onnx_private import OPTIMIZERS
from .._core.swap import LOCK
from .._model.layer_overrides import as_when_called
from .._model.recurrent import marking_recurrences
from .._model.source import resolve
from .._model.tracing import trace


def _replacing(
    stock: Callable[..., Any], ours: Callable[..., Any], applies: Callable[..., bool]
) -> Callable[..., Any]:
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def entry_point(*args: Any, **kwargs: Any) -> Any:
        options = signature.bind(*args, **kwargs).arguments
        subject = options.pop(next(iter(signature.parameters)))
        with LOCK:
            # A shape override names the tensors of tf2onnx's own frozen graph.
            if options.pop("shape_override", None) or not applies(subject, options):
                return stock(*args, **kwargs)
            return ours(subject, **options)

    return entry_point


def wrap_from_function(stock: Callable[..., Any]) -> Callable[..., Any]:
    return _replacing(stock, _from_function, lambda _, o: o.get("input_signature") is not None)


def wrap_from_keras(stock: Callable[..., Any]) -> Callable[..., Any]:
    return _replacing(stock, _from_keras, lambda model, _: isinstance(model, keras.Model))


def _from_function(function: Any, input_signature: Any, **options: Any) -> Any:
    with marking_recurrences(options.get("opset")):
        concrete = function.get_concrete_function(*input_signature)
    count = len(concrete.inputs) - len(concrete.captured_inputs)
    inputs = [x.name for x in concrete.inputs[:count]]
    outputs = [y.name for y in concrete.outputs if y.dtype != tf.resource]
    names = convert.tensor_names_from_structed(concrete, inputs, outputs)
    if isinstance(concrete.structured_outputs, dict):
        names.update(zip(outputs, sorted(concrete.structured_outputs), strict=False))
    for key in ("inputs_as_nchw", "outputs_as_nchw"):
        options[key] = [names.get(name) or name for name in options.get(key) or ()]
    inputs, outputs = ([names.get(name) or name for name in group] for group in (inputs, outputs))
    return _convert(concrete, inputs, outputs, **options)


def _from_keras(model: Any, input_signature: Any = None, **options: Any) -> Any:
    source = resolve(model, None, input_signature)
    given = tf.nest.flatten(input_signature) if input_signature is not None else source.inputs
    specs = [
        tf.TensorSpec.from_spec(spec, getattr(named, "name", None))
        for spec, named in zip(source.inputs, given, strict=True)
    ]
    source = dataclasses.replace(source, inputs=tuple(specs))
    traced = trace(source, options.get("opset"))
    inputs, outputs = ([spec.name for spec in specs] for specs in (traced.inputs, traced.outputs))
    for key in ("inputs_as_nchw", "outputs_as_nchw"):
        options[key] = [name.removesuffix(":0") for name in options.get(key) or ()]
    with traced.naming_layers():
        return _convert(traced.function, inputs, outputs, **options)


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
) -> Any:
    handlers = dict(custom_op_handlers or {})
    for op, domain in (custom_ops or {}).items():
        handlers[op] = (convert.make_default_custom_op_handler(domain), [])
    graph, shared = freeze(function, inputs, outputs, hold_out=False)
    graph = run_tf2onnx(graph, shared, opset, custom_op_handlers=handlers or None, **options)
    graph = optimizer.optimize_graph(
        graph,
        catch_errors=not large_model,
        optimizers=OPTIMIZERS if optimizers is None else optimizers,
    )
    storage = ExternalTensorStorage() if large_model else None
    name = function.name.decode() if isinstance(function.name, bytes) else function.name
    model = graph.make_model(f"converted from {name}", external_tensor_storage=storage)
    if output_path and large_model:
        utils.save_onnx_zip(output_path, model, storage)
    elif output_path:
        utils.save_protobuf(output_path, model)
    return model, storage


def get_concrete_fn(model: Any, input_signature: Any) -> Any:
    """Keras leaves `training` unset here, so augmentation layers stay switched on."""

    def infer(*args: Any) -> Any:
        with LOCK, as_when_called():
            return model(*args, training=False)

    return tf.function(infer, autograph=False)
