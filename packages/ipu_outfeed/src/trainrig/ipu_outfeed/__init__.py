"""Every step's loss, predictions and labels out of a compiled training loop."""

from typing import TYPE_CHECKING

from ._attach import Attachment, attach
from ._queue import OutfeedFullError, OutfeedMode, OutfeedQueue
from ._shards import read_shards
from ._step import Step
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
