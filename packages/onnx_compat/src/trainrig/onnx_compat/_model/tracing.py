"""Traces a model for inference, and remembers which layer made which op."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from .._core.quiet import quietly
from .._core.swap import LOCK, intercepted
from .._core.types import Array
from .._errors import ExportError, NodeError, summary
from .graph_queries import origin
from .layer_overrides import as_when_called
from .recurrent import marking_recurrences
from .source import Results, Source
from .structures import distinct, to_array


@dataclass(frozen=True)
class Trace:
    """The inference pass of a model as a TensorFlow graph."""

    name: str
    function: Any
    """A concrete function from one tensor per input to a list with one per output."""
    inputs: tuple[Any, ...]
    """The specs of the inputs, with the names that the ONNX file is to have."""
    outputs: tuple[Any, ...]
    """The same for the outputs."""
    scopes: Mapping[str, Any]
    """The Keras layer or operation that opened each TensorFlow name scope."""
    axis_names: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    """What the user calls dynamic axes, by the name of the input or output and the axis."""

    @property
    def input_names(self) -> list[str]:
        return [spec.name for spec in self.inputs]

    @property
    def output_names(self) -> list[str]:
        return [spec.name for spec in self.outputs]

    def scope_of(self, node: str) -> str:
        """Return the innermost layer scope that a node's name starts with, or "".

        For the node "model/block/dense/MatMul", that would be "model/block/dense".
        """
        while node and node not in self.scopes:
            node = node.rpartition("/")[0]
        return node

    def layer_of(self, node: str) -> Any:
        """Return the innermost layer that made the node of this name, or None."""
        return self.scopes.get(self.scope_of(node))

    @contextlib.contextmanager
    def naming_layers(self, *, keeps_type: bool = False) -> Iterator[None]:
        """Restate the errors about a node as errors about its layer.

        They become plain ExportErrors, unless it `keeps_type` for callers that catch ValueError.
        """
        try:
            yield
        except NodeError as error:
            layer = self.layer_of(error.node)
            where = f"node {error.node!r}" if layer is None else describe(layer)
            error.args = (f"cannot export {where}: its op {error.op} {error.reason}",)
            error.layer = getattr(layer, "name", None)
            if keeps_type:
                raise
            raise ExportError(str(error), layer=error.layer, op=error.op) from error.__cause__


def describe(layer: Any) -> str:
    """Refer to a layer in a message, as in "layer 'head' (Dense)"."""
    return f"layer {layer.name!r} ({type(layer).__name__})"


@contextlib.contextmanager
def observing_layers(around: Callable[[Any, Any, Callable[[], Any]], Any]) -> Iterator[None]:
    """Run this thread's calls of Keras layers and operations as `around(layer, inputs, call)`.

    `around` must return the result of `call()`, which runs the layer on those inputs.
    """

    def observed(plain: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        return around(layer, (args, kwargs), lambda: plain(layer, *args, **kwargs))

    with LOCK, intercepted(keras.Operation, "__call__", observed):
        yield


def layer_results(source: Source, arrays: Sequence[Array]) -> list[tuple[int, list[Array]]]:
    """Run the model here. For each call of a layer, return its index in `layers` and outputs."""
    places = {id(layer): place for place, layer in enumerate(source.layers)}
    results = []
    running: list[Any] = []

    def record(layer: Any, inputs: Any, call: Callable[[], Any]) -> Any:
        # A back end may compile the steps of a loop, whose tensors then have no values.
        is_step = any(isinstance(outer, keras.layers.RNN) for outer in running)
        running.append(layer)
        result = call()
        running.pop()
        if id(layer) in places and not is_step:
            tensors = [leaf for leaf in keras.tree.flatten(result) if keras.ops.is_tensor(leaf)]
            results.append((places[id(layer)], list(map(to_array, tensors))))
        return result

    with observing_layers(record):
        source.run_here(arrays)
    return results


def trace(source: Source, opset: int | None = None) -> Trace:
    """Trace a model, or raise an ExportError that names the layer which cannot be traced.

    `opset` only matters if it is older than those that `export` writes; see `marking_recurrences`.
    """
    tracer = _Tracer(source)
    function = tracer.run(opset)
    if not tracer.output_keys:
        raise ExportError(f"{source.name!r} returns no tensor")

    # The lists of a concrete function go on with what it captured, hence strict=False.
    outputs = []
    names = _output_names(source, tracer.output_keys)
    for tensor, name in zip(function.outputs, names, strict=False):
        outputs.append(tf.TensorSpec(tensor.shape, tensor.dtype, name))

    traced = Trace(source.name, function, source.inputs, tuple(outputs), tracer.scopes)
    for spec, tensor in zip(traced.inputs, function.inputs, strict=False):
        _check_dtype(traced, "input", spec, tensor)
    for spec, tensor in zip(traced.outputs, function.outputs, strict=False):
        _check_dtype(traced, "output", spec, tensor)
    return traced


class _Tracer:
    """Runs a model under tf.function once, and notes what the graph will not show."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.scopes: dict[str, Any] = {}
        # For each output, its path in a dict, or "" if it is in none.
        self.output_keys: list[str] = []
        # The innermost layer that raised, if one did.
        self.failed_layer: Any = None

    def run(self, opset: int | None) -> Any:
        """Return the concrete function."""
        # TensorFlow allows fewer characters in a name than ONNX does, so these stand in.
        specs = []
        for position, spec in enumerate(self.source.inputs):
            specs.append(tf.TensorSpec(spec.shape, spec.dtype, f"arg{position}"))

        # A plain function, since TensorFlow names the graph after it.
        def flat(*tensors: Any) -> list[Any]:
            return self._flatten_outputs(self.source.call(*tensors))

        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(quietly())
                stack.enter_context(observing_layers(self._record_scope))
                stack.enter_context(marking_recurrences(opset))
                # A tf.function is its own reference, so it is traced as it is.
                if self.source.layers:
                    stack.enter_context(as_when_called())
                return tf.function(flat, autograph=False).get_concrete_function(*specs)
        except ExportError:
            raise
        except Exception as error:  # The model's own code may raise anything.
            raise self._restated(error) from error

    def _record_scope(self, layer: Any, inputs: Any, call: Callable[[], Any]) -> Any:
        with contextlib.ExitStack() as stack:
            # A layer has opened its scope by now. An operation of a Functional model has none.
            if not isinstance(layer, keras.Layer):
                stack.enter_context(tf.name_scope(type(layer).__name__))
            self.scopes.setdefault(tf.get_current_name_scope(), layer)
            try:
                return call()
            except Exception:
                if self.failed_layer is None:
                    self.failed_layer = layer
                raise

    def _flatten_outputs(self, results: Results) -> list[Any]:
        self.output_keys = []
        tensors = []
        for key, result in results:
            if isinstance(result, tf.SparseTensor | tf.RaggedTensor):
                raise ExportError(
                    f"{self.source.name!r} has a sparse or ragged output; ONNX needs dense ones"
                )
            self.output_keys.append(key)
            tensor = tf.convert_to_tensor(result)
            # NumPy has no bfloat16, and float32 holds each such value exactly.
            tensors.append(tf.cast(tensor, tf.float32) if tensor.dtype == tf.bfloat16 else tensor)
        return tensors

    def _restated(self, error: Exception) -> ExportError:
        layer = self.failed_layer
        where = repr(self.source.name) if layer is None else describe(layer)
        shapes = ", ".join(str(spec.shape) for spec in self.source.inputs)
        advice = "if it needs static sizes, give them in input_signature"
        if self.source.freed_axes:
            freed = self.source.describe_axes(self.source.freed_axes)
            advice = f"dynamic_axes frees {freed}, so leave out the axis whose size it needs"
        return ExportError(
            f"cannot trace {where} for inputs of shape {shapes}; {advice}. "
            f"{type(error).__name__}: {summary(error)}",
            layer=getattr(layer, "name", None),
        )


def _output_names(source: Source, keys: Sequence[str]) -> list[str]:
    """Name each output by its dict key, else by its last layer, else by its position."""
    has_layer_names = len(source.output_names) == len(keys)
    names = []
    for position, key in enumerate(keys):
        if key:
            names.append(key)
        elif has_layer_names:
            names.append(source.output_names[position])
        else:
            names.append(f"output_{position}")
    # In ONNX, inputs and outputs share one namespace.
    return distinct(names, taken=[spec.name for spec in source.inputs])


def _check_dtype(traced: Trace, role: str, spec: Any, tensor: Any) -> None:
    """Refuse an input or output of a dtype that is fine inside a model, but not at its edge."""
    if spec.dtype == tf.bfloat16:
        advice = "take float32 there, and cast it inside the model"
    elif spec.dtype.is_complex:
        advice = "pass the real and imaginary parts instead"
    else:
        return
    layer = traced.layer_of(origin(tensor).op.name)
    where = repr(traced.name) if layer is None else describe(layer)
    raise ExportError(
        f"cannot export {where}: the {role} {spec.name!r} is {spec.dtype.name}, which onnxruntime "
        f"cannot exchange with NumPy; {advice}",
        layer=getattr(layer, "name", None),
    )
