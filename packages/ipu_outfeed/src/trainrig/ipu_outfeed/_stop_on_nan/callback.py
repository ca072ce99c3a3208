"""The Keras callback that stops at a non-finite step."""

import functools
from typing import Any

from .._keras import support, tensors
from .._keras.callback import CapturingCallback
from .._keras.quantities.names import Request
from .._keras.runners.base import Execution
from .._keras.step_function import Listener
from .diagnosis import diagnose
from .report import NaNReport


class StopOnNaN(CapturingCallback):
    """A Keras callback that stops `fit` at the first step that goes non-finite, and undoes it.

    A step is bad if its loss is NaN or infinite, or any weight or optimizer's state after it. The
    run stops there, also in the middle of an execution, and the weights, Keras's optimizers, the
    metrics and the seeds are left as they were before it. State outside Keras's variables, such as
    that of a `torch.optim` optimizer, is neither checked nor restored. `fit` then ends as after any
    `stop_training`, so it still validates, but `use_ema` does not replace the weights with their
    averages. Undoing needs a second copy of the weights and the optimizer's state.

    To find the cause, the bad step is taken once more, uncompiled and with probes on every layer.
    Queues get no entries from that, but any other side effect of the step happens twice. The result
    is printed, and kept in `report`. Where several processes train together, all stop, and each
    explains its own part of the batch.

    These do not stop the run: a non-trainable weight that was non-finite from the start, and
    anything in validation. Nor does a step that loss scaling skips, until the scale would fall
    below 2**-15, which by default takes 31 such steps. If a custom step never calls `compute_loss`,
    the logs with "loss" in their names are checked in its place.

    A `Recorder` in the same run has the bad step as its last. On JAX, an `enqueue` inside a layer's
    own loop also delivers the rest of the bad execution.

    Examples:
        >>> import keras, numpy as np
        >>> from trainrig.ipu_outfeed import numbered
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, name="head")])
        >>> model.compile("sgd", "mse")
        >>> x = numbered(np.array([[1.0], [2.0], [3.0], [np.nan]]))
        >>> options = {"batch_size": 2, "shuffle": False, "verbose": 0}
        >>> _ = model.fit(x, np.ones(4), callbacks=[StopOnNaN()], **options)
        StopOnNaN stopped at step 1 (epoch 0, batch 1), and kept the weights from before it.
        The input was non-finite, and layer 'head' was the first to pass that on.
        Rows at fault: 3
    """

    def __init__(self) -> None:
        super().__init__()
        self.report: NaNReport | None = None
        """What was found, or None if every step of the latest `fit` was finite."""
        self._steps = 0  # those of this `fit` so far
        self._request = Request(guard=frozenset())

    def on_train_begin(self, logs: Any = None) -> None:
        self.report = None
        self._steps = 0
        # A fixed weight that is infinite already, such as a mask for attention, is so by design.
        backend = support.backend()
        ignored = set()
        for weight in filter(tensors.is_float, self._models["train"].non_trainable_weights):
            if not tensors.all_finite(backend, [tensors.current(backend, weight)]):
                ignored.add(id(weight))
        self._request = Request(guard=frozenset(ignored))

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._listen("train", Listener(self._request, functools.partial(self._receive, batch)))

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._take_rows_out_of_validation()

    def _receive(self, first_batch: int, execution: Execution) -> None:
        steps = sum(block.steps for block in execution.blocks)
        self._steps += steps
        if execution.undone_batch is None:
            return
        model = self._models["train"]
        model.stop_training = True
        _keep_weights_at_the_end(model)
        found = diagnose(model, execution)
        self.report = NaNReport(self._epoch, first_batch + steps - 1, self._steps - 1, *found)
        print(self.report)


def _keep_weights_at_the_end(model: Any) -> None:
    """Keep this `fit` from ending with the weights' averages, which are zeros before any update."""
    optimizer = model.optimizer
    if not getattr(getattr(optimizer, "inner_optimizer", optimizer), "use_ema", False):
        return

    def skip_once(variables: Any) -> None:
        del vars(optimizer)["finalize_variable_values"]
        if not model.stop_training:  # the stopped run raised an error, and this is a later one
            optimizer.finalize_variable_values(variables)

    vars(optimizer)["finalize_variable_values"] = skip_once  # `setattr` would have Keras track it
