"""The second half of an export with `precision`: from the float32 file to the reduced one."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import onnx

from ._check.checker import Checker
from ._check.reduced.agreement import Loss
from ._check.reduced.checker import ReducedChecker
from ._check.verdict import Failure
from ._core.log import logger
from ._core.protos import inputs_of
from ._quantize.quantizer import Quantizer
from ._quantize.search import choices
from ._report import Report

# A file in which more of the weights than this could not be reduced is not what was asked for.
_MOST_UNSUPPORTED = 0.25
_MOST_LOSS_WITH_SHARED_SCALE = 0.5


@dataclass(frozen=True, kw_only=True)
class Reduction:
    """Turns the file at `staged` into one of lower precision, with weights in the same place."""

    checker: Checker
    staged: Path
    precision: str
    min_cosine: float | None
    verify: bool

    def run(self, report: Report) -> Report:
        """Return the report on the new file, given that on the float32 one."""
        original = self._set_aside(report)
        model = _read(original)
        judge = ReducedChecker(self.checker, model, self.precision, self.min_cosine)
        names = [tensor.name for tensor in inputs_of(model)]
        quantizer = Quantizer(
            original,
            model,
            self.precision,
            layer_of=self._layer_namer(),
            feeds=[dict(zip(names, probe.inputs, strict=True)) for probe in judge.typical],
            are_real=self.checker.source.samples is not None,
            fingerprint=judge.fingerprint,
        )
        data_name = report.external_data.name if report.external_data else None
        # What the stricter check covered holds for the conversion, and not for the rounding.
        base = dataclasses.replace(
            report,
            precision=self.precision,
            covered=tuple(f"in float32, {text}" for text in report.covered),
            not_covered=tuple(text for text in report.not_covered if "no samples" not in text),
        )
        trials = _Trials(quantizer, judge, self.staged, data_name)

        with quantizer:
            problem = None
            for choice in trials.choices():
                logger.info("converting %d layers to %s", len(choice.layers), self.precision)
                try:
                    checked = trials.check(choice, base) if self.verify else base
                except Failure as failure:
                    problem = f"every layer loses too much: {failure}"
                    continue
                trials.write(choice)
                return self._described(checked, quantizer, choice.layers)

        self._put_back(original, data_name)
        is_int8_already = problem is None and quantizer.integer_weight_count
        if is_int8_already and self.precision == "int8":
            report = judge.with_figures(self.staged, model, report) if self.verify else report
            return self._described(dataclasses.replace(report, precision="int8"), quantizer, ())
        if is_int8_already:
            problem = "the model's weights are integers already, and stay so"
        problem = problem or f"no layer has weights that {self.precision} can take"
        return dataclasses.replace(
            report,
            float_layers=(*quantizer.layers, *quantizer.out_of_range),
            warnings=(*report.warnings, f"the file is not in {self.precision}, as {problem}"),
        )

    def _described(self, report: Report, quantizer: Quantizer, reduced: Sequence[str]) -> Report:
        kept = [layer for layer in quantizer.layers if layer not in reduced]
        warnings = report.warnings
        if quantizer.unsupported_share > _MOST_UNSUPPORTED:
            warnings += (
                f"{quantizer.unsupported_share:.0%} of the weights stay in float32, in ops for "
                f"which onnxruntime has no {self.precision} kernel",
            )
        return dataclasses.replace(
            report, float_layers=(*kept, *quantizer.out_of_range), warnings=warnings
        )

    def _set_aside(self, report: Report) -> Path:
        """Move the float32 file to a folder of its own, where it keeps the name of its weights."""
        folder = self.staged.with_name(f"{self.staged.name}.float32")
        folder.mkdir()
        if report.external_data:
            self.staged.with_name(report.external_data.name).rename(
                folder / report.external_data.name
            )
        return self.staged.rename(folder / self.staged.name)

    def _put_back(self, original: Path, data_name: str | None) -> None:
        original.replace(self.staged)
        if data_name:
            original.with_name(data_name).replace(self.staged.with_name(data_name))

    def _layer_namer(self) -> Callable[[onnx.NodeProto], str]:
        """A layer goes by its name, or by its path if it shares that, as each "query" does."""
        trace = self.checker.trace
        counts = collections.Counter(layer.name for layer in self.checker.source.layers)

        def layer_of(node: onnx.NodeProto) -> str:
            # A convolution that tf2onnx merged with its normalization keeps only its kernel's name.
            names = [node.name, *node.input[1:2], *node.output]
            layer = next((each for each in map(trace.layer_of, names) if each is not None), None)
            if layer is None:
                return node.name
            return str(layer.path if counts[layer.name] > 1 else layer.name)

        return layer_of


class _Choice(NamedTuple):
    """One way to reduce a file, in the arguments of `Quantizer.write`."""

    layers: tuple[str, ...]
    all_by_row: bool


@dataclass
class _Trials:
    """Writes one candidate after another to `path`, and judges it."""

    quantizer: Quantizer
    judge: ReducedChecker
    path: Path
    data_name: str | None
    _losses: dict[_Choice, Loss] = field(default_factory=dict)

    def choices(self) -> Iterator[_Choice]:
        """Yield candidates, from the fastest file to the most precise."""
        layers = tuple(self.quantizer.layers)
        has_8_bit_kernels = self.judge.precision == "int8"
        # Trained transformers have a few huge values in a few tokens. A scale for each token
        # costs less time than a layer in float does, and mostly spares the search.
        if has_8_bit_kernels and layers:
            yield _Choice(layers, all_by_row=False)

        def choice(group: Sequence[str]) -> _Choice:
            return _Choice(tuple(group), all_by_row=has_8_bit_kernels)

        def loss_of(group: Sequence[str]) -> float:
            """Flipped rows would mislead the search, so they count as a factor on the error."""
            own, whole = self._loss(choice(group)), self._loss(choice(layers))
            if not 0 < whole.smooth_share < math.inf:
                return own.share
            return own.smooth_share * whole.share / whole.smooth_share

        yield from map(choice, choices(layers, loss_of))

    def write(self, choice: _Choice) -> None:
        self.quantizer.write(choice.layers, self.path, self.data_name, all_by_row=choice.all_by_row)

    def check(self, choice: _Choice, report: Report) -> Report:
        """Raise Failure, if possible before the slow check, which runs the model on all samples."""
        loss = self._loss(choice)
        # With one scale for a whole batch, the error grows with the batch, so that needs a margin.
        has_shared_scale = self.judge.precision == "int8" and not choice.all_by_row
        if loss.share > (_MOST_LOSS_WITH_SHARED_SCALE if has_shared_scale else 1):
            raise Failure(loss.problem)
        self.write(choice)
        return self.judge.check(self.path, _read(self.path), report)

    def _loss(self, choice: _Choice) -> Loss:
        if choice not in self._losses:
            self.write(choice)
            self._losses[choice] = loss = self.judge.loss(self.path, _read(self.path))
            count, first = len(choice.layers), choice.layers[0]
            text = "%d layers, of which the first is %r, lose %.0f%% of what is allowed"
            logger.info(text, count, first, 100 * loss.share)
        return self._losses[choice]


def _read(path: Path) -> onnx.ModelProto:
    return onnx.load(path, format="protobuf", load_external_data=False)
