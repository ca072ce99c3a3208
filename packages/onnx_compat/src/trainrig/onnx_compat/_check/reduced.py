"""Checks a file of reduced precision against the model."""

import dataclasses
import itertools
import math
from collections.abc import Iterable
from pathlib import Path

import onnx

from .._report import Report
from .agreement import BARS, Agreement, Bar
from .checker import Checker
from .probing.probe import Kind, Notes, Probe
from .probing.samples import spread_batches
from .session import Rejected
from .state import chunks
from .verdict import Failure, Runner, rejection

# Beside real samples, invented inputs only have to show that nothing is broken at their sizes.
_INVENTED_SLACK = 20


class ReducedChecker:
    """Shares the probes of a Checker. `model` is any file for that model, without its weights."""

    def __init__(
        self, checker: Checker, model: onnx.ModelProto, precision: str, min_cosine: float | None
    ) -> None:
        self.precision = precision
        self.bar: Bar = BARS[precision]
        if min_cosine is not None:
            self.bar = self.bar._replace(cosine=min_cosine)
        self._checker = checker
        self._probes = probes = checker.probes(model)

        kinds = (Kind.ORDINARY, Kind.RESIZED)
        usual = [probe for probe in probes.kept if probe.kind in kinds and probe.is_finite]
        self.typical = usual
        """A few probes that stand for the inputs that the file will get."""
        self._invented: list[Probe] = []
        if probes.source.samples is not None:
            self._invented = [probe for probe in usual if probe is not probes.first]
            batches = spread_batches(probes.source.samples, probes.axes)
            runs = ((inputs, probes.run(inputs)) for inputs in batches)
            self.typical = [Probe(*run) for run in runs if run[1] is not None] or [probes.first]
        self.typical = self.typical or [probes.first]

    def loss(self, path: Path, model: onnx.ModelProto) -> float:
        """Return a file's loss on the typical probes. Up to 1 passes."""
        try:
            with self._checker.running(path, model) as runner:
                return self._agreement(runner, self.typical, []).worst(self.bar)[0]
        except Failure:
            return math.inf

    def check(self, path: Path, model: onnx.ModelProto, report: Report) -> Report:
        """Fill in the report on a file, or raise Failure."""
        notes = Notes()
        shapes: list[tuple[tuple[int, ...], ...]] = []
        judged: Iterable[Probe] = self.typical
        if self._probes.source.samples is not None:
            judged = itertools.chain([self._probes.first], self._probes.later_samples(notes))
        else:
            notes.gap(
                "real inputs, on which the agreement may be lower; pass sample_inputs", warn=False
            )

        with self._checker.running(path, model) as runner:
            agreement = self._agreement(runner, judged, shapes)
            invented = self._agreement(runner, self._invented, shapes)
            for probe, results in chunks(self._probes, runner, notes):
                invented.add(probe.outputs, results)
        for own, slack in ((agreement, 1), (invented, _INVENTED_SLACK)):
            loss, problem = own.worst(self.bar)
            if loss > slack:
                raise Failure(f"at {self.precision}, {problem}")

        notes.covered.append(f"ordinary inputs of {len(set(shapes))} shapes at {self.precision}")
        gaps = [
            "empty, extreme and NaN inputs",
            "weights and table rows that these inputs do not reach",
            "output columns that are far smaller than others",
        ]
        for gap in gaps:
            notes.gap(f"{gap} at {self.precision}", warn=False)
        if self.precision == "float16":
            notes.gap("kernels that compute in float16, of which a CPU has few", warn=False)
        return dataclasses.replace(
            report,
            verified=True,
            precision=self.precision,
            cosine=agreement.cosine,
            top1_agreement=agreement.top1,
            max_error=agreement.max_error,
            checked_shapes=tuple(shapes),
            covered=tuple(dict.fromkeys([*report.covered, *notes.covered])),
            not_covered=tuple(dict.fromkeys([*report.not_covered, *notes.not_covered])),
            warnings=tuple(dict.fromkeys([*report.warnings, *notes.warnings])),
        )

    def _agreement(
        self, runner: Runner, probes: Iterable[Probe], shapes: list[tuple[tuple[int, ...], ...]]
    ) -> Agreement:
        """Run the file on some probes, and add their shapes to `shapes`."""
        agreement = Agreement(self._checker.trace.output_names)
        for probe in probes:
            try:
                agreement.add(probe.outputs, runner.run(probe.inputs, self._probes.seconds(probe)))
            except Rejected as error:
                raise rejection(f"onnxruntime fails on {probe}", error, runner.model) from error
            shapes.append(probe.shapes)
        return agreement
