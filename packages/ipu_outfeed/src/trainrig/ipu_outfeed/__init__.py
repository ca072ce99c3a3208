"""Every step's loss, predictions and labels out of a compiled training loop.

Three Keras callbacks read each step: `Recorder` keeps or streams named quantities, `ExampleRanking`
finds mislabelled examples, and `StopOnNaN` stops at a bad step. `numbered` lets them tell the
examples apart, and `read_shards` and `read_table` open what was streamed.

`OutfeedQueue` takes any tensor from a layer or from a compiled loop of your own, and the `wrap_*`
functions make a Keras loss or metric feed one. The fastest way to a queue is `attach` for a Keras
model, and `collect` for a JAX function.
"""

import importlib
from typing import TYPE_CHECKING

from . import _old_paths
from ._collect import collect
from ._core.buffer import OutfeedFullError
from ._files.shards import read_shards
from ._files.step import Step
from ._files.table import read_table
from ._keras.attach import Attachment, attach
from ._numbering import numbered
from ._queue import OutfeedMode, OutfeedQueue
from ._stop_on_nan.report import NaNReport
from ._wrappers import (
    wrap_loss_in_allreduce_enqueuer,
    wrap_loss_in_enqueuer,
    wrap_loss_in_label_enqueuer,
    wrap_loss_in_pred_enqueuer,
    wrap_metric_in_allreduce_enqueuer,
    wrap_metric_in_enqueuer,
)

if TYPE_CHECKING:
    from ._ranking.callback import ExampleRanking
    from ._recorder import Recorder
    from ._stop_on_nan.callback import StopOnNaN
else:
    # The callbacks are imported at first use, since importing Keras loads a whole framework.
    _CALLBACKS = {
        "ExampleRanking": "._ranking.callback",
        "Recorder": "._recorder",
        "StopOnNaN": "._stop_on_nan.callback",
    }

    def __getattr__(name: str) -> object:
        if name in _CALLBACKS:
            return getattr(importlib.import_module(_CALLBACKS[name], __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__version__ = "0.2.0"

__all__ = [
    "Attachment",
    "ExampleRanking",
    "NaNReport",
    "OutfeedFullError",
    "OutfeedMode",
    "OutfeedQueue",
    "Recorder",
    "Step",
    "StopOnNaN",
    "attach",
    "collect",
    "numbered",
    "read_shards",
    "read_table",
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
