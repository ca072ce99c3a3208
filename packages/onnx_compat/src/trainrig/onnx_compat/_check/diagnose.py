"""Names the layer behind a failed check."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import keras
import onnx
import tensorflow as tf

from .._core.log import logger
from .._core.quiet import quietly
from .._core.types import Array
from .._errors import VerificationError
from .._model.source import Source
from .._model.structures import to_array
from .._model.tracing import Trace, describe, layer_results, observing_layers
from .checker import Checker
from .probing.probe import Probe
from .session import Rejected, Session
from .tolerance import Tolerance, outliers, same_results
from .verdict import Failure

# What these call sees one time step at a time, which no tensor of the file does.
_STEPWISE_LAYERS = (keras.layers.RNN, keras.layers.TimeDistributed)

# A layer inside the model gets this many times the tolerance, so that none is blamed for rounding.
_INNER_TOLERANCE_FACTOR = 5


@dataclass
class _Call:
    """One call of a layer, in a direct run of the model."""

    layer: Any
    parent: "_Call | None"
    inputs: list[Any]
    outputs: list[Any] = field(default_factory=list)
    agrees: bool = False
    """Whether the file is known to compute this call correctly."""


def explain(failure: Failure, path: Path, checker: Checker, lead: str) -> VerificationError:
    """Return the error for users about the file at `path`. Its message starts with `lead`."""
    message = f"{lead}: {failure}"
    probe = failure.probe
    if probe is None:
        layer = checker.trace.layer_of(failure.node)
        if layer is not None:
            message += f". The fault is in {describe(layer)}"
    elif (layer := _first_backend_difference(checker, probe)) is not None:
        assert checker.source.original is not None
        backend = checker.source.original.backend
        message += (
            f". Keras computes {describe(layer)} otherwise on its {backend} "
            "back end than on TensorFlow, which the file follows"
        )
    else:
        logger.info("looking for the first layer that diverges")
        layer = _first_divergence(path, checker, probe)
        if layer is not None:
            message += f". The first to diverge is {describe(layer)}"
        if _tracing_differs(checker.trace, probe, checker.tolerances):
            message += (
                ". The model already behaves differently under tf.function than when called "
                "directly; static sizes in input_signature may help"
            )
    return VerificationError(message, layer=getattr(layer, "name", None), op=failure.op)


def _first_backend_difference(checker: Checker, probe: Probe) -> Any:
    """Find the first layer in which the user's model and its twin differ, or return None."""
    source = checker.source
    if source.original is None:
        return None
    try:
        with quietly():
            calls = zip(
                source.original.layer_results(probe.inputs),
                layer_results(source, probe.inputs),
                strict=False,
            )
    except Exception:  # One of the two has no result, and that is in the message already.
        return None
    for (place, expected), (_, actual) in calls:
        if not same_results(expected, actual, [_inner_tolerance(checker)] * len(expected)):
            return source.layers[place]
    return None


def _inner_tolerance(checker: Checker) -> Tolerance:
    loosest = max(checker.tolerances, key=lambda tolerance: tolerance.relative)
    return replace(loosest, relative=_INNER_TOLERANCE_FACTOR * loosest.relative)


def _tracing_differs(trace: Trace, probe: Probe, tolerances: Sequence[Tolerance]) -> bool:
    """Tell whether the fault came before conversion, as when a layer branches in Python."""
    try:
        results = trace.function(*map(tf.constant, probe.inputs))
    except tf.errors.OpError:
        return True
    return not same_results(probe.outputs, list(map(to_array, results)), tolerances)


def _first_divergence(path: Path, checker: Checker, probe: Probe) -> Any:
    """Find the first layer whose result is nowhere in the file, or return None.

    Tensors are matched by value, so this needs no names and works on any exporter's file.
    """
    calls = _record_calls(checker.source, probe)
    if not calls:  # A tf.function or a SavedModel has no layers.
        return None
    try:
        tensors = _file_tensors(path, checker, probe)
    except Rejected:
        return None

    loose = _inner_tolerance(checker)
    for call in calls:
        call.agrees = all(_is_among(tensors, to_array(output), loose) for output in call.outputs)
    _excuse_fused_layers(calls)

    for call in calls:
        if not call.agrees:
            return call.layer
    return None


