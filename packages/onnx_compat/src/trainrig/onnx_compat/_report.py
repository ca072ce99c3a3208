"""What `export` and `verify` return."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class TensorInfo(NamedTuple):
    """An input or output of an ONNX file. A dynamic axis is a name, or None if it has none."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None

    def __str__(self) -> str:
        axes = ["..."] if self.shape is None else ["?" if n is None else n for n in self.shape]
        return f"{self.name}: {self.dtype}[{', '.join(map(str, axes))}]"


@dataclass(frozen=True, kw_only=True)
class Report:
    """What was written, and how it was checked. `print(report)` gives a short summary."""

    path: Path
    opset: int
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    verified: bool = False
    max_error: float | None = None
    """The largest absolute difference from the model, over all outputs and runs."""
    checked_shapes: tuple[tuple[tuple[int, ...], ...], ...] = ()
    """For each run, the shape of each input."""
    external_data: Path | None = None
    skipped_optimizers: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def __str__(self) -> str:
        verdict = "not verified"
        if self.verified:
            runs = len(self.checked_shapes)
            verdict = f"verified on {runs} inputs, largest error {self.max_error:.1e}"
        lines = [f"{self.path}: opset {self.opset}, {verdict}"]
        lines += [f"  input   {tensor}" for tensor in self.inputs]
        lines += [f"  output  {tensor}" for tensor in self.outputs]
        lines += [f"  weights {self.external_data}"] if self.external_data else []
        lines += [f"  warning {text}" for text in self.warnings]
        return "\n".join(lines)
