"""A callback that profiles some steps of Lightning's `Trainer`."""

import importlib
import sys
from typing import Any

from ._window.callback import WindowCallback

__all__ = ["ProfilerCallback"]

# Lightning comes under two names, and a `Trainer` refuses a callback of the other.
_PACKAGE = "pytorch_lightning" if "pytorch_lightning" in sys.modules else "lightning.pytorch"
_Callback: Any = importlib.import_module(_PACKAGE).Callback


class ProfilerCallback(WindowCallback, _Callback):  # type: ignore[misc]
    """Pass it as `Trainer(callbacks=[ProfilerCallback()])`. A step is one training batch.

    It records `steps` steps after the first `skip` into `path`, and prints their `summary` when
    training ends. With `pytorch_lightning`, import that before this module.
    """

    def on_train_start(self, *args: Any) -> None:
        self._begin_training("torch")

    def on_train_batch_start(self, *args: Any) -> None:
        self._begin_step()

    def on_validation_start(self, *args: Any) -> None:
        self._pause()

    def on_train_epoch_end(self, *args: Any) -> None:
        self._pause()

    def on_train_end(self, *args: Any) -> None:
        self._end_training()

    def on_exception(self, *args: Any) -> None:
        self._abort_training()
