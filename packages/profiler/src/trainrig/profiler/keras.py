"""A callback that profiles some steps of Keras's `fit`, on any back end."""

from typing import Any

import keras

from ._window.callback import WindowCallback

__all__ = ["ProfilerCallback"]


class ProfilerCallback(WindowCallback, keras.callbacks.Callback):  # type: ignore[misc]
    """Profiles `fit`: pass it as `fit(callbacks=[ProfilerCallback()])`.

    A step is one execution of `steps_per_execution` batches.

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

    def on_train_begin(self, logs: Any = None) -> None:
        self._begin_training(keras.backend.backend())

    # With `on_train_batch_end`, Keras would wait for the device after every step.
    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._begin_step()

    def on_test_begin(self, logs: Any = None) -> None:
        self._pause()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._pause()

    def on_train_end(self, logs: Any = None) -> None:
        self._end_training()
