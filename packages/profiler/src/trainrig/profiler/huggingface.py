"""A callback that profiles some steps of Hugging Face's `Trainer`."""

import importlib
from typing import Any

from ._window.callback import WindowCallback

__all__ = ["ProfilerCallback"]

_Callback: Any = importlib.import_module("transformers").TrainerCallback


class ProfilerCallback(WindowCallback, _Callback):  # type: ignore[misc]
    """Pass it as `Trainer(callbacks=[ProfilerCallback()])`. A step is one of the optimiser's.

    It records `steps` steps after the first `skip` into `path`, and prints their `summary` when
    training ends.
    """

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._begin_training("torch")

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._begin_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_evaluate or control.should_save:
            self._pause()

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self._pause()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._end_training()
