"""Hugging Face's `Trainer`, whose `training_step` is one forward and backward pass.

Its callbacks see neither the batch nor the loss, so that method is wrapped, on the one instance.
"""

import sys
from typing import Any

from ..monitor import Monitor
from ..session import Session


def connect_hugging_face(trainer: Any, session: Session) -> None:
    """Send each `training_step` through the session, until that is closed."""
    if trainer.is_deepspeed_enabled:
        raise ValueError(
            "the flight recorder does not work with DeepSpeed, whose backward pass also updates "
            "the weights; use DDP or FSDP2, or hooks.watch"
        )
    training_step = trainer.training_step
    monitor: Monitor | None = None

    def recorded_step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal monitor

        def forward_backward(batch: Any) -> Any:
            return training_step(model, batch, *args, **kwargs)

        if session.is_closed:
            return forward_backward(inputs)
        if monitor is None:  # only now is the model wrapped, and the optimizer made
            monitor = session.attach(model, trainer.optimizer, trainer.accelerator.scaler)
        return monitor.run(forward_backward, inputs, trainer.state.global_step)

    class FlightRecorderCallback(sys.modules["transformers.trainer_callback"].TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            nonlocal monitor
            monitor = None

        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            # A ruined checkpoint would push a good one out of `save_total_limit`.
            is_last = control.should_save or control.should_training_stop
            if is_last and not session.is_closed:
                session.check()

        on_epoch_end = on_step_end

    trainer.training_step = recorded_step
    trainer.add_callback(FlightRecorderCallback())
