"""`Incident`: what happened, in fields and in a few lines."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from ..._core.stack import Phase
from ..._find_nan.finding import Finding, Link
from ..training import Training
from .stored import StoredStep, read_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure

IncidentKind = Literal["nonfinite", "spike", "drift"]
Recurrence = Literal["repeats", "compiled_only", "transient"]


@dataclass(repr=False)
class Incident:
    """A step that went wrong. Printing it gives the cause and what to do.

    `batch`, `replay`, `restore` and `plot` read the file. They raise `ValueError` if there is none,
    or if the part that they need was left out of it.

    Attributes:
        step: The step's number.
        kind: `"nonfinite"`, `"spike"` or `"drift"`.
        finding: The cause, or `None` if a replay found none. For a spike or a drift, its `op` is
            what grew first: `"input"`, `"output"`, `"gradient"` or `"weight"`.
        module: The module at fault, or `None` outside the model. For a fault in an update, it is
            that of the first ruined weight.
        path: The file. It is `None` if none was written, or it has made way for newer ones.
        phase: `"data"`, `"forward"`, `"backward"`, `"optimizer"` or `"communication"`.
        rank: The rank at fault. It is `None` in one process, and for a fault that is no one rank's.
        rows: Indices into the first dimension of that rank's batch. For bad data, they are the rows
            with NaN or Inf. Otherwise they are up to eight rows, or two for a spike, that each fail
            alone and without which the batch is healthy. It is `None` if there are no such rows, or
            if the batch has a packed sequence or tensors of different lengths.
        recurrence: `"repeats"`, `"compiled_only"` or `"transient"`, or `None` if no replay tells.
    """

    step: int
    kind: IncidentKind
    finding: Finding | None
    module: str | None
    path: Path | None
    phase: Phase
    rank: int | None
    rows: tuple[int, ...] | None
    recurrence: Recurrence | None
    _description: str

    def __repr__(self) -> str:
        if self.path is None:
            return self._description
        return f"{self._description}\nStored in {self.path}"

    def replay(
        self,
        model: nn.Module,
        forward_backward: Callable[[Any], Any],
        *,
        optimizer: Optimizer | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> Finding | None:
        """Run the stored step on `model`, which gets its own weights back afterwards.

        Args:
            model: A model built as the run's was, and not sharded.
            forward_backward: The run's step function, or a mended one.
            optimizer: One built as the run's was. It is needed if it trains weights outside the
                model, and for a fault in the update of an optimizer that is not torch's.
            scaler: The `GradScaler`, if `forward_backward` uses one.

        Returns:
            The cause, or `None` if the step is now healthy.

        Raises:
            ValueError: If the model's weights do not match the stored ones in name, shape and
                dtype, or the fault was in an update that was not kept.

        Warns:
            RuntimeWarning: If a `None` does not cover the whole step, as when the function gives
                `model` no gradient.
        """
        return self._stored().replay(Training(model, optimizer, scaler), forward_backward)

    def restore(
        self, model: nn.Module, optimizer: Optimizer | Sequence[Optimizer] | None = None
    ) -> None:
        """Load the stored weights, buffers and optimizer state, to resume from.

        The file has neither your loader's position nor the state of a scheduler or a scaler.

        Args:
            model: A model built as the run's was, and not sharded.
            optimizer: The optimizer, or all of the run's in their order. `None` loads no state.

        Raises:
            ValueError: If the model or the number of optimizers differs from the run's, or the
                weights were already ruined when they were stored.
        """
        self._stored().restore(Training(model, optimizer))

    @property
    def batch(self) -> Any:
        """The step's batch, on the CPU."""
        return self._stored().batch()

    def plot(self) -> "Figure":
        """Return the picture of the run up to this incident. It needs the `plot` extra."""
        from .plot import plot_history

        return plot_history(*self._stored().history())

    def _stored(self) -> StoredStep:
        if self.path is None:
            raise ValueError(
                f"the incident of step {self.step} has no file: the recorder had no folder, could "
                "not write to it, or has removed the file to make way for newer ones"
            )
        return StoredStep(read_file(self.path))


def incident_fields(incident: Incident) -> dict[str, Any]:
    """Return the incident in plain types, as its file holds it."""
    fields = dataclasses.asdict(incident)
    fields["description"] = fields.pop("_description")
    del fields["path"]
    return fields


def load_incident(path: str | os.PathLike[str]) -> Incident:
    """Read an incident that a `FlightRecorder` stored. The file is loaded with `weights_only`.

    Args:
        path: The `.pt` file. It must stay in place while you use the incident.

    Raises:
        OSError: If there is no such file, or it is a folder.
        ValueError: If the file is damaged, is no incident, or has a later version of the format.
    """
    fields = dict(read_file(Path(path))["incident"])
    fields["_description"] = fields.pop("description")
    if finding := fields["finding"]:
        chain = tuple(Link(**link) for link in finding["chain"])
        fields["finding"] = Finding(**{**finding, "chain": chain})
    return Incident(path=Path(path).absolute(), **fields)
