"""A callback that profiles some steps of Keras's `fit`, on any back end."""

from typing import Any

import keras

from ._window.callback import WindowCallback

__all__ = ["ProfilerCallback"]


class ProfilerCallback(WindowCallback, keras.callbacks.Callback):  # type: ignore[misc]
    """Pass it as `fit(callbacks=[ProfilerCallback()])`. A step is one execution of a batch.

    It records `steps` steps after the first `skip` into `path`, and prints their `summary` when
    training ends.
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
