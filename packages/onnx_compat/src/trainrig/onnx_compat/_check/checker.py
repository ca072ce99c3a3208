"""Checks ONNX files against one model."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import tensorflow as tf

from .._core.onnxruntime_private import ERRORS
from .._core.protos import all_nodes, inputs_of, opset_of, outputs_of
from .._core.types import Array
from .._errors import VerificationError, summary
from .._model.source import Source
from .._model.structures import to_array
from .._model.tracing import Trace
from .._report import Report
from .inputs import nudged
from .probes import Probe, make_probes
from .tolerance import Tolerance, errors, outliers, same_result

logger = logging.getLogger("trainrig.onnx_compat")
_RERUNS = 3


class Failure(Exception):
    """A file failed a check. `probe` is set if it ran but gave other results."""

    def __init__(
        self, message: str, *, probe: Probe | None = None, node: str = "", op: str | None = None
    ) -> None:
        super().__init__(message)
        self.probe, self.node, self.op = probe, node, op


def open_session(model: str | bytes, data_folder: Path | None = None) -> Any:
    """Load a model from a path, or from bytes whose external data is in `data_folder`."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    if data_folder is not None:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(data_folder))
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def line_up(wanted: Sequence[str], found: Sequence[str], what: str) -> list[str]:
    """Order the file's names like the model's: by name if they were kept, else by position."""
    if len(wanted) != len(found):
        raise Failure(f"the model has the {what}s {list(wanted)}, but the file has {list(found)}")
    bare = {name.removesuffix(":0"): name for name in found}
    for names in ({name: name for name in found}, bare):
        if set(wanted) == set(names):
            return [names[name] for name in wanted]
    return list(found)


def check_nodes(model: onnx.ModelProto) -> None:
    opset = opset_of(model)
    for node in all_nodes(model):
        if not node.domain and not onnx.defs.has(node.op_type, opset):
            message = f"it holds an unconverted {node.op_type} node, which opset {opset} lacks"
            raise Failure(message, node=node.name, op=node.op_type)


