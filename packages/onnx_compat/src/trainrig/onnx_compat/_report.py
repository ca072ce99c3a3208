"""What `export` and `verify` return."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class TensorInfo(NamedTuple):
    """An input or output of an ONNX file.

    A dynamic axis is a name, or None if it has none. `shape` is None if even the rank is unknown.

    >>> print(TensorInfo("image", "float32", ("batch", None, 3)))
    image: float32[batch, ?, 3]
    """

    name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.name}: {self.dtype}[...]"
        axes = ["?" if size is None else str(size) for size in self.shape]
        return f"{self.name}: {self.dtype}[{', '.join(axes)}]"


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
    """The file that holds the weights, if they are not inside the ONNX file."""
    skipped_optimizers: tuple[str, ...] = ()
    """The optimizer passes of tf2onnx that were left out because they broke this graph."""
    warnings: tuple[str, ...] = ()
    """The caveats, each of which was also issued as an ExportWarning."""

    def __str__(self) -> str:
        verdict = "not verified"
        if self.verified:
            runs = len(self.checked_shapes)
            verdict = f"verified on {runs} inputs, largest error {self.max_error:.1e}"

        lines = [f"{self.path}: opset {self.opset}, {verdict}"]
        for tensor in self.inputs:
            lines.append(f"  input   {tensor}")
        for tensor in self.outputs:
            lines.append(f"  output  {tensor}")
        if self.external_data:
            lines.append(f"  weights {self.external_data}")
        for text in self.warnings:
            lines.append(f"  warning {text}")
        return "\n".join(lines)
