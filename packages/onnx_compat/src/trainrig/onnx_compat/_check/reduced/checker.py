"""Checks a file of reduced precision against the model."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx

from ..._core.protos import all_nodes
from ..._report import Report
from ..checker import Checker
from ..probing.inputs import has_scaled_pixels
from ..probing.probe import Kind, Notes, Probe
from ..probing.samples import spread_batches
from ..probing.sweep import Sweep
from ..tolerance import same_result, tolerance_for
from ..verdict import Failure, Runner, run_or_fail
from ..weights import compare_weights, weights_of
from . import batchmates
from .agreement import BARS, Agreement, Bar, Loss, worst_of
from .columns import FEWEST_VALUES
from .fingerprint import check_fingerprint, fingerprint_of
from .streams import Streams

# Inputs at other sizes, and random keys, only have to show that nothing is broken there.
_INVENTED_SLACK = 20
_GENERATED_ROWS = 32
_ROUNDING = tolerance_for({"float32"}, None)


class ReducedChecker:
    """Shares the probes of a Checker. `model` is any file for that model, without its weights."""

    def __init__(
        self, checker: Checker, model: onnx.ModelProto, precision: str, min_cosine: float | None
    ) -> None:
        self.precision = precision
        self.bar: Bar = BARS[precision]
        if min_cosine is not None:
            self.bar = self.bar.with_cosine(min_cosine)
        self.fingerprint = fingerprint_of(checker.trace)
        self._checker = checker
        self._probes = probes = checker.probes(model)
        self._streams = Streams(probes)

        usual = [probe for probe in probes.kept if probe.kind in (Kind.ORDINARY, Kind.RESIZED)]
        self._invented = [probe for probe in usual[1:] if probe.is_finite]
        if probes.source.samples is None:
            typical = [probes.first, *probes.further_values(_GENERATED_ROWS)]
        else:
            batches = spread_batches(probes.source.samples, probes.axes)
            runs = ((inputs, probes.run(inputs)) for inputs in batches)
            typical = [Probe(*run) for run in runs if run[1] is not None]
        self.typical = typical or [probes.first]
        """A few probes that stand for the inputs that the file will get."""
        if not any(map(_has_a_result, self.typical)):
            inputs = "generated inputs" if probes.source.samples is None else "sample_inputs"
            raise ValueError(
                f"the model gives only NaN or infinity, or nothing, on {inputs}, so a file in "
                f"{precision} cannot be judged; pass sample_inputs without missing values"
            )

    def loss(self, path: Path, model: onnx.ModelProto) -> Loss:
        """Return a file's loss on the typical probes, which takes no run of the model."""
        try:
            with self._checker.running(path, model) as runner:
                loss = self._agreement(runner, self.typical, in_detail=True).worst(self.bar)
                return worst_of([loss, self._streams.loss(runner, self.bar)])
        except Failure as failure:
            return Loss(math.inf, str(failure), math.inf)

    def with_figures(self, path: Path, model: onnx.ModelProto, report: Report) -> Report:
        """Add the two figures to the report on a file that has passed the stricter check."""
        with self._checker.running(path, model) as runner:
            agreement = self._agreement(runner, self.typical, in_detail=True)
        return dataclasses.replace(report, cosine=agreement.cosine, top1_agreement=agreement.top1)

    def check(self, path: Path, model: onnx.ModelProto, report: Report) -> Report:
        """Fill in the report on a file, or raise Failure."""
        notes = Notes()
        shapes: list[tuple[tuple[int, ...], ...]] = []
        with self._checker.running(path, model) as runner:
            comparisons = compare_weights(self._checker.facts.flow, path, is_rounded=True)
            copied = {weight for weight, each in comparisons.items() if each.difference is None}
            sweep = self._probes.sweep.with_exact(copied)

            def counted(probes: Iterable[Probe]) -> Iterator[Probe]:
                for probe in probes:
                    shapes.append(probe.shapes)
                    sweep.count(probe)
                    yield probe

            agreement = self._agreement(runner, counted(self._judged(notes)), in_detail=True)
            self._require(agreement.worst(self.bar))
            for result in comparisons.values():
                if result.difference is not None:
                    raise Failure(
                        f"its copy of a weight differs from the model's, by more than rounding to "
                        f"{self.precision} explains, in {result.difference}; if the model has "
                        "changed since, export it again",
                        node=result.reader.name,
                    )
            check_fingerprint(model, self.fingerprint, notes)
            self._require(self._streams.loss(runner, self.bar))
            for probes in (self._invented, self._probes.swept(sweep)):
                invented = self._agreement(runner, counted(probes), in_detail=False)
                self._require(invented.worst(self.bar), slack=_INVENTED_SLACK)

            _note_columns(agreement, notes)
            self._note_weights(len(copied), sweep, notes)
            self._streams.add_notes(notes)
            batchmates.add_notes(self._probes, runner, self.typical[-1], self.bar, notes)
        self._note_limits(model, notes)

        return dataclasses.replace(
            report,
            verified=True,
            precision=self.precision,
            cosine=agreement.cosine,
            top1_agreement=agreement.top1,
            max_error=agreement.max_error,
            checked_shapes=tuple(shapes),
            covered=(*report.covered, *self._labelled(notes.covered)),
            not_covered=(*report.not_covered, *self._labelled(notes.not_covered)),
            warnings=tuple(dict.fromkeys([*report.warnings, *notes.warnings])),
        )

    def _judged(self, notes: Notes) -> Iterable[Probe]:
        """Return the probes on which the file has to reach the bar."""
        if self._probes.source.samples is not None:
            if not _have_several_results(self.typical):
                notes.gap(
                    "varied real inputs, as every sample gives the model the same result; pass "
                    "more of them, without missing values",
                    warn=self.precision != "float16",
                )
            return itertools.chain([self._probes.first], self._probes.later_samples(notes))
        if self.precision == "float16":
            notes.gap("real inputs, whose values may overflow; pass sample_inputs", warn=False)
        else:
            notes.gap(
                "real inputs. The figures are for generated ones, and on real features of unequal "
                f"scales an {self.precision} file can be far off, even constant; "
                "pass sample_inputs",
                warn=True,
            )
        return self.typical

    def _agreement(self, runner: Runner, probes: Iterable[Probe], *, in_detail: bool) -> Agreement:
        names = self._checker.trace.output_names
        without_state = names[: len(names) - len(self._probes.source.state)]
        paths = zip(names, self._checker.facts.paths, strict=True)
        features = [name for name, path in paths if not path.ends_in_scores]
        agreement = Agreement(names, without_state if in_detail else (), features)
        for probe in probes:
            actual = run_or_fail(runner, probe, probe.inputs, self._probes.seconds(probe))
            agreement.add(probe.outputs, actual)
        return agreement

    def _require(self, loss: Loss, slack: float = 1) -> None:
        if loss.share > slack:
            raise Failure(f"at {self.precision}, {loss.problem}")

    def _note_weights(self, copy_count: int, sweep: Sweep, notes: Notes) -> None:
        total = len(weights_of(self._checker.facts.flow))
        if copy_count:
            notes.covered.append(f"{copy_count} of {total} weight matrices, to within rounding")
        if copy_count < total:
            notes.gap(
                f"what the inputs do not reach of {total - copy_count} weight matrices, which the "
                "file holds in another form",
                warn=False,
            )
        sweep.add_notes(notes)

    def _note_limits(self, model: onnx.ModelProto, notes: Notes) -> None:
        notes.covered.append("inputs of other sizes, for gross faults only")
        notes.gap("the results for empty, extreme and NaN inputs", warn=False)
        if self.precision == "float16":
            notes.gap("kernels that compute in float16, of which a CPU has few", warn=False)
        if any(node.op_type == "DequantizeLinear" for node in all_nodes(model)):
            what = "values outside the range that the file was calibrated on, which it clips"
            notes.gap(what, warn=False)
            if has_scaled_pixels(self._probes.source):
                notes.gap(
                    "pixels up to 255. The model rescales its input itself, but no sample is over "
                    "1, so the file clips real images; pass the samples unscaled",
                    warn=True,
                )

    def _labelled(self, lines: Iterable[str]) -> list[str]:
        """Tell these lines from those about the float32 file, which an export's report has too."""
        return [f"in {self.precision}, {line}" for line in dict.fromkeys(lines)]


def _has_a_result(probe: Probe) -> bool:
    """Tell whether any output holds a value that rounding could change."""
    for output in probe.outputs:
        if np.isfinite(output).any() if output.dtype.kind == "f" else output.size:
            return True
    return False


def _have_several_results(probes: Sequence[Probe]) -> bool:
    """Tell whether any output differs between two rows, by more than a kernel's rounding."""
    for batches in zip(*(probe.outputs for probe in probes), strict=True):
        rows = [np.asarray(row) for batch in batches for row in np.atleast_1d(batch)]
        if len(rows) == 1 and rows[0].ndim > 1:  # One long sequence may well be enough.
            rows = list(rows[0])
        if not all(same_result(rows[0], row, _ROUNDING) for row in rows):
            return True
    return False


def _note_columns(agreement: Agreement, notes: Notes) -> None:
    for name, judged, others in agreement.column_counts():
        if judged:
            notes.covered.append(f"{judged} columns of {name!r}, each on its own scale")
        if others:
            notes.gap(
                f"{others} columns of {name!r} on their own scale, as each had fewer than "
                f"{FEWEST_VALUES} nonzero values; pass more samples",
                warn=False,
            )
