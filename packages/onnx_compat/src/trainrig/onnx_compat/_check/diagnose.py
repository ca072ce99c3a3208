"""Names the layer behind a failed check."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import onnx
import tensorflow as tf

from .._core.onnxruntime_private import ERRORS
from .._core.types import Array
from .._errors import VerificationError
from .._model.source import Source
from .._model.structures import to_array
from .._model.tracing import describe, observing_layers
from .checker import Checker, Failure, logger, open_session
from .probes import Probe
from .tolerance import Tolerance, outliers, same_result

# What these call sees one time step at a time, which no tensor of the file does.
_OPAQUE = (keras.layers.RNN, keras.layers.TimeDistributed)


@dataclass
class _Call:
    layer: Any
    parent: "_Call | None"
    inputs: list[Any]
    outputs: list[Any] = field(default_factory=list)
    agrees: bool = False


def explain(
    failure: Failure, path: Path, checker: Checker, tolerance: Tolerance, lead: str
) -> VerificationError:
    layer, verb = checker.trace.layer_of(failure.node), "The fault is in"
    if failure.probe is not None:
        logger.info("looking for the first layer that diverges")
        layer = _first_divergence(path, checker, failure.probe, tolerance)
        verb = "The first to diverge is"
    message = f"{lead}: {failure}" + (f". {verb} {describe(layer)}" if layer is not None else "")
    if failure.probe is not None and _tracing_differs(checker, failure.probe, tolerance):
        message += (
            ". The model already behaves differently under tf.function than when called directly; "
            "static sizes in input_signature may help"
        )
    return VerificationError(
        message,
        layer=getattr(layer, "name", None),
        op=failure.op,
    )


def _tracing_differs(checker: Checker, probe: Probe, tolerance: Tolerance) -> bool:
    try:
        results = checker.trace.function(*map(tf.constant, probe.inputs))
    except tf.errors.OpError:
        return True
    pairs = zip(probe.expected, map(to_array, results), strict=True)
    return not all(same_result(*pair, tolerance) for pair in pairs)


def _first_divergence(path: Path, checker: Checker, probe: Probe, tolerance: Tolerance) -> Any:
    """Find the first layer whose result is nowhere in the file.

    Tensors are matched by value, so this needs no names and works on any exporter's file. A layer
    that was fused away is excused when a layer that reads it or contains it agrees.
    """
    calls = _record(checker.source, probe)
    try:
        tensors = _all_tensors(path, checker, probe) if calls else {}
    except ERRORS:
        return None
    loose = Tolerance(5 * tolerance.relative, tolerance.floor, 0)
    for call in calls:
        call.agrees = all(
            any(not outliers(y, view, loose).any() for view in _views(tensors, y))
            for y in map(to_array, call.outputs)
        )
    excused: set[int] = set()
    for call in reversed(calls):
        call.agrees |= bool(call.parent and call.parent.agrees)
        call.agrees |= all(id(y) in excused for y in call.outputs)
        if call.agrees:
            excused.update(map(id, call.inputs))
    return next((call.layer for call in calls if not call.agrees), None)


def _views(tensors: Mapping[int, list[Array]], like: Array) -> Iterator[Array]:
    """Yield the tensors that could hold `like`, in its layout."""
    for tensor in tensors.get(like.size, ()):
        if tensor.dtype.kind == like.dtype.kind:
            yield tensor.reshape(like.shape)
            if tensor.ndim > 2:
                yield tensor.transpose(0, *range(2, tensor.ndim), 1).reshape(like.shape)


def _record(source: Source, probe: Probe) -> list[_Call]:
    """Run the model, and return the calls of its layers in the order in which they end."""
    calls: list[_Call] = []
    stack: list[_Call] = []

    def tensors(structure: Any) -> list[Any]:
        return [x for x in keras.tree.flatten(structure) if isinstance(x, tf.Tensor)]

    def around(layer: Any, inputs: Any, run: Callable[[], Any]) -> Any:
        if not tf.executing_eagerly() or (stack and isinstance(stack[-1].layer, _OPAQUE)):
            return run()
        stack.append(call := _Call(layer, stack[-1] if stack else None, tensors(inputs)))
        result = run()
        call.outputs = tensors(result)
        stack.pop()
        if not {id(y) for y in call.outputs} <= {id(x) for x in call.inputs}:  # Unlike Dropout.
            calls.append(call)
        return result

    with observing_layers(around):
        source.run(probe.inputs)
    return calls


def _all_tensors(path: Path, checker: Checker, probe: Probe) -> dict[int, list[Array]]:
    """Run the file with every tensor as an output; group the results by size."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    outputs = {info.name for info in model.graph.output}
    # A step on the way to a layer's result must not pass for that result.
    scopes = [checker.trace.scope_of(node.name) for node in model.graph.node]
    readers = defaultdict(set)
    for node, scope in zip(model.graph.node, scopes, strict=True):
        for name in node.input:
            readers[name].add(scope)
    for node, scope in zip(model.graph.node, scopes, strict=True):
        if node.op_type == "Cast" and node.attribute[0].i == onnx.TensorProto.BFLOAT16:
            continue  # onnxruntime cannot hand these to NumPy.
        for name in node.output:
            if name and name not in outputs and (not scope or readers[name] != {scope}):
                model.graph.output.add(name=name)
    session = open_session(model.SerializeToString(), data_folder=path.parent)
    by_size = defaultdict(list)
    for result in [*session.run(None, checker.feeds(model, probe)), *probe.inputs]:
        if not isinstance(result, list):
            by_size[result.size].append(result)
    return by_size
