"""The names of the quantities, their sinks, and a request for some of them."""

from collections.abc import Iterable
from typing import NamedTuple

from ..._core.routes import RecorderSink

# The quantities that are simply an argument of `compute_loss`, with the name of that parameter.
PARAMETER_OF = {"x": "x", "y_true": "y", "y_pred": "y_pred", "sample_weight": "sample_weight"}
OF_COMPUTE_LOSS = ("loss", "mask", *PARAMETER_OF)
# These exist in training only.
OF_OPTIMIZERS = ("grad_norm", "layers", "learning_rate", "iteration")

# Every built-in quantity, with what a step must call for it to exist. Any other name is a metric's.
SOURCES = {
    **dict.fromkeys(OF_COMPUTE_LOSS, "model.compute_loss(x, y, y_pred, sample_weight)"),
    "per_sample_loss": "a loss given to compile(), through model.compute_loss",
    **dict.fromkeys(
        OF_OPTIMIZERS,
        "apply, apply_gradients or stateless_apply of a Keras optimizer that the model holds",
    ),
    "row": "",  # always there, if only as None
}
SINKS = {name: RecorderSink(name) for name in SOURCES}
# Takes `{name: value}` for each update of a metric.
METRICS = RecorderSink("a metric")
# Takes the logs of each step, in the form that `metrics.MetricHooks.send_logs` describes.
LOGS = RecorderSink("the logs")
# Takes `{request key: {task: array}}`; see `margins`.
MARGINS = RecorderSink("the margins")
# On TensorFlow, takes whether each step was undone.
UNDONE = RecorderSink("the check for NaN")


class MarginRequest(NamedTuple):
    """The arguments of an `ExampleRanking` that say how to read the model's output."""

    output: str | None
    from_logits: bool | None

    @property
    def key(self) -> str:
        """What tells its values from those of another ranking in the same run."""
        return repr(tuple(self))


class Request(NamedTuple):
    """What callbacks want of an execution. Each distinct request needs a step compiled for it."""

    names: frozenset[str] = frozenset()
    margins: frozenset[MarginRequest] = frozenset()
    guard: frozenset[int] | None = None
    """Unless None, a bad step is to be undone; these are the ids of the weights not to check."""

    @classmethod
    def union(cls, requests: Iterable["Request"]) -> "Request":
        """Return the request that serves all of these."""
        merged = cls()
        for names, margins, guard in requests:
            guard = merged.guard if guard is None else guard
            merged = cls(merged.names | names, merged.margins | margins, guard)
        return merged
