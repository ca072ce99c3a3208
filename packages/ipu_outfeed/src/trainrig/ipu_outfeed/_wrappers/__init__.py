"""Graphcore's interface: functions that make a Keras loss or metric class feed a queue.

Each function in `enqueuers` returns a subclass that computes what its base does, and enqueues on
the way. `saving` makes the subclass save and copy as the plain class.

The functions are imported here because pickles from release 0.1.0 look for them in this module.
"""

from .enqueuers import (
    wrap_loss_in_allreduce_enqueuer,
    wrap_loss_in_enqueuer,
    wrap_loss_in_label_enqueuer,
    wrap_loss_in_pred_enqueuer,
    wrap_metric_in_allreduce_enqueuer,
    wrap_metric_in_enqueuer,
)

__all__ = [
    "wrap_loss_in_allreduce_enqueuer",
    "wrap_loss_in_enqueuer",
    "wrap_loss_in_label_enqueuer",
    "wrap_loss_in_pred_enqueuer",
    "wrap_metric_in_allreduce_enqueuer",
    "wrap_metric_in_enqueuer",
]
