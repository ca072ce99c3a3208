"""The public class."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from .incidents.folder import Folder
from .incidents.incident import Incident
from .options import OnFault, Options
from .reporter import Log
from .session import Session
from .trainers.connect import connect

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Batch = TypeVar("Batch")
Loss = TypeVar("Loss")

_DEFAULT_MAX_BYTES = 20 * 10**9


class FlightRecorder:
    """Catches a bad step before its update, names the cause, and stores the step in `folder`.

    A step with NaN or Inf raises `NonFiniteError`, or with `on_fault="skip"` loses its update. A
    spike or a drift is only recorded. Pass the `GradScaler`, if there is one, as `scaler`.
    `snapshot_every` keeps a copy of the weights in host memory every so many updates. `max_bytes`
    limits what this recorder's files take in all. In a distributed run, every rank of `group`
    needs a recorder.

    >>> model = nn.Linear(2, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), 0.1)
    >>> def forward_backward(batch):
    ...     loss = model(batch).square().mean()
    ...     loss.backward()
    ...     return loss
    >>> recorder = FlightRecorder(model, optimizer, folder=None, on_fault="skip")
    >>> for batch in torch.ones(3, 2), torch.tensor([[1, 1], [1, torch.nan], [1, 1]]):
    ...     loss = recorder.run(forward_backward, batch)
    ...     optimizer.step()
    ...     optimizer.zero_grad()
    >>> [(incident.step, incident.phase, incident.rows) for incident in recorder.incidents]
    [(1, 'data', (1,))]
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        folder: str | os.PathLike[str] | None = "incidents",
        *,
        scaler: torch.amp.GradScaler | None = None,
        on_fault: OnFault = "raise",
        snapshot_every: int | None = None,
        max_bytes: int = _DEFAULT_MAX_BYTES,
        group: Any = None,
    ) -> None:
        self._open(folder, max_bytes, Options(on_fault, snapshot_every, group))
        self._session.attach(model, optimizer, scaler)

    @classmethod
    def for_trainer(
        cls,
        trainer: Any,
        folder: str | os.PathLike[str] | None = "incidents",
        *,
        on_fault: OnFault = "raise",
        snapshot_every: int | None = None,
        max_bytes: int = _DEFAULT_MAX_BYTES,
    ) -> Self:
        """Attach a recorder to a `Trainer` of Hugging Face or Lightning, before it trains.

        The model, optimizer and scaler are the trainer's, and steps have its `global_step`.
        """
        recorder = cls.__new__(cls)
        recorder._open(folder, max_bytes, Options(on_fault, snapshot_every, None))  # noqa: SLF001
        connect(trainer, recorder._session)  # noqa: SLF001
        recorder._has_trainer = True  # noqa: SLF001
        return recorder

    def _open(
        self, folder: str | os.PathLike[str] | None, max_bytes: int, options: Options
    ) -> None:
        if not max_bytes > 0:
            raise ValueError(f"expected max_bytes over 0, got {max_bytes}; folder=None stores none")
        log = Log(None if folder is None else Folder(folder, int(max_bytes)))
        self._session = Session(log, options)
        self._has_trainer = False

    def run(self, forward_backward: Callable[[Batch], Loss], batch: Batch) -> Loss:
        """Return `forward_backward(batch)`, once its loss and gradients have been checked.

        The function computes the loss, runs backward and returns the loss; the update comes after
        `run`. On a fault it is called again, so it must take its data from `batch` alone.
        """
        monitor = self._session.monitor
        if self._has_trainer:
            raise TypeError("this recorder belongs to a trainer, which runs the steps itself")
        if self._session.is_closed or monitor is None:
            raise RuntimeError("this recorder is closed; make a new one")
        if not callable(forward_backward):
            raise TypeError(
                f"expected a function of (batch), got a {type(forward_backward).__name__}; pass "
                "the function itself, and not its result"
            )
        loss: Loss = monitor.run(forward_backward, batch, self.step)
        return loss

    @property
    def step(self) -> int:
        """The number that the next step gets. Set it when you resume a run."""
        return self._session.log.next_step

    @step.setter
    def step(self, step: int) -> None:
        self._session.log.next_step = step

    @property
    def incidents(self) -> list[Incident]:
        """All incidents so far, the oldest first."""
        return list(self._session.log.incidents)

    @property
    def history(self) -> list[dict[str, Any]]:
        """A dict with `step`, `steps`, `loss` and `grad_norm` for each of the last 10,000 steps.

        Earlier steps come first, in spans of `steps` steps that keep their worst values.
        """
        return self._session.log.history.records()

    def plot(self) -> "Figure":
        """Return the history as a picture, with the incidents marked. It needs the `plot` extra."""
        from .incidents.plot import plot_history

        return plot_history(self.history, self._session.log.marks())

    def check(self) -> None:
        """Check what the latest updates did to the weights, as before saving a checkpoint."""
        self._session.check()

    def restore_snapshot(self) -> int:
        """Go back to the last snapshot, and return the step whose update it comes just before."""
        monitor = self._session.monitor
        step = monitor.updates.restore_snapshot() if monitor else None
        if step is None:
            raise RuntimeError("there is no snapshot; it takes snapshot_every= and a sound update")
        return step

    def close(self) -> None:
        """Do a last `check()`, and take the hooks off. The incidents and the history stay."""
        self._close(check=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        # After an error, the other ranks may not come to join in a check.
        self._close(check=kind is None)

    def _close(self, *, check: bool) -> None:
        was_closed, self._session.is_closed = self._session.is_closed, True
        self._session.detach()
        if check and not was_closed:
            self._session.check()