def _excuse_fused_layers(calls: Sequence[_Call]) -> None:
    """Count a call as right if a call that contains it, or that reads its results, is right.

    Say a Conv2D and the BatchNormalization after it were fused into one node. The file then has no
    tensor for the convolution's result; but it must be right, if the normalization's is.
    """
    read_by_right_call: set[int] = set()
    for call in reversed(calls):
        if call.parent is not None and call.parent.agrees:
            call.agrees = True
        if all(id(output) in read_by_right_call for output in call.outputs):
            call.agrees = True
        if call.agrees:
            read_by_right_call.update(map(id, call.inputs))


def _is_among(tensors: Mapping[int, list[Array]], expected: Array, tolerance: Tolerance) -> bool:
    for candidate in _candidates(tensors, expected):
        if not outliers(expected, candidate, tolerance).any():
            return True
    return False


def _candidates(tensors: Mapping[int, list[Array]], expected: Array) -> Iterator[Array]:
    """Yield the tensors that could hold `expected`, in its layout."""
    for tensor in tensors.get(expected.size, ()):
        if tensor.dtype.kind != expected.dtype.kind:
            continue
        yield tensor.reshape(expected.shape)
        if tensor.ndim > 2:  # ONNX has the channels of an image first, and Keras has them last.
            channels_last = tensor.transpose(0, *range(2, tensor.ndim), 1)
            yield channels_last.reshape(expected.shape)


def _record_calls(source: Source, probe: Probe) -> list[_Call]:
    """Run the model, and return the calls of its layers in the order in which they end."""
    finished: list[_Call] = []
    running: list[_Call] = []

    def record(layer: Any, inputs: Any, run: Callable[[], Any]) -> Any:
        parent = running[-1] if running else None
        is_one_step = parent is not None and isinstance(parent.layer, _STEPWISE_LAYERS)
        if is_one_step or not tf.executing_eagerly():
            return run()

        call = _Call(layer, parent, _tensors_in(inputs))
        running.append(call)
        result = run()
        running.pop()
        call.outputs = _tensors_in(result)

        # A layer that returns its input, as Dropout does, cannot be the first to go wrong.
        passes_through = set(map(id, call.outputs)) <= set(map(id, call.inputs))
        if not passes_through:
            finished.append(call)
        return result

    with quietly(), observing_layers(record):
        source.run_here(probe.inputs)
    return finished


def _tensors_in(structure: Any) -> list[Any]:
    return [leaf for leaf in keras.tree.flatten(structure) if isinstance(leaf, tf.Tensor)]


def _file_tensors(path: Path, checker: Checker, probe: Probe) -> dict[int, list[Array]]:
    """Run the file, and return every tensor that could be a layer's result, grouped by size."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    _expose_layer_results(model.graph, checker.trace)
    feeds = dict(zip(checker.input_names(model), probe.inputs, strict=True))
    with Session(model.SerializeToString(), data_folder=path.parent) as session:
        results = session.run(None, feeds)

    by_size = defaultdict(list)
    for result in [*results, *probe.inputs]:
        if not isinstance(result, list):  # onnxruntime returns an ONNX sequence as a list.
            by_size[result.size].append(result)
    return by_size


def _expose_layer_results(graph: onnx.GraphProto, trace: Trace) -> None:
    """Make an output of each tensor, except those that only their own layer reads.

    Such a tensor is a step on the way to the layer's result, and must not pass for that result.
    """
    reader_scopes = defaultdict(set)
    for node in graph.node:
        for name in node.input:
            reader_scopes[name].add(trace.scope_of(node.name))

    outputs = {info.name for info in graph.output}
    for node in graph.node:
        if node.op_type == "Cast" and node.attribute[0].i == onnx.TensorProto.BFLOAT16:
            continue  # onnxruntime cannot hand these to NumPy.
        scope = trace.scope_of(node.name)
        for name in node.output:
            is_inner_step = bool(scope) and reader_scopes[name] == {scope}
            if name and name not in outputs and not is_inner_step:
                graph.output.add(name=name)
