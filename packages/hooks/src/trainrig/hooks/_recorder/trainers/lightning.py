"""Lightning, whose callbacks see the batch, the loss and the end of the backward pass."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._core.errors import NonFiniteError
from ..monitor import Monitor
from ..session import Session
from ..signals.vitals import loss_in


def connect_lightning(trainer: Any, session: Session, package: str) -> None:
    """Add a callback that shows each step to the session, until that is closed."""
    # First, so that other callbacks neither see bad gradients nor save ruined weights.
    trainer.callbacks.insert(0, _new_callback(session, package))


class _Callback:
    """The hooks. `_new_callback` joins them to the base class of the user's own Lightning."""

    def __init__(self, session: Session, package: str) -> None:
        self._session = session
        self._package = package
        self._attached: Monitor | None = None
        self._loss: Tensor | None = None
        self._is_in_step = False

    def __reduce__(self) -> tuple[Any, ...]:
        # `ddp_spawn` pickles the trainer, and this object's class has no name to be found by.
        return _new_callback, (self._session, self._package)

    @property
    def _monitor(self) -> Monitor | None:
        """None while there is nothing to record, as during a replay, which calls us again."""
        monitor = self._attached
        if monitor is None or self._session.is_closed or monitor.is_replaying:
            return None
        return monitor

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if self._session.is_closed:
            return
        _require_support(trainer, module)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._attached = self._session.attach(trainer.strategy.model, trainer.optimizers, scaler)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        if monitor := self._monitor:
            repeat = functools.partial(_repeat_step, trainer, index)
            monitor.begin(repeat, batch, trainer.global_step)
            self._is_in_step = True

    def on_before_backward(self, trainer: Any, module: Any, loss: Tensor) -> None:
        if monitor := self._monitor:
            # Undo what Lightning has done to the value that `training_step` returned.
            scale = monitor.training.loss_scale(loss.device)
            self._loss = loss_in(loss) / scale * trainer.accumulate_grad_batches

    def on_after_backward(self, trainer: Any, module: Any) -> None:
        if (monitor := self._monitor) and self._loss is not None:
            loss, self._loss = self._loss, None
            self._is_in_step = False
            monitor.finish(loss)

    def on_train_batch_end(self, *args: Any) -> None:
        self._is_in_step = False
        if monitor := self._monitor:
            monitor.stop_sampling()  # a `training_step` that returns None has no backward pass

    def on_exception(self, trainer: Any, module: Any, error: BaseException) -> None:
        if monitor := self._monitor:
            monitor.stop_sampling()
            if self._is_in_step and isinstance(error, Exception):
                # Lightning raises its error whatever we do, so the incident goes into that.
                try:
                    monitor.explain(error, ends_run=True)
                except NonFiniteError as explained:
                    error.add_note(str(explained))
        self._is_in_step = False

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if monitor := self._monitor:
            monitor.check_weights()

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: Any) -> None:
        if (monitor := self._monitor) and not trainer.interrupted:
            monitor.check_weights()

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self._session.detach()
        self._attached = None


def _new_callback(session: Session, package: str) -> Any:
    base = importlib.import_module(package).Callback
    return type("FlightRecorderCallback", (_Callback, base), {})(session, package)


def _require_support(trainer: Any, module: Any) -> None:
    advice = "make a FlightRecorder(model, optimizer), and call its run in training_step"
    if not module.automatic_optimization:
        raise ValueError(f"for_trainer cannot repeat a step with manual optimization; {advice}")
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        raise ValueError(f"for_trainer cannot keep the batch of a dataloader_iter; {advice}")
    if trainer.strategy.handles_gradient_accumulation:
        raise ValueError(
            f"the flight recorder does not work with {type(trainer.strategy).__name__}, which "
            "keeps the gradients to itself; use DDP or FSDP2, or hooks.watch"
        )


def _repeat_step(trainer: Any, index: int, batch: Any) -> Tensor:
    """Do the forward and backward pass of Lightning's own step."""
    module = trainer.lightning_module
    parameters = inspect.signature(module.training_step).parameters
    arguments = (batch, index) if len(parameters) > 1 else (batch,)
    with _logging_off(module):
        output = trainer.strategy.training_step(*arguments)
        if output is None:  # the module chose to skip this batch
            return torch.zeros(())
        loss: Tensor = output if isinstance(output, Tensor) else output["loss"]
        trainer.strategy.backward(loss / trainer.accumulate_grad_batches, trainer.optimizers[0])
    return loss


@contextlib.contextmanager
def _logging_off(module: Any) -> Iterator[None]:
    """Keep a replay out of the logged metrics, by hiding the method behind an attribute."""
    module.log = lambda *args, **kwargs: None
    try:
        yield
    finally:
        del module.log
