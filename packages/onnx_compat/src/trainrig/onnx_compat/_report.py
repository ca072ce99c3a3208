"""What `export` and `verify` return."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class TensorInfo(NamedTuple):
    """An input or output of an ONNX file.

    Attributes:
        name: What the file calls it.
        dtype: NumPy's name for its type, or `"string"`.
        shape: For each axis its size, its name if it is dynamic, or None if it has neither. In
            another exporter's file, the whole shape may be None.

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
    """One state of a stateful RNN. Feed zeros first, and then the last run's output.

    Attributes:
        input: The name of the file's input that takes the state.
        output: The name of the output that gives the next one.
    """

    input: str
    output: str


@dataclass(frozen=True, kw_only=True)
class Report:
    """What was written, and how it was checked. `print(report)` gives a short summary."""

    path: Path
    """The ONNX file."""
    opset: int
    """The version of ONNX's operators that it uses."""
    inputs: tuple[TensorInfo, ...]
    """Its inputs, in their order."""
    outputs: tuple[TensorInfo, ...]
    """Its outputs, in their order."""
    state: tuple[State, ...] = ()
    """The last inputs and outputs, in pairs, if they carry the state of stateful RNNs."""
    verified: bool = False
    """Whether it was checked, and so passed. `not_covered` says where the check ended."""
    max_error: float | None = None
    """The largest absolute difference from the model, over all outputs and all runs on ordinary
    values."""
    checked_shapes: tuple[tuple[tuple[int, ...], ...], ...] = ()
    """For each batch that was checked, the shape of each input."""
    covered: tuple[str, ...] = ()
    """What the check went through, in words."""
    not_covered: tuple[str, ...] = ()
    """What it could not try, or could not judge."""
    precision: str | None = None
    """Either "float16", "int8" or "int4", or None if the file computes as the model does."""
    cosine: float | None = None
    """With a precision, the cosine between the file's and the model's, in the worst output."""
    top1_agreement: float | None = None
    """With a precision, the share of rows with the model's best class, in the worst output."""
    float_layers: tuple[str, ...] = ()
    """The layers that lost too much and stayed in float: by name, or by path if names repeat."""
    external_data: Path | None = None
    """The file that holds the weights, if they are not inside the ONNX file."""
    skipped_optimizers: tuple[str, ...] = ()
    """The optimizer passes that were left out because they broke this graph."""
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
