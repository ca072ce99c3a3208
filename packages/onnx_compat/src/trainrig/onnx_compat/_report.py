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


class State(NamedTuple):
    """The names of one state of a stateful RNN. Feed zeros first, then the last run's output."""

    input: str
    output: str


@dataclass(frozen=True, kw_only=True)
class Report:
    """What was written, and how it was checked. `print(report)` gives a short summary."""

    path: Path
    opset: int
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    state: tuple[State, ...] = ()
    """The last inputs and outputs, in pairs, if they carry the state of stateful RNNs."""
    verified: bool = False
    max_error: float | None = None
    """The largest absolute difference from the model, over all outputs and all runs on ordinary
    values."""
    checked_shapes: tuple[tuple[tuple[int, ...], ...], ...] = ()
    """For each run, the shape of each input."""
    covered: tuple[str, ...] = ()
    """What the check went through, in words."""
    not_covered: tuple[str, ...] = ()
    """What it could not try, or could not judge."""
    precision: str | None = None
    """Either "float16", "int8" or "int4", or None if the file computes as the model does."""
    cosine: float | None = None
    """With a precision, the cosine between the file's output and the model's; the lowest one."""
    top1_agreement: float | None = None
    """With a precision, the share of rows whose largest value is in the same place; the lowest."""
    float_layers: tuple[str, ...] = ()
    """The layers that stayed in float, since they lost too much at that precision."""
    external_data: Path | None = None
    """The file that holds the weights, if they are not inside the ONNX file."""
    skipped_optimizers: tuple[str, ...] = ()
    """The optimizer passes of tf2onnx that were left out because they broke this graph."""
    warnings: tuple[str, ...] = ()
    """The caveats, each of which was also issued as an ExportWarning."""

    def __str__(self) -> str:
        verdict = "not verified"
        if self.verified:
            firsts = [shapes[0] if shapes else () for shapes in self.checked_shapes]
            rows = sum(shape[0] if shape else 1 for shape in firsts)
            extent = f"{rows} rows in {len(firsts)} batches"
            verdict = f"verified on {extent}, largest error {self.max_error:.1e}"

        lines = [f"{self.path}: opset {self.opset}, {verdict}"]
        for tensor in self.inputs:
            lines.append(f"  input   {tensor}")
        for tensor in self.outputs:
            lines.append(f"  output  {tensor}")
        for state in self.state:
            lines.append(f"  state   {state.output} goes back into {state.input}")
        if self.precision:
            lines.append(f"  {self.precision:8}{self._agreement_text()}")
        if self.float_layers:
            lines.append(f"  float   {', '.join(self.float_layers)}")
        if self.external_data:
            lines.append(f"  weights {self.external_data}")
        for text in self.covered:
            lines.append(f"  covered {text}")
        for text in self.not_covered:
            lines.append(f"  not covered: {text}")
        for text in self.warnings:
            lines.append(f"  warning {text}")
        return "\n".join(lines)

    def _agreement_text(self) -> str:
        figures = []
        if self.cosine is not None:
            figures.append(f"cosine {self.cosine:.5f}")
        if self.top1_agreement is not None:
            figures.append(f"top-1 agreement {self.top1_agreement:.1%}")
        return ", ".join(figures) or "not judged"
