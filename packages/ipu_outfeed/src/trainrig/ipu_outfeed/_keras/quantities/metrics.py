"""Hooks on metrics and trackers, for their value on one step's batch."""

from collections.abc import Callable, Sequence
from typing import Any

from ..._backends.dispatch import send
from ..._backends.keras_private import building_symbolically
from ..._backends.tensorflow.private import no_autograph
from ..._core import tree
from ..._core.delivery import replaying_a_metric
from ..._core.patching import Patch
from .. import support
from ..metric_replay import value_on_batch
from ..versions import Keras3
from .losses import LossHooks
from .names import LOGS, METRICS


class MetricHooks:
    """Sends what is needed to record `names`, each a metric's name or a key of the step's logs.

    The two differ in steps such as that of Keras's VAE example, which returns
    `{"loss": self.total_loss_tracker.result()}`. That is a running mean, so "loss" is traced back
    to the tracker, whose value on the batch is recorded in its place.
    """

    def __init__(self, model: Any, names: Sequence[str], losses: LossHooks) -> None:
        self._model = model
        self._names = names
        self._losses = losses
        self._version = Keras3(support.load())
        # By the id of their metric. They are made once, so that no hook wraps another.
        self._patches: dict[int, list[Patch]] = {}
        # Each value that a metric's `result` has returned in this step, with its name.
        self._results: list[tuple[str, Any]] = []

    def patches(self) -> list[Patch]:
        """Return the hooks on all the metrics that the model has by now."""
        metrics = self._model.metrics
        # A name may also be a key in the result of another metric, or an alias in the logs.
        if "loss" not in self._names and {m.name for m in metrics}.issuperset(self._names):
            metrics = [metric for metric in metrics if metric.name in self._names]
        for metric in metrics:
            if id(metric) not in self._patches:
                self._patches[id(metric)] = [
                    Patch(metric, "update_state", self._sending_batch_value(metric)),
                    Patch(metric, "result", self._noting_result(metric)),
                ]
        return [patch for patches in self._patches.values() for patch in patches]

    def _wanted(self) -> list[str]:
        """Return the names that no other hook supplies in this step."""
        return [name for name in self._names if name != "loss" or not self._losses.computed]

    def _sending_batch_value(self, metric: Any) -> Callable[..., Any]:
        original = metric.update_state

        def update_state(*args: Any, **kwargs: Any) -> Any:
            outcome = original(*args, **kwargs)
            report(lambda: original(*args, **kwargs))
            return outcome

        @no_autograph
        def report(update: Callable[[], Any]) -> None:
            # Without variables, a metric's running value would be lost in computing the batch's.
            if building_symbolically() or replaying_a_metric() or not metric.variables:
                return
            if self._wanted():
                value = value_on_batch(metric, update, self._version, of_all_replicas=True)
                send(METRICS, _by_name(metric, value))

        return update_state

    def _noting_result(self, metric: Any) -> Callable[[], Any]:
        original = metric.result

        def result() -> Any:
            value = original()
            note(value)
            return value

        @no_autograph
        def note(value: Any) -> None:
            if not building_symbolically():
                self._results += _by_name(metric, value).items()

        return result

    def send_logs(self, logs: Any) -> None:
        """Send a dict with the keys of the step's logs.

        A key that nobody wants has None. One whose value is a metric's result has `{name: None}`,
        with the name of that metric. Any other has its value.
        """
        results, self._results = self._results, []
        wanted = self._wanted()
        if not wanted or not isinstance(logs, dict):
            return
        entry = dict.fromkeys(logs)
        for key in wanted:
            if key in logs:
                sources = [name for name, value in results if value is logs[key]]
                entry[key] = {sources[-1]: None} if sources else tree.flatten(logs[key])[0]
        send(LOGS, entry)


def _by_name(metric: Any, result: Any) -> dict[str, Any]:
    """Name a metric's result as Keras does in the logs."""
    return dict(result) if isinstance(result, dict) else {metric.name: result}
