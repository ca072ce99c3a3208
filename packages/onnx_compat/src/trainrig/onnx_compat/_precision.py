"""The second half of an export with `precision`: from the float32 file to the reduced one."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from ._check.checker import Checker
from ._check.reduced import ReducedChecker
from ._check.verdict import Failure
from ._core.log import logger
from ._core.protos import inputs_of
from ._quantize.quantizer import Quantizer
from ._quantize.search import choices
from ._report import Report

# A file in which more of the weights than this could not be reduced is not what was asked for.
_MOST_UNSUPPORTED = 0.25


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
        )
        data_name = report.external_data.name if report.external_data else None
        # What the stricter check covered holds for the conversion, and not for the rounding.
        base = dataclasses.replace(
            report,
            precision=self.precision,
            covered=tuple(f"in float32, {text}" for text in report.covered),
            not_covered=tuple(text for text in report.not_covered if "no samples" not in text),
        )

        def loss_of(layers: Sequence[str]) -> float:
            quantizer.write(layers, self.staged, data_name)
            loss = judge.loss(self.staged, _read(self.staged))
            logger.info(
                "%d layers from %s on lose %.0f%% of what is allowed",
                len(layers),
                layers[0],
                100 * loss,
            )
            return loss

        with quantizer:
            problem = f"no layer has weights that {self.precision} can take"
            for layers in choices(quantizer.layers, loss_of):
                logger.info("converting %d layers to %s", len(layers), self.precision)
                quantizer.write(layers, self.staged, data_name)
                try:
                    checked = (
                        judge.check(self.staged, _read(self.staged), base) if self.verify else base
                    )
                except Failure as failure:
                    problem = f"every layer loses too much: {failure}"
                    continue
                return self._described(checked, quantizer, layers)

        self._put_back(original, data_name)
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

    def _layer_namer(self) -> Callable[[str], str]:
        """A layer goes by its name, or by its path if it shares that, as each "query" does."""
        trace = self.checker.trace
        counts = collections.Counter(layer.name for layer in self.checker.source.layers)

        def layer_of(node: str) -> str:
            layer = trace.layer_of(node)
            if layer is None:
                return node
            return str(layer.path if counts[layer.name] > 1 else layer.name)

        return layer_of


def _read(path: Path) -> onnx.ModelProto:
    return onnx.load(path, format="protobuf", load_external_data=False)
