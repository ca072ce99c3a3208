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
    """Profiles a `Trainer`: pass it as `Trainer(callbacks=[ProfilerCallback()])`.

    A step is one training batch. With `pytorch_lightning`, import that before this module.

    It records some steps, with torch's shapes and modules, and prints their summary when training
    ends. If nothing can be recorded, a RuntimeWarning says why, and training goes on.

    Args:
        path: The `.xplane.pb` file to write. In a job of several processes each adds its rank, as
            in `profile.rank1.xplane.pb`, and rank 0 prints its own summary.
        skip: The number of steps of warm-up to leave out.
        steps: The number of steps to record after those.
        memory: Record memory too, as `record` does.

    Attributes:
        path: After training, the file that was written.
        summary: After training, the `Summary` of that file. It is None if nothing was recorded.

    Raises:
        ValueError: If `skip` is negative, or `steps` is under 1.
        OSError: If `path` cannot be written.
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
