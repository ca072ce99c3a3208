"""Checks ONNX files against one model."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import onnx

from .._core.log import logger
from .._core.protos import all_nodes, inputs_of, narrowed_outputs, opset_of, outputs_of
from .._core.types import Array
from .._model.dataflow import Node
from .._model.source import Source
from .._model.tracing import Trace
from .._report import Report
from .branches import branch_count, file_thresholds
from .coverage import Coverage, weakness
from .facts import Facts
from .probing.axes import Axes
from .probing.probe import Kind, Notes, Probe
from .probing.probes import FileHints, Probes
from .probing.sweep import Sweep
from .probing.tables import find_tables
from .session import Rejected, Session
from .state import chunks
from .tolerance import Tolerance, peak, tolerance_for
from .verdict import Failure, Judge, Runner, rejection
from .weights import Comparison, compare_weights, weights_of


def check_nodes(model: onnx.ModelProto) -> None:
    """Raise Failure for a node that is no ONNX operator; tf2onnx leaves those it cannot convert."""
    opset = opset_of(model)
    for node in all_nodes(model):
        if not node.domain and not onnx.defs.has(node.op_type, opset):
            message = f"it holds an unconverted {node.op_type} node, which opset {opset} lacks"
            raise Failure(message, node=node.name, op=node.op_type)


class Checker:
    """Chooses the probes once, however many candidate files are checked.

    Wherever a method takes a `path` and a `model`, the model is the content of that file, and needs
    no weights. `relative` is the user's own tolerance.
    """

    def __init__(self, source: Source, trace: Trace, relative: float | None) -> None:
        self.source = source
        self.trace = trace
        self.tolerances: list[Tolerance] = []
        """One for each output, as the last check applied them."""
        self._relative = relative
        self._probes: Probes | None = None
        self._fixed_axes: list[str] = []

    def check(self, path: Path, model: onnx.ModelProto, report: Report) -> Report:
        """Fill in the report on a file, or raise Failure."""
        with self.running(path, model) as runner:
            comparisons = compare_weights(self.facts.flow, path)
            exact = {weight for weight, each in comparisons.items() if each.difference is None}
            probes = self.probes(model, exact)

            logger.info("checking the file in onnxruntime")
            notes = Notes(warnings=list(self._fixed_axes))
            judge = Judge(runner, probes, self.tolerances, self._relative is not None, notes)
            coverage = Coverage(probes, runner)
            for probe in probes.all(notes):
                if judge.passes(probe):
                    coverage.count(probe)
            for probe, results in chunks(probes, runner, notes):
                judge.agrees(probe, results)
        self._judge_weights(comparisons, notes)
        _check_axis_names(model, runner, probes.kept)
        coverage.add_notes(notes, path)
        notes.warnings += weakness(probes, self.tolerances)

        # Several probes may have given the same note.
        return dataclasses.replace(
            report,
            verified=True,
            max_error=judge.max_error,
            checked_shapes=tuple(coverage.shapes),
            covered=tuple(dict.fromkeys(notes.covered)),
            not_covered=tuple(dict.fromkeys(notes.not_covered)),
            warnings=(*report.warnings, *dict.fromkeys(notes.warnings)),
        )

    @contextlib.contextmanager
    def running(self, path: Path, model: onnx.ModelProto) -> Iterator[Runner]:
        """Load a file, or raise Failure if it is invalid or has other inputs or outputs."""
        check_nodes(model)
        file_outputs = [tensor.name for tensor in outputs_of(model)]
        output_names = _line_up(self.trace.output_names, file_outputs, "output")
        input_names = self.input_names(model)
        try:
            onnx.checker.check_model(path)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise rejection("the ONNX checker rejects it", error, model) from error

        with contextlib.ExitStack() as stack:
            try:
                session = stack.enter_context(Session(path))
            except Rejected as error:
                raise rejection("onnxruntime cannot load it", error, model) from error
            yield Runner(session, model, input_names, output_names)

    def input_names(self, model: onnx.ModelProto) -> list[str]:
        """Return what the file calls each input of the model."""
        file_inputs = [tensor.name for tensor in inputs_of(model)]
        return _line_up(self.trace.input_names, file_inputs, "input")

    @cached_property
    def facts(self) -> Facts:
        return Facts(self.trace)

    def probes(self, model: onnx.ModelProto, exact: Collection[Node] = ()) -> Probes:
        """Return probes that both the model and the file accept, and settle the tolerances.

        `exact` are the weights of which the file has an exact copy.
        """
        if self._probes is not None:
            return self._probes
        logger.info("running the model")

        facts, narrowed = self.facts, narrowed_outputs(model)
        tolerances = []
        for name, path in zip(self.trace.output_names, facts.paths, strict=True):
            dtypes = path.dtypes | ({"float32"} if name in narrowed else set())
            tolerances.append(tolerance_for(dtypes, self._relative))

        axes, source = self._fitted_to(model)
        sweep = Sweep(facts, axes, find_tables(facts.flow), exact)
        hints = FileHints(file_thresholds(model), has_branches=branch_count(model) > 0)
        self._probes = Probes(source, facts, axes, sweep, hints, tolerances)
        if rigid := self._probes.rigid_axes():
            raise ValueError(
                f"dynamic_axes frees {source.describe_axes(rigid)}, but {source.name!r} refuses "
                "every other size that was tried there; leave that out of dynamic_axes. It counts "
                "the file's axes, so with channels_first, axis 1 holds the channels"
            )

        ordinary = [probe.outputs for probe in self._probes.kept if probe.kind is Kind.ORDINARY]
        for tolerance, results in zip(tolerances, zip(*ordinary, strict=True), strict=True):
            self.tolerances.append(tolerance.for_peak(max(map(peak, results))))
        return self._probes

    def _fitted_to(self, model: onnx.ModelProto) -> tuple[Axes, Source]:
        """Return the axes that vary in the file too, and the source with samples that fit those.

        Another exporter may have fixed an axis that the model leaves dynamic, most often the batch
        size at 1. That is no fault, but users should know.
        """
        file_shapes = {tensor.name: tensor.shape for tensor in inputs_of(model)}
        samples: list[Array] = list(self.source.samples or ())
        shapes = []
        names = {}
        for position, name in enumerate(self.input_names(model)):
            shape = self.trace.inputs[position].shape.as_list()
            for axis, size in _dynamic_axes_in_file(shape, file_shapes[name]).items():
                if isinstance(size, str):
                    names[position, axis] = size
                    continue
                shape[axis] = size
                self._fixed_axes.append(
                    f"the file fixes the dynamic axis {axis} of {name!r} at {size}"
                )
                # Cut or repeat the sample to that size. Further rows make further batches.
                if samples and (axis > 0 or len(samples[position]) < size):
                    samples[position] = samples[position].take(range(size), axis, mode="wrap")
            shapes.append(shape)

        source = dataclasses.replace(self.source, samples=tuple(samples) or None)
        return Axes(shapes, names), source

    def _judge_weights(self, comparisons: Mapping[Node, Comparison], notes: Notes) -> None:
        for result in comparisons.values():
            if result.difference is None:
                continue
            message = f"its copy of a weight differs from the model's in {result.difference}"
            if self._relative is None:
                raise Failure(message, node=result.reader.name)
            notes.warnings.append(f"the file is within the tolerance, but {message}")

        exact_count = sum(result.difference is None for result in comparisons.values())
        if exact_count:
            total = len(weights_of(self.facts.flow))
            notes.covered.append(f"{exact_count} of {total} weight matrices, value by value")


def _check_axis_names(model: onnx.ModelProto, runner: Runner, probes: Sequence[Probe]) -> None:
    """Raise Failure if an output's axis has the name of an input's, but not always its size."""
    shapes = {tensor.name: tensor.shape or () for tensor in (*inputs_of(model), *outputs_of(model))}
    for probe in probes:
        sizes: dict[object, int] = {}
        for name, array in zip(runner.input_names, probe.inputs, strict=True):
            sizes.update(zip(shapes[name], array.shape, strict=False))
        for name, array in zip(runner.output_names, probe.outputs, strict=False):
            for label, size in zip(shapes[name], array.shape, strict=False):
                if isinstance(label, str) and size and sizes.get(label, size) not in (0, size):
                    raise Failure(
                        f"for {probe}, output {name!r} has {size} on its axis {label!r}, but an "
                        f"input has {sizes[label]} on an axis of that name"
                    )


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


def _dynamic_axes_in_file(
    model_shape: Sequence[int | None], file_shape: Sequence[int | str | None] | None
) -> dict[int, int | str]:
    """Return, by axis, the size or name that the file gives to the model's dynamic axes."""
    if file_shape is None or len(file_shape) != len(model_shape):
        return {}
    sizes = {}
    for axis, size in enumerate(file_shape):
        if model_shape[axis] is None and size is not None:
            sizes[axis] = size
    return sizes
