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
    """Catches a bad step before its update, names the cause, and stores the step for replay.

    A step with NaN or Inf raises or is skipped. A spike in the gradient norm, or a drift towards
    overflow, is only recorded. An incident that raises no error is logged as a warning, to the
    logger `trainrig.hooks`. A `with` block ends with `close()`.

    Args:
        model: The model as the loop calls it, which may be compiled or distributed.
        optimizer: One optimizer or a list. Wrappers from Accelerate and Lightning are accepted.
        folder: Where the incidents go. It is made at the first one. `None` stores nothing.
        scaler: The loop's `GradScaler`. Without it, each step that the scaler skips is a fault.
        on_fault: `"raise"` raises `NonFiniteError`. `"skip"` leaves out the update and goes on,
            unless the weights are ruined, or this is the 500th fault since a good update.
        snapshot_every: Every so many updates, copy the trained weights, the buffers and the
            optimizer's state to host memory, to go back to if an update ruins them.
        max_bytes: The most that this recorder's files take in all; 20 GB by default.
        group: The ranks that run the same steps; by default, all. Each needs a recorder.

    Raises:
        OSError: If `folder` cannot be written to.
        TypeError: If the model, an optimizer or the scaler is something else.
        ValueError: If an option is out of range, or the optimizers hold no weights.

    Examples:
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
        """Attach a recorder to a trainer, before it trains.

        The model, optimizer and scaler are the trainer's, and steps have its `global_step`. The
        weights are checked before each checkpoint.

        Args:
            trainer: A `Trainer` of `transformers`, `lightning` or `pytorch_lightning`.
            folder: As for `FlightRecorder`.
            on_fault: As for `FlightRecorder`.
            snapshot_every: As for `FlightRecorder`.
            max_bytes: As for `FlightRecorder`.

        Returns:
            The recorder. The trainer runs the steps, so its `run` is not for you to call.

        Raises:
            TypeError: For any other trainer.
            ValueError: For DeepSpeed, and for Lightning's manual optimization and
                `dataloader_iter`. Under Lightning, it comes from `fit`.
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
        """Run one forward and backward pass, and check its loss and gradients.

        The function is called again after a fault, a spike or a step that the scaler skips, and
        now and then when every gradient is zero. The batch, the global random state, autocast, the
        buffers and the gradients are put back for that. A counter, a metric, an iterator or a
        `torch.Generator` would see the extra calls, so keep those in the loop.

        Args:
            forward_backward: A function of the batch that runs backward and does not step the
                optimizer. It returns the loss, a tuple that starts with it, or a mapping with
                `"loss"`.
            batch: The step's data. Tensors are copied inside tuples, lists, mappings and
                dataclasses. Any other object is kept by reference.

        Returns:
            What the function returned, also for a skipped step. If a NaN made the function raise
            and the step is skipped, a NaN tensor alone.

        Raises:
            NonFiniteError: For a NaN or Inf, with the `incident`. For a fault in an update, it may
                come from `optimizer.step()` instead.
            TypeError: If the function steps the optimizer or returns no loss.
            RuntimeError: If the recorder is closed.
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
        """The number that the next step gets, from 0. Set it when you resume a run."""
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

        Earlier steps come first, in at most 1,000 spans of `steps` steps that keep their worst
        values. The norm is that of all gradients accumulated so far, without the scaler's scale.
        It is `None` if the step left no gradient.
        """
        return self._session.log.history.records()

    def plot(self) -> "Figure":
        """Return the history as a picture, with the incidents marked. It needs the `plot` extra."""
        from .incidents.plot import plot_history

        return plot_history(self.history, self._session.log.marks())

    def check(self) -> None:
        """Check what the latest updates did. Call it on every rank before you save a checkpoint.

        Raises:
            NonFiniteError: If they left NaN or Inf in the weights or the optimizer's state. With
                `on_fault="skip"`, only if the weights are ruined and there is no snapshot.
        """
        self._session.check()

    def restore_snapshot(self) -> int:
        """Go back to the last snapshot, and return the step whose update it comes just before.

        Raises:
            RuntimeError: If there is no snapshot yet, or no `snapshot_every`.
        """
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
