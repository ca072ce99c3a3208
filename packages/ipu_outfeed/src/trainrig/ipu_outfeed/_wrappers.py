"""Graphcore's wrappers: subclasses of a Keras loss or metric that enqueue as they compute.

They ask nothing of a queue but `enqueue`.
"""

import numbers
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast

from . import _dialect, _replicas, _tree
from ._disguise import disguise
from ._keras_private import building_symbolically
from ._tensorflow_private import no_autograph

C = TypeVar("C", bound=type)


class Queue(Protocol):
    def enqueue(self, tensors: Any, /) -> Any: ...


def wrap_loss_in_enqueuer(obj_class: C, loss_outfeed_queue: Queue) -> C:
    """Return a subclass of a Keras loss class that enqueues what its `call` returns.

    That is the loss per sample, before sample weights, masks, reduction and loss weights.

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
    dialect = _dialect.of(obj_class, "Loss")
    _check_num_replicas(num_replicas)

    def mean(y_true: Any, y_pred: Any, losses: Any) -> Any:
        _replicas.check_count(dialect.backend, num_replicas)
        return dialect.mean(losses)

    return _wrap_loss(obj_class, outfeed_queue, mean)


def wrap_metric_in_enqueuer(obj_class: C, outfeed_queue: Queue) -> C:
    """Return a subclass of a Keras metric class that enqueues its value on each batch alone."""
    return _wrap_metric(obj_class, outfeed_queue, None)


def wrap_metric_in_allreduce_enqueuer(obj_class: C, outfeed_queue: Queue, num_replicas: int) -> C:
    """Like `wrap_metric_in_enqueuer`, for the batch of all replicas together."""
    _check_num_replicas(num_replicas)
    return _wrap_metric(obj_class, outfeed_queue, num_replicas)


def _wrap_loss(obj_class: C, queue: Queue, pick: Callable[[Any, Any, Any], Any]) -> C:
    dialect = _dialect.of(obj_class, "Loss")
    _check_queue(queue)

    @no_autograph
    def enqueue(y_true: Any, y_pred: Any, losses: Any) -> None:
        if not building_symbolically():
            queue.enqueue(pick(y_true, y_pred, losses))

    class Enqueuer(obj_class):  # type: ignore[misc, valid-type]
        def call(self, y_true: Any, y_pred: Any) -> Any:
            losses = super().call(y_true, y_pred)
            enqueue(y_true, y_pred, losses)
            return losses

    disguise(Enqueuer, obj_class, dialect.keras)
    return cast(C, Enqueuer)


def _wrap_metric(obj_class: C, queue: Queue, num_replicas: int | None) -> C:
    dialect = _dialect.of(obj_class, "Metric")
    _check_queue(queue)

    @no_autograph
    def enqueue(metric: Any, update: Callable[[], Any]) -> None:
        if building_symbolically() or vars(metric).get("_replaying_batch"):
            return
        variables = list(metric.variables)
        if not variables:
            raise TypeError(
                f"{obj_class.__name__} has no variables, so its running value would be lost in "
                "computing one batch's; keep its state in variables made by add_weight"
            )
        # Run the batch again on a fresh state, then put the old one back.
        saved = [dialect.copy(variable) for variable in variables]
        dialect.reset(metric)
        vars(metric)["_replaying_batch"] = True  # for wrappers stacked under this one
        try:
            update()
        finally:
            vars(metric)["_replaying_batch"] = False
        if num_replicas is not None:
            _replicas.check_count(dialect.backend, num_replicas)
            local = [dialect.copy(variable) for variable in variables]
            _assign(variables, _replicas.total(dialect.backend, local))
        # Through the class, since Keras 2 gives each instance a result() that merges replicas.
        leaves, spec = _tree.flatten(type(metric).result(metric))
        result = _tree.unflatten(spec, [dialect.copy(leaf) for leaf in leaves])
        _assign(variables, saved)
        queue.enqueue(result)

    class Enqueuer(obj_class):  # type: ignore[misc, valid-type]
        def update_state(self, *args: Any, **kwargs: Any) -> Any:
            update = super().update_state
            outcome = update(*args, **kwargs)
            enqueue(self, lambda: update(*args, **kwargs))
            return outcome

    disguise(Enqueuer, obj_class, dialect.keras)
    return cast(C, Enqueuer)


def _assign(variables: list[Any], values: list[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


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
