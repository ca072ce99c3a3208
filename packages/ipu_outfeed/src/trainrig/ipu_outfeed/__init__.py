"""Every step's loss, predictions and labels out of a compiled training loop.

`Recorder` is a Keras callback that records named quantities of each step. `OutfeedQueue` takes any
tensor from a layer or from a compiled loop of your own, and the `wrap_*` functions make a Keras
loss or metric feed one. `attach` gives a Keras model the fastest way to its queues.
"""

from typing import TYPE_CHECKING

from . import _old_paths
from ._core.buffer import OutfeedFullError
from ._files.shards import read_shards
from ._files.step import Step
from ._keras.attach import Attachment, attach
from ._queue import OutfeedMode, OutfeedQueue
from ._wrappers import (
    wrap_loss_in_allreduce_enqueuer,
    wrap_loss_in_enqueuer,
    wrap_loss_in_label_enqueuer,
    wrap_loss_in_pred_enqueuer,
    wrap_metric_in_allreduce_enqueuer,
    wrap_metric_in_enqueuer,
)

if TYPE_CHECKING:
    from ._recorder import Recorder
else:

    def __getattr__(name: str) -> object:
        # Recorder is a Keras callback, and importing Keras loads a whole framework.
        if name == "Recorder":
            from ._recorder import Recorder

            return Recorder
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__version__ = "0.1.0"

__all__ = [
    "Attachment",
    "OutfeedFullError",
    "OutfeedMode",
    "OutfeedQueue",
    "Recorder",
    "Step",
    "attach",
    "read_shards",
    "wrap_loss_in_allreduce_enqueuer",
    "wrap_loss_in_enqueuer",
    "wrap_loss_in_label_enqueuer",
    "wrap_loss_in_pred_enqueuer",
    "wrap_metric_in_allreduce_enqueuer",
    "wrap_metric_in_enqueuer",
]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


_old_paths.install()
