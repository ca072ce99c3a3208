"""Traces a model for inference, and remembers which layer made which op."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from .._core.swap import LOCK, intercepted
from .._errors import ExportError, NodeError, summary
from .graph_queries import origin
from .layer_overrides import as_when_called
from .recurrent import marking_recurrences
from .source import Source
from .structures import distinct, named_leaves


@dataclass
class Trace:
    name: str
    function: Any
    inputs: list[Any]
    outputs: list[Any]
    scopes: dict[str, Any]
    """The Keras layer or operation that opened each TensorFlow name scope."""

    def scope_of(self, node: str) -> str:
        """Return the innermost layer scope that a node's name starts with, or ""."""
        while node and node not in self.scopes:
            node = node.rpartition("/")[0]
        return node

    def layer_of(self, node: str) -> Any:
        return self.scopes.get(self.scope_of(node))

    @contextlib.contextmanager
    def naming_layers(self) -> Iterator[None]:
        """Restate the errors about a node as errors about its layer."""
        try:
            yield
        except NodeError as error:
            layer = self.layer_of(error.node)
            where = f"node {error.node!r}" if layer is None else describe(layer)
            raise ExportError(
                f"cannot export {where}: its op {error.op} {error.reason}",
                layer=getattr(layer, "name", None),
                op=error.op,
            ) from error.__cause__


def describe(layer: Any) -> str:
    return f"layer {layer.name!r} ({type(layer).__name__})"


@contextlib.contextmanager
def observing_layers(around: Callable[[Any, Any, Callable[[], Any]], Any]) -> Iterator[None]:
    """Run this thread's calls of Keras layers and operations as `around(layer, inputs, call)`."""

    def observed(plain: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        return around(layer, (args, kwargs), lambda: plain(layer, *args, **kwargs))

    with LOCK, intercepted(keras.Operation, "__call__", observed):
        yield


def trace(source: Source, opset: int | None = None) -> Trace:
    scopes: dict[str, Any] = {}
    keys: list[str] = []
    failed: list[Any] = []

    def scoped(layer: Any, _: Any, call: Callable[[], Any]) -> Any:
        # Layers have opened a scope by now, but the operations of a Functional model have none.
        is_layer = isinstance(layer, keras.Layer)
        with contextlib.nullcontext() if is_layer else tf.name_scope(type(layer).__name__):
            scopes.setdefault(tf.get_current_name_scope(), layer)
            try:
                return call()
            except Exception:
                failed.append(layer)
                raise

    def flat(*tensors: Any) -> list[Any]:
        leaves = list(named_leaves(source.call(*tensors)))
        if any(isinstance(y, tf.SparseTensor | tf.RaggedTensor) for _, y in leaves):
            raise ExportError(
                f"{source.name!r} has a sparse or ragged output; ONNX needs dense ones"
            )
        keys[:] = [key for key, _ in leaves]
        return [tf.convert_to_tensor(y) for _, y in leaves]

    specs = [
        tf.TensorSpec(spec.shape, spec.dtype, f"arg{i}") for i, spec in enumerate(source.inputs)
    ]
    try:
        # A tf.function is its own reference, so it is traced as it is.
        adjusted = as_when_called() if source.layers else contextlib.nullcontext()
        with observing_layers(scoped), marking_recurrences(opset), adjusted:
            function = tf.function(flat, autograph=False).get_concrete_function(*specs)
    except ExportError:
        raise
    except Exception as error:  # The model's own code may raise anything.
        where = describe(failed[0]) if failed else repr(source.name)
        shapes = ", ".join(str(spec.shape) for spec in specs)
        raise ExportError(
            f"cannot trace {where} for inputs of shape {shapes}; if it needs static sizes, give "
            f"them in input_signature. {type(error).__name__}: {summary(error)}",
            layer=failed[0].name if failed else None,
        ) from error
    if not keys:
        raise ExportError(f"{source.name!r} returns no tensor")
    defaults = source.output_names
    if len(defaults) != len(keys):
        defaults = [f"output_{i}" for i in range(len(keys))]
    names = [key or default for key, default in zip(keys, defaults, strict=True)]
    names = distinct(names, [spec.name for spec in source.inputs])
    outputs = [
        tf.TensorSpec(y.shape, y.dtype, name)
        for y, name in zip(function.outputs, names, strict=False)
    ]
    traced = Trace(source.name, function, source.inputs, outputs, scopes)
    for spec, tensor in zip(source.inputs, function.inputs, strict=False):
        _check_dtype(traced, "input", spec, tensor)
    for spec, tensor in zip(outputs, function.outputs, strict=False):
        _check_dtype(traced, "output", spec, tensor)
    return traced


def _check_dtype(traced: Trace, role: str, spec: Any, tensor: Any) -> None:
    if spec.dtype == tf.bfloat16:
        advice = "use float32 there, as with keras.layers.Activation('linear', dtype='float32')"
    elif spec.dtype.is_complex:
        advice = "pass the real and imaginary parts instead"
    else:
        return
    layer = traced.layer_of(origin(tensor).op.name)
    raise ExportError(
        f"cannot export {repr(traced.name) if layer is None else describe(layer)}: the {role} "
        f"{spec.name!r} is {spec.dtype.name}, which onnxruntime cannot give to NumPy; {advice}",
        layer=getattr(layer, "name", None),
    )