class Checker:
    """Runs the model once on each probe, however many candidate files are checked."""

    def __init__(self, source: Source, trace: Trace) -> None:
        self.source, self.trace = source, trace
        self._probes: list[Probe] = []
        self._warnings: list[str] = []
        self._reruns: dict[int, list[list[Array]]] = {}

    def settle_output_ranks(self) -> None:
        """ONNX wants the rank of each output; where tracing left it open, run the model to see."""
        outputs = self.trace.outputs
        if all(spec.shape.rank is not None for spec in outputs):
            return
        (probe, *_), _ = make_probes(self.source, self.trace, [x.shape for x in self.trace.inputs])
        for i, (spec, result) in enumerate(zip(outputs, probe.expected, strict=True)):
            outputs[i] = tf.TensorSpec(spec.shape.with_rank(result.ndim), spec.dtype, spec.name)

    def feeds(self, model: onnx.ModelProto, probe: Probe) -> dict[str, Array]:
        return dict(zip(self._input_names(model), probe.inputs, strict=True))

    def _input_names(self, model: onnx.ModelProto) -> list[str]:
        wanted = [spec.name for spec in self.trace.inputs]
        return line_up(wanted, [tensor.name for tensor in inputs_of(model)], "input")

    def check(
        self, path: Path, model: onnx.ModelProto, tolerance: Tolerance, report: Report
    ) -> Report:
        """Fill in the report on the file at `path`, or raise Failure. `model` needs no weights."""
        check_nodes(model)
        wanted = [spec.name for spec in self.trace.outputs]
        outputs = line_up(wanted, [tensor.name for tensor in outputs_of(model)], "output")
        if not self._probes:
            logger.info("running the model")
            shapes, fixed = self._open_shapes(model)
            self._probes, self._warnings = make_probes(self.source, self.trace, shapes)
            self._warnings += fixed
        logger.info("checking the file in onnxruntime")
        try:
            onnx.checker.check_model(path)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise _rejected("the ONNX checker rejects it", error, model) from error
        try:
            session = open_session(str(path))
        except ERRORS as error:
            raise _rejected("onnxruntime cannot load it", error, model) from error
        worst, warnings = 0.0, list(self._warnings)
        for probe in self._probes:
            shapes_text = ", ".join(map(str, probe.shapes))
            try:
                results = session.run(outputs, self.feeds(model, probe))
            except ERRORS as error:
                raise _rejected(
                    f"onnxruntime fails on shape {shapes_text}", error, model
                ) from error
            for i, result in enumerate(map(to_array, results)):
                if problem := self._difference(probe, i, result, tolerance, warnings):
                    message = f"for inputs of shape {shapes_text}, output {wanted[i]!r} {problem}"
                    raise Failure(message, probe=probe)
                worst = max(worst, float(errors(probe.expected[i], result).max(initial=0)))
        return dataclasses.replace(
            report,
            verified=True,
            max_error=worst,
            checked_shapes=tuple(probe.shapes for probe in self._probes),
            warnings=(*report.warnings, *dict.fromkeys(warnings), *self._insensitive(tolerance)),
        )

    def _open_shapes(self, model: onnx.ModelProto) -> tuple[list[list[int | None]], list[str]]:
        """Return the shapes that both the model and the file accept, and what the file fixes."""
        declared = {tensor.name: tensor.shape for tensor in inputs_of(model)}
        shapes, warnings = [], []
        for i, (spec, name) in enumerate(
            zip(self.trace.inputs, self._input_names(model), strict=True)
        ):
            sample = self.source.samples[i] if self.source.samples else None
            shape, other = spec.shape.as_list(), declared[name] or ()
            for axis, size in enumerate(other if len(other) == len(shape) else ()):
                if shape[axis] is None and isinstance(size, int):
                    shape[axis] = size
                    warnings.append(f"the file fixes the dynamic axis {axis} of {name!r} at {size}")
                    if sample is not None and self.source.samples:
                        sample = self.source.samples[i] = sample.take(
                            range(size), axis, mode="wrap"
                        )
            shapes.append(shape)
        return shapes, warnings

    def _difference(
        self, probe: Probe, index: int, actual: Array, tolerance: Tolerance, warnings: list[str]
    ) -> str | None:
        expected = probe.expected[index]
        if actual.dtype != expected.dtype:
            return f"has dtype {actual.dtype} instead of {expected.dtype}"
        if actual.shape != expected.shape:
            return f"has shape {actual.shape} instead of {expected.shape}"
        if not outliers(expected, actual, tolerance).any():
            return None
        reruns = [run[index] for run in self._rerun(probe, tolerance)]
        wrong = outliers(
            expected, actual, tolerance, [y for y in reruns if y.shape == actual.shape]
        )
        if not wrong.any():
            warnings.append(
                f"output {self.trace.outputs[index].name!r} is outside the usual tolerance, but "
                "the model itself varies that much when its inputs move by a rounding error"
            )
            return None
        place = np.argmax(np.where(wrong, errors(expected, actual), -1))
        return (
            f"differs in {wrong.sum()} of {wrong.size} values, at worst "
            f"{actual.flat[place]} instead of {expected.flat[place]}"
        )

    def _rerun(self, probe: Probe, tolerance: Tolerance) -> list[list[Array]]:
        if id(probe) not in self._reruns:
            again = self.source.run(probe.inputs)
            if not all(
                same_result(*pair, tolerance) for pair in zip(probe.expected, again, strict=True)
            ):
                raise VerificationError(
                    f"{self.trace.name!r} gives different results for the same input, so no file "
                    "can be verified against it. Remove its randomness, or export with verify=False"
                )
            rng = np.random.default_rng(0)
            self._reruns[id(probe)] = [
                self.source.run(nudged(probe.inputs, rng, tolerance.epsilon))
                for _ in range(_RERUNS if tolerance.epsilon else 0)
            ]
        return self._reruns[id(probe)]

    def _insensitive(self, tolerance: Tolerance) -> list[str]:
        first, *others = self._probes
        others = [probe for probe in others if probe.shapes == first.shapes]
        pairs = [pair for p in others for pair in zip(first.expected, p.expected, strict=True)]
        # Rows of a batch that differ show a dependence too, as a small argmax may not otherwise.
        pairs += [
            (y[:-1], y[1:])
            for probe in self._probes
            for y, spec in zip(probe.expected, self.trace.outputs, strict=True)
            if spec.shape.rank and spec.shape[0] is None
        ]
        if not first.inputs or not all(same_result(*pair, tolerance) for pair in pairs):
            return []
        if not others:
            return ["the model accepted no other values than the sample's, so the check is weak"]
        return [
            "the outputs do not depend on the inputs that were tried, so the check says little; "
            "export a trained model, and pass realistic sample_inputs"
        ]


def _rejected(what: str, error: Exception, model: onnx.ModelProto) -> Failure:
    named = [node for node in all_nodes(model) if node.name and node.name in str(error)]
    node = max(named, key=lambda node: len(node.name), default=onnx.NodeProto())
    return Failure(f"{what}: {summary(error)}", node=node.name, op=node.op_type or None)
