"""Checks ONNX files against one model."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from .._core.log import logger
from .._core.onnxruntime_private import session_errors
from .._core.protos import all_nodes, inputs_of, opset_of, outputs_of
from .._core.types import Array
from .._errors import VerificationError, summary
from .._model.source import Source
from .._model.structures import to_array
from .._model.tracing import Trace
from .._report import Report
from .inputs import nudged
from .probes import Probe, make_probes
from .session import open_session
from .tolerance import Tolerance, errors, outliers, same_result, same_results

_RERUNS = 3  # How often the model is run on nudged inputs, to see how far rounding moves it.


class Failure(Exception):
    """A file failed a check. Callers either try another file, or hand this to `diagnose.explain`.

    `probe` is set if the file ran but gave other results. Otherwise `node` and `op` may be set, to
    the name and type of the ONNX node at fault.
    """

    def __init__(
        self, message: str, *, probe: Probe | None = None, node: str = "", op: str | None = None
    ) -> None:
        super().__init__(message)
        self.probe = probe
        self.node = node
        self.op = op


def check_nodes(model: onnx.ModelProto) -> None:
    """Raise Failure for a node that is no ONNX operator; tf2onnx leaves those it cannot convert."""
    opset = opset_of(model)
    for node in all_nodes(model):
        if not node.domain and not onnx.defs.has(node.op_type, opset):
            message = f"it holds an unconverted {node.op_type} node, which opset {opset} lacks"
            raise Failure(message, node=node.name, op=node.op_type)


class Checker:
    """Runs the model once on each probe, however many candidate files are checked."""

    def __init__(self, source: Source, trace: Trace) -> None:
        self.source = source
        self.trace = trace
        # Both are made for the first file that is checked.
        self._probes: list[Probe] = []
        self._probe_warnings: list[str] = []
        # By the id of a probe, the outputs of each run on its nudged inputs.
        self._reruns: dict[int, list[list[Array]]] = {}

    def check(
        self, path: Path, model: onnx.ModelProto, tolerance: Tolerance, report: Report
    ) -> Report:
        """Fill in the report on the file at `path`, or raise Failure.

        `model` is the content of that file, and needs no weights.
        """
        check_nodes(model)
        file_outputs = [tensor.name for tensor in outputs_of(model)]
        output_names = _line_up(self.trace.output_names, file_outputs, "output")
        if not self._probes:
            logger.info("running the model")
            self._make_probes(model)

        logger.info("checking the file in onnxruntime")
        session = _open_valid_file(path, model)
        max_error = 0.0
        warnings = list(self._probe_warnings)
        for probe in self._probes:
            try:
                results = session.run(output_names, self.feeds(model, probe))
            except session_errors() as error:
                what = f"onnxruntime fails on shape {_shapes_text(probe)}"
                raise _rejected(what, error, model) from error
            for position, result in enumerate(map(to_array, results)):
                warnings += self._compare(probe, position, result, tolerance)
                gaps = errors(probe.expected[position], result)
                max_error = max(max_error, float(gaps.max(initial=0)))
        warnings += self._weakness(tolerance)

        return dataclasses.replace(
            report,
            verified=True,
            max_error=max_error,
            checked_shapes=tuple(probe.shapes for probe in self._probes),
            # Several probes may have given the same warning.
            warnings=(*report.warnings, *dict.fromkeys(warnings)),
        )

    def feeds(self, model: onnx.ModelProto, probe: Probe) -> dict[str, Array]:
        """Return a probe's inputs by the names that they have in `model`."""
        return dict(zip(self._input_names(model), probe.inputs, strict=True))

    def _input_names(self, model: onnx.ModelProto) -> list[str]:
        file_inputs = [tensor.name for tensor in inputs_of(model)]
        return _line_up(self.trace.input_names, file_inputs, "input")

    def _make_probes(self, model: onnx.ModelProto) -> None:
        """Make probes that both the model and the file accept.

        Another exporter may have fixed an axis that the model leaves dynamic, most often the batch
        size at 1. That is no fault, but users should know.
        """
        file_shapes = {tensor.name: tensor.shape for tensor in inputs_of(model)}
        samples = list(self.source.samples or ())
        shapes = []
        warnings = []
        for position, name in enumerate(self._input_names(model)):
            shape = self.trace.inputs[position].shape.as_list()
            for axis, size in _sizes_fixed_by_file(shape, file_shapes[name]).items():
                shape[axis] = size
                warnings.append(f"the file fixes the dynamic axis {axis} of {name!r} at {size}")
                if samples:  # Cut or repeat the sample to that size.
                    samples[position] = samples[position].take(range(size), axis, mode="wrap")
            shapes.append(shape)

        source = self.source
        if samples:
            source = dataclasses.replace(source, samples=tuple(samples))
        self._probes, probe_warnings = make_probes(source, self.trace, shapes)
        self._probe_warnings = [*probe_warnings, *warnings]

    def _compare(
        self, probe: Probe, position: int, actual: Array, tolerance: Tolerance
    ) -> list[str]:
        """Raise Failure if one output of the file is wrong. Return warnings on a near miss."""
        name = self.trace.outputs[position].name
        expected = probe.expected[position]

        def failure(problem: str) -> Failure:
            message = f"for inputs of shape {_shapes_text(probe)}, output {name!r} {problem}"
            return Failure(message, probe=probe)

        if actual.dtype != expected.dtype:
            raise failure(f"has dtype {actual.dtype} instead of {expected.dtype}")
        if actual.shape != expected.shape:
            raise failure(f"has shape {actual.shape} instead of {expected.shape}")
        if not outliers(expected, actual, tolerance).any():
            return []

        # Before blaming the file, see how far rounding alone moves the model's own result.
        reruns = []
        for outputs in self._nudged_runs(probe, tolerance):
            if outputs[position].shape == actual.shape:
                reruns.append(outputs[position])
        wrong = outliers(expected, actual, tolerance, reruns)
        if wrong.any():
            worst = np.argmax(np.where(wrong, errors(expected, actual), -1))
            raise failure(
                f"differs in {wrong.sum()} of {wrong.size} values, at worst "
                f"{actual.flat[worst]} instead of {expected.flat[worst]}"
            )
        return [
            f"output {name!r} is outside the usual tolerance, but the model itself varies that "
            "much when its inputs move by a rounding error"
        ]

    def _nudged_runs(self, probe: Probe, tolerance: Tolerance) -> list[list[Array]]:
        """Return the model's outputs for a few inputs within a rounding error of the probe's."""
        if id(probe) in self._reruns:
            return self._reruns[id(probe)]

        # Randomness would pass for rounding noise, and excuse any file.
        if not same_results(probe.expected, self.source.run(probe.inputs), tolerance):
            raise VerificationError(
                f"{self.trace.name!r} gives different results for the same input, so no file "
                "can be verified against it. Remove its randomness, or export with verify=False"
            )

        runs = []
        if tolerance.epsilon:
            rng = np.random.default_rng(0)
            for _ in range(_RERUNS):
                runs.append(self.source.run(nudged(probe.inputs, rng, tolerance.epsilon)))
        self._reruns[id(probe)] = runs
        return runs

    def _weakness(self, tolerance: Tolerance) -> list[str]:
        """Warn if no probe changed the outputs, as then a file that ignores its inputs would pass.

        A deep model with untrained batch normalization is the usual case.
        """
        first, *others = self._probes
        same_shaped = [probe for probe in others if probe.shapes == first.shapes]
        if not first.inputs or self._rows_differ(tolerance):
            return []
        for probe in same_shaped:
            if not same_results(first.expected, probe.expected, tolerance):
                return []

        if not same_shaped:
            return ["the model accepted no other values than the sample's, so the check is weak"]
        return [
            "the outputs do not depend on the inputs that were tried, so the check says little; "
            "export a trained model, and pass realistic sample_inputs"
        ]

    def _rows_differ(self, tolerance: Tolerance) -> bool:
        """Tell whether the rows of any batch of outputs differ.

        That shows a dependence on the inputs too, where two probes of an argmax over a few classes
        may agree by chance.
        """
        for probe in self._probes:
            for output, spec in zip(probe.expected, self.trace.outputs, strict=True):
                has_batch_axis = spec.shape.rank and spec.shape[0] is None
                if has_batch_axis and not same_result(output[:-1], output[1:], tolerance):
                    return True
        return False


