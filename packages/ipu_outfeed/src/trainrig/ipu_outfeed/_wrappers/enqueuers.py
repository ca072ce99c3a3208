"""Graphcore's wrappers: subclasses of a Keras loss or metric that enqueue as they compute.

They ask nothing of a queue but `enqueue`.
"""

import numbers
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast

from .._backends.keras_private import building_symbolically
from .._backends.tensorflow.private import no_autograph
from .._core import delivery
from .._keras import replicas
from .._keras.metric_replay import value_on_batch
from .._keras.versions import keras_of
from .saving import save_as_original

C = TypeVar("C", bound=type)


class Queue(Protocol):
    """An `OutfeedQueue`, Graphcore's `IPUOutfeedQueue`, or anything else with this method."""

    def enqueue(self, tensors: Any, /) -> Any: ...


def wrap_loss_in_enqueuer(obj_class: C, loss_outfeed_queue: Queue) -> C:
    """Return a subclass of a Keras loss class that enqueues what its `call` returns.

    That is the loss per sample, before sample weights, masks, reduction and loss weights.

    Each wrapper takes a class of Keras 3 or of `tf.keras` 2, and anything with an `enqueue` method.
    The subclass is built like the original, has the same value and gradients, and can be wrapped
    again. A saved, pickled or copied model has the plain class, and loads without this package.

    >>> import keras, numpy as np
    >>> from trainrig.ipu_outfeed import OutfeedQueue
    >>> queue = OutfeedQueue()
    >>> loss = wrap_loss_in_enqueuer(keras.losses.MeanSquaredError, queue)()
    >>> float(loss(np.array([[1.0], [3.0]]), np.zeros((2, 1))))
    5.0
    >>> queue.dequeue()
    array([[1., 9.]], dtype=float32)
    """
    return _wrap_loss(obj_class, loss_outfeed_queue, lambda y_true, y_pred, losses: losses)


def wrap_loss_in_pred_enqueuer(obj_class: C, pred_outfeed_queue: Queue) -> C:
    """Return a subclass of a Keras loss class that enqueues `y_pred`, in the loss's dtype."""
    return _wrap_loss(obj_class, pred_outfeed_queue, lambda y_true, y_pred, losses: y_pred)


def wrap_loss_in_label_enqueuer(obj_class: C, label_outfeed_queue: Queue) -> C:
    """Return a subclass of a Keras loss class that enqueues `y_true`.

    Keras 3 has cast the labels to the loss's dtype by then; `Recorder` gives them as fed.
    """
    return _wrap_loss(obj_class, label_outfeed_queue, lambda y_true, y_pred, losses: y_true)


def wrap_loss_in_allreduce_enqueuer(obj_class: C, outfeed_queue: Queue, num_replicas: int) -> C:
    """Return a subclass of a Keras loss class that enqueues the mean of what `call` returns.

    The mean is one number: the sum over all replicas' samples, divided by their count.
    `num_replicas` must be the number of replicas that run the step.
    """
    version = keras_of(obj_class, "Loss")
    _check_num_replicas(num_replicas)

    def mean(y_true: Any, y_pred: Any, losses: Any) -> Any:
        replicas.check_count(version.backend, num_replicas)
        return version.mean(losses)

    return _wrap_loss(obj_class, outfeed_queue, mean)


def wrap_metric_in_enqueuer(obj_class: C, outfeed_queue: Queue) -> C:
    """Return a subclass of a Keras metric class that enqueues its value on each batch alone.

    That includes sample weights. Each batch is run a second time, on a fresh state, so all the
    metric's state must be in variables; one that has none is refused.
    """
    return _wrap_metric(obj_class, outfeed_queue, num_replicas=None)


def wrap_metric_in_allreduce_enqueuer(obj_class: C, outfeed_queue: Queue, num_replicas: int) -> C:
    """Like `wrap_metric_in_enqueuer`, for the batch of all replicas together."""
    _check_num_replicas(num_replicas)
    return _wrap_metric(obj_class, outfeed_queue, num_replicas)


def _wrap_loss(obj_class: C, queue: Queue, pick: Callable[[Any, Any, Any], Any]) -> C:
    """Return a subclass of a loss class that enqueues `pick(y_true, y_pred, losses)`."""
    version = keras_of(obj_class, "Loss")
    _check_queue(queue)

    # This is apart from `call`, since AutoGraph must still convert the user's code that runs there.
    @no_autograph
    def enqueue(y_true: Any, y_pred: Any, losses: Any) -> None:
        # A queue other than ours would not know to ignore Keras's made-up data.
        if not building_symbolically():
            queue.enqueue(pick(y_true, y_pred, losses))

    class Enqueuer(obj_class):  # type: ignore[misc, valid-type]
        def call(self, y_true: Any, y_pred: Any) -> Any:
            losses = super().call(y_true, y_pred)
            enqueue(y_true, y_pred, losses)
            return losses

    save_as_original(Enqueuer, obj_class, version.keras)
    return cast(C, Enqueuer)


def _wrap_metric(obj_class: C, queue: Queue, num_replicas: int | None) -> C:
    """Return a subclass of a metric class that enqueues its value on each batch.

    With `num_replicas`, that is the batch of all replicas; with None, each replica's own.
    """
    version = keras_of(obj_class, "Metric")
    _check_queue(queue)

    @no_autograph
    def enqueue(metric: Any, update: Callable[[], Any]) -> None:
        # When wrappers are stacked, the outer one's replay passes through the inner ones too.
        if building_symbolically() or delivery.replaying_a_metric():
            return
        if not metric.variables:
            raise TypeError(
                f"{obj_class.__name__} has no variables, so its running value would be lost in "
                "computing one batch's; keep its state in variables made by add_weight"
            )
        if num_replicas is not None:
            replicas.check_count(version.backend, num_replicas)
        of_all_replicas = num_replicas is not None
        queue.enqueue(value_on_batch(metric, update, version, of_all_replicas=of_all_replicas))

    class Enqueuer(obj_class):  # type: ignore[misc, valid-type]
        def update_state(self, *args: Any, **kwargs: Any) -> Any:
            update = super().update_state
            outcome = update(*args, **kwargs)
            enqueue(self, lambda: update(*args, **kwargs))
            return outcome

    save_as_original(Enqueuer, obj_class, version.keras)
    return cast(C, Enqueuer)


def _check_queue(queue: object) -> None:
    if isinstance(queue, type) or not callable(getattr(queue, "enqueue", None)):
        raise TypeError(
            f"expected a queue with an enqueue method, got {queue!r}; pass OutfeedQueue()"
        )


def _check_num_replicas(num_replicas: object) -> None:
    if not isinstance(num_replicas, numbers.Integral):
        raise TypeError(f"num_replicas must be an integer, got {num_replicas!r}")
    if int(num_replicas) < 1:
        raise ValueError(f"num_replicas must be at least 1, got {num_replicas}")
