"""A metric's value on one batch, where the metric itself reports only on all that it has seen."""

from collections.abc import Callable
from typing import Any

from .._core import delivery, tree
from . import replicas
from .versions import Keras3


def value_on_batch(
    metric: Any, update: Callable[[], Any], version: Keras3, *, of_all_replicas: bool
) -> Any:
    """Return a metric's value on the one batch that `update` adds, and keep its running state.

    After batches with errors of 1 and 3, a mean says 2. To get the 3, the batch is run again on a
    fresh state.
    """
    variables = list(metric.variables)
    running_state = list(map(version.copy, variables))
    version.reset(metric)
    delivery.set_replaying_a_metric(on=True)
    try:
        update()
    finally:
        delivery.set_replaying_a_metric(on=False)

    if of_all_replicas:
        # A metric's variables are totals and counts, so their sums are those of the whole batch.
        own_state = list(map(version.copy, variables))
        _assign(variables, replicas.total(version.backend, own_state))

    # Through the class, since Keras 2 gives each instance a result() that merges replicas.
    leaves, spec = tree.flatten(type(metric).result(metric))
    # A result may be one of the variables itself, which is about to be overwritten.
    value = tree.unflatten(spec, list(map(version.copy, leaves)))
    _assign(variables, running_state)
    return value


def _assign(variables: list[Any], values: list[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