def _line_up(wanted: Sequence[str], found: Sequence[str], what: str) -> list[str]:
    """Order the file's names like the model's: by name if they were kept, else by position.

    >>> _line_up(["ids", "mask"], ["mask:0", "ids:0"], "input")
    ['ids:0', 'mask:0']
    """
    if len(wanted) != len(found):
        raise Failure(f"the model has the {what}s {list(wanted)}, but the file has {list(found)}")
    if set(wanted) == set(found):
        return list(wanted)
    # tf2onnx keeps the suffix that TensorFlow gives the name of a tensor.
    by_bare_name = {name.removesuffix(":0"): name for name in found}
    if set(wanted) == set(by_bare_name):
        return [by_bare_name[name] for name in wanted]
    return list(found)


def _sizes_fixed_by_file(
    model_shape: Sequence[int | None], file_shape: Sequence[int | str | None] | None
) -> dict[int, int]:
    """Return, by axis, the sizes that are static in the file but dynamic in the model."""
    if file_shape is None or len(file_shape) != len(model_shape):
        return {}
    sizes = {}
    for axis, size in enumerate(file_shape):
        if model_shape[axis] is None and isinstance(size, int):
            sizes[axis] = size
    return sizes


def _open_valid_file(path: Path, model: onnx.ModelProto) -> Any:
    """Return a session for the file, or raise Failure if ONNX's checker or onnxruntime objects."""
    try:
        onnx.checker.check_model(path)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise _rejected("the ONNX checker rejects it", error, model) from error
    try:
        return open_session(str(path))
    except session_errors() as error:
        raise _rejected("onnxruntime cannot load it", error, model) from error


def _rejected(what: str, error: Exception, model: onnx.ModelProto) -> Failure:
    """Restate another library's error, and blame the node that it mentions, if any."""
    text = str(error)
    # The longest name wins, since a mention of "dense/Add_1" also contains "dense/Add".
    blamed = onnx.NodeProto()
    for node in all_nodes(model):
        if len(node.name) > len(blamed.name) and node.name in text:
            blamed = node
    return Failure(f"{what}: {summary(error)}", node=blamed.name, op=blamed.op_type or None)


def _shapes_text(probe: Probe) -> str:
    return ", ".join(map(str, probe.shapes))
