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

    `finding` is None if no op or module could be named. `module` is None for a cause outside the
    model. `rank` is None outside a distributed run, and for a fault that is no one rank's. `rows`
    index the first dimension of that rank's batch, and are None if no few rows explain the fault.
    `path` is None if nothing was written, or the file has made way for newer ones.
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
        """Run the stored step on `model`, and return what is found there, or None if it is healthy.

        The model gets its own weights back afterwards. Pass the `scaler` if `forward_backward`
        uses one, and the `optimizer` for a fault in the update of one that is not torch's own.
        """
        return self._stored().replay(Training(model, optimizer, scaler), forward_backward)

    def restore(
        self, model: nn.Module, optimizer: Optimizer | Sequence[Optimizer] | None = None
    ) -> None:
        """Load the stored weights into `model`, and the stored state into `optimizer`."""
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
    """Read an incident that a `FlightRecorder` stored. The file is loaded with `weights_only`."""
    fields = dict(read_file(Path(path))["incident"])
    fields["_description"] = fields.pop("description")
    if finding := fields["finding"]:
        chain = tuple(Link(**link) for link in finding["chain"])
        fields["finding"] = Finding(**{**finding, "chain": chain})
    return Incident(path=Path(path).absolute(), **fields)
