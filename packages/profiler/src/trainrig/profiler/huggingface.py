"""A callback that profiles some steps of Hugging Face's `Trainer`."""

import importlib
from typing import Any

from ._window.callback import WindowCallback

__all__ = ["ProfilerCallback"]

_Callback: Any = importlib.import_module("transformers").TrainerCallback


class ProfilerCallback(WindowCallback, _Callback):  # type: ignore[misc]
    """Profiles a `Trainer`: pass it as `Trainer(callbacks=[ProfilerCallback()])`.

    A step is one of the optimiser, with its accumulated batches.

    It records some steps, with torch's shapes and modules, and prints their summary when training
    ends. If nothing can be recorded, a RuntimeWarning says why, and training goes on.

    If training raises, the callback is not told. Its recording then lasts until its next training
    or the program's exit, which writes the file.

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
