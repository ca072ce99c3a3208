"""What `StopOnNaN` found."""

from dataclasses import dataclass
from typing import Any, Literal

Stage = Literal["weights", "input", "forward", "loss", "backward", "update", "optimizer", "unknown"]

_ROWS_SHOWN = 10
_WHAT_HAPPENED = {
    "weights": "The weights of layer {layer!r} were non-finite before the step.",
    "input": "The input was non-finite, and layer {layer!r} was the first to pass that on.",
    "forward": "Layer {layer!r} made a non-finite output from finite input.",
    "loss": "Every layer's output was finite, but the loss or its gradient was not.",
    "backward": "The loss was finite, but the gradient turned non-finite in layer {layer!r}.",
    "update": "The step made the weights of layer {layer!r} non-finite, from finite gradients.",
    "optimizer": "The weights were finite, but the optimizer's state was not.",
    "unknown": "The cause was not found.",
}


@dataclass(frozen=True)
class NaNReport:
    """The step at which `StopOnNaN` stopped. `print` gives it in words."""

    epoch: int | None
    """The epoch, from 0."""
    batch: int
    """The step's position in its epoch, from 0."""
    step: int
    """Its position in the whole `fit`, from 0."""
    stage: Stage
    """Where the first NaN or infinity appeared, and so what `layer` means.

    - `"weights"`: in a weight of that layer, before the step.
    - `"input"`: in the batch, or in an operation between layers; that layer first passed it on.
    - `"forward"`: in that layer's output.
    - `"loss"`: in a label, a sample weight, the loss or its gradient.
    - `"backward"`: in the gradient that the layer passed back.
    - `"update"`: in a weight of that layer, after the step.
    - `"optimizer"`: in a variable of the optimizer, before or after the step; `note` names it.
    - `"unknown"`: nowhere that was seen; `note` says why.

    An infinity that a later layer removes, as a softmax does a mask of `-inf`, is not blamed.
    """
    layer: str | None
    """The first bad layer, as a path such as "encoder/dense"; None if the stage has none."""
    rows: list[Any] | None
    """The examples at fault, or all in the batch if none stands out; None without `numbered`."""
    batch_rows: list[Any] | None
    """All the examples in the batch; None without `numbered`."""
    note: str = ""
    """Anything more that is known."""

    def __str__(self) -> str:
        lines = [
            f"StopOnNaN stopped at step {self.step} (epoch {self.epoch}, batch {self.batch}), and "
            "kept the weights from before it.",
            f"{_WHAT_HAPPENED[self.stage].format(layer=self.layer)} {self.note}".strip(),
        ]
        if self.rows is None:
            lines.append("To see which examples it had, pass numbered(x) to fit.")
        else:
            shown = ", ".join(map(repr, self.rows[:_ROWS_SHOWN]))
            if len(self.rows) > _ROWS_SHOWN:
                shown += f" and {len(self.rows) - _ROWS_SHOWN} more"
            title = "Rows of the batch" if self.rows == self.batch_rows else "Rows at fault"
            lines.append(f"{title}: {shown}")
        return "\n".join(lines)
