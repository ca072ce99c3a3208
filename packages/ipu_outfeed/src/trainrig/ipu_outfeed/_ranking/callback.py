"""The Keras callback that ranks the training examples."""

import numbers
import warnings
from typing import Any

import numpy as np

from .._core.arrays import Array
from .._core.backlog import Backlog
from .._core.block import Block
from .._keras import support, tensors
from .._keras.callback import CapturingCallback
from .._keras.quantities import reading
from .._keras.quantities.margins import CLASSIFICATION, COLUMNS
from .._keras.quantities.names import MarginRequest, Request
from .._keras.runners.base import Execution
from .._keras.step_function import Listener
from . import cut_off, data_map
from .ledger import Ledger

# With fewer visits than this, a margin says more of when an example came up than of its label.
_MIN_VISITS = 3
# Among at least this many examples, a group of this share that the cut-off misses gets a warning.
_MIN_FOR_GROUPS, _LARGE_GROUP = 100, 0.1


class ExampleRanking(CapturingCallback):
    """A Keras callback that ranks the examples of `fit(numbered(x), y)` by how wrong they look.

    It keeps a few sums for each example, so its memory does not grow with the steps or the
    classes. It adds up over all the fits that it is passed to, and a pickle or a copy has the sums
    and no model. Where several processes train together, each ranks the examples that it saw.

    The compiled loss tells what the labels and outputs mean, and must return a value for each
    example. Keras's cross-entropies, hinge losses and `kl_divergence` are read as classification.
    Any other loss is read as regression and ranked by its value, so it should be equally low for
    every perfect prediction; for `poisson`, that much is taken off. A custom `train_step` must call
    `compute_loss`. Mixup and CutMix blend examples, which cannot then be ranked.

    An example may have many labels, as a sequence, a segmentation mask or a set of tags does. Its
    margin in a step is that of its worst label, and its loss and confidence are means. Nothing
    counts where Keras's mask is false, the sample weight is 0, or the label is `ignore_class` or
    all zeros. An example with nothing left has NaN scores and the label -1, and is never a suspect.

    Args:
        output: For a model with several outputs, the name of the one to rank by.
        from_logits: For a classification loss of your own, whether the outputs are logits. One unit
            is then read as binary.

    Examples:
        >>> import keras
        >>> from trainrig.ipu_outfeed import numbered
        >>> x = np.repeat([[-1.0], [1.0]], 50, axis=0)
        >>> y = np.repeat([0, 1], 50)
        >>> y[7] = 1
        >>> model = keras.Sequential([keras.layers.Dense(1, "sigmoid", kernel_initializer="zeros")])
        >>> model.compile(keras.optimizers.SGD(1.0), "binary_crossentropy")
        >>> ranking = ExampleRanking()
        >>> _ = model.fit(numbered(x), y, epochs=10, callbacks=[ranking], verbose=0)
        >>> ranking.suspects()
        array([7])
    """

    _NOT_COPIED = ("_models", "_backlog")
    _has_spoilt_weights = False  # whether any fit has ended with them

    def __init__(self, *, output: str | None = None, from_logits: bool | None = None) -> None:
        super().__init__()
        if output is not None and not isinstance(output, str):
            raise TypeError(f"output must be the name of one of the outputs, got {output!r}")
        if from_logits not in (None, True, False):
            raise TypeError(f"from_logits must be True, False or None, got {from_logits!r}")
        self._request = MarginRequest(output, from_logits)
        self._ledger = Ledger()
        self._task: str | None = None

    def _start_without_model(self) -> None:
        super()._start_without_model()
        self._backlog: Backlog[Block] = Backlog(self._add)

    def __getstate__(self) -> dict[str, Any]:
        self._settle()
        return super().__getstate__()

    # The results

    @property
    def task(self) -> str | None:
        """How the output is read: "classification", "regression", or None before the first step."""
        self._backlog.flush()
        return self._task

    def scores(self) -> dict[str, Array]:
        """Return columns with an item for each example that was trained on, in the order of `row`.

        - `row`: its position or id.
        - `aum`: the area under the margin, the mean of the label's logit less the largest other.
        - `mean_loss`: the mean of its loss, before sample weights.
        - `confidence`, `variability`: the mean and standard deviation of its label's probability.
        - `label`: the class that it was given. Of many, this is the worst in its last step.
        - `suggested_label`: for a suspect or a negative `aum`, the other class that the model
          mostly preferred; otherwise `label`.

        Regression has `row`, `mean_loss`, and `label` if that is one number; the rest are NaN.
        A `RuntimeWarning` says if a row came with two labels, if the weights went NaN, or if steps
        were left out for a NaN loss or a label that is none of the classes.

        Raises:
            RuntimeError: The ranking has seen no example yet.
        """
        self._require_visits()
        return self._scores(self._is_suspect())

    def suspects(self, count: int | None = None) -> Array:
        """Return the rows whose labels are probably wrong, by rising `aum` or falling loss.

        Beside the warnings of `scores`, there is one if the model looks undertrained: most examples
        came up fewer than three times, or it disagrees with most labels. Of regressions, only those
        on one number with one of Keras's losses are checked against their labels.

        Args:
            count: Return this many of the most suspect, wherever the cut-off lies.
        """
        if count is not None and not (isinstance(count, numbers.Integral) and count >= 0):
            raise ValueError(f"count must be a number of rows or None, got {count!r}")
        self._require_visits()
        self._warn_if_untrained()
        ledger = self._ledger
        trust = ledger.mean("margin") if self._task == CLASSIFICATION else -ledger.mean("loss")
        # An example that never counted has NaN, which sorts last.
        order = np.argsort(trust, kind="stable")[: np.count_nonzero(~np.isnan(trust))]
        if count is None:
            self._warn_of_a_large_group(ledger.mean("loss")[order])
            return ledger.rows[order[self._is_suspect()[order]]]
        return ledger.rows[order[:count]]

    def plot(self, ax: Any = None) -> Any:
        """Draw the data map on a Matplotlib `Axes`, or on a new one, and return that.

        It shows confidence against variability, or for regression the sorted losses. This needs
        the extra `plot`.
        """
        self._require_visits()
        is_suspect = self._is_suspect()
        return data_map.draw(self._scores(is_suspect), is_suspect, ax)

    def _scores(self, is_suspect: Array) -> dict[str, Array]:
        ledger = self._ledger
        aum, confidence = ledger.mean("margin"), ledger.mean("confidence")
        variance = np.maximum(ledger.mean("squared_confidence") - confidence**2, 0)
        label, suggested = ledger.totals["label"].copy(), np.full(len(aum), np.nan)
        if self._task == CLASSIFICATION:
            label = np.nan_to_num(label, nan=-1).astype(np.int64)
            rival = ledger.totals["rival"].astype(np.int64)
            suggested = np.where(is_suspect | (aum < 0), rival, label)
        else:
            aum = np.full(len(aum), np.nan)
        return {
            "row": ledger.rows.copy(),
            "aum": aum,
            "mean_loss": ledger.mean("loss"),
            "confidence": confidence,
            "variability": np.sqrt(variance),
            "label": label,
            "suggested_label": suggested,
        }

    def _is_suspect(self) -> Array:
        totals = self._ledger.totals
        seen = totals["visits"] > 0
        is_suspect = np.zeros(len(seen), bool)
        if self._task == CLASSIFICATION:
            columns = self._ledger.mean("margin"), totals["lowest_margin"], totals["label"]
            is_suspect[seen] = cut_off.of_classes(*[column[seen] for column in columns])
        else:
            is_suspect[seen] = cut_off.of_losses(self._ledger.mean("loss")[seen])
        return is_suspect

    def _require_visits(self) -> None:
        """Bring the ledger up to date, and say what is wrong with it, if anything."""
        self._settle()
        ledger = self._ledger
        if ledger.unknown_label is not None:
            row, label = ledger.unknown_label
            warnings.warn(
                f"row {row!r} has the label {label:g}, which is none of the model's classes. Such "
                "rows are left out, with NaN scores. Number the classes from 0, with an output for "
                "each, and give padding a sample weight of 0",
                RuntimeWarning,
                stacklevel=3,
            )
        if not ledger.totals["visits"].any():
            raise RuntimeError(
                "the ranking has seen no example with a finite loss yet; pass it to "
                "model.fit(numbered(x), y, callbacks=[ranking])"
            )
        if ledger.non_finite:
            message = f"{ledger.non_finite:,} visits had a NaN or infinite loss, and are left out"
            warnings.warn(f"{message}; StopOnNaN finds the first", RuntimeWarning, stacklevel=3)
        elif self._has_spoilt_weights:  # a ReLU can hide those from the loss
            warnings.warn(
                "the model's weights went NaN or infinite, so these scores mean little; StopOnNaN "
                "finds the step and the rows, and then use a new ranking",
                RuntimeWarning,
                stacklevel=3,
            )
        if ledger.relabelled_row is not None:
            warnings.warn(
                f"row {ledger.relabelled_row!r} came with two different labels, so these scores "
                "mix up examples. Number the data before anything shuffles it, give each example "
                "an id of its own, and use a new ranking after changing labels",
                RuntimeWarning,
                stacklevel=3,
            )

    def _warn_of_a_large_group(self, losses: Array) -> None:
        """In regression, a quarter of wrong labels moves the cut-off past all of them."""
        if self._task == CLASSIFICATION or len(losses) < _MIN_FOR_GROUPS:
            return
        apart = cut_off.count_apart(losses)
        if apart - cut_off.of_losses(losses).sum() > _LARGE_GROUP * len(losses):
            warnings.warn(
                f"{apart:,} of {len(losses):,} examples have far larger losses than the others, "
                f"which is too many for the cut-off. Look at suspects({apart}): their labels are "
                "wrong, or they are a harder kind of example",
                RuntimeWarning,
                stacklevel=3,
            )

    def _warn_if_untrained(self) -> None:
        """An empty list of suspects must not pass for a clean bill of health."""
        visits = self._ledger.totals["visits"]
        advice = "train for more epochs"
        if np.median(visits[visits > 0]) < _MIN_VISITS:
            problem = f"most examples came up fewer than {_MIN_VISITS} times"
        elif self._task == CLASSIFICATION and np.nanmedian(self._ledger.mean("margin")) <= 0:
            problem = "the model disagrees with most of the labels"
            advice += ", or if the loss does not fall, check its from_logits"
        elif self._task != CLASSIFICATION and self._errors_exceed_spread():
            problem = "the model's errors over the run exceed the spread of the labels"
            advice = "standardise the labels, or go on training with a new ranking"
        else:
            return
        message = f"the suspects are unreliable, as {problem}; {advice}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)

    def _errors_exceed_spread(self) -> bool:
        """Whether a regression did worse than a constant. Where that is not known, it has NaN."""
        seen = self._ledger.totals["visits"] > 0
        squared_errors = self._ledger.mean("margin")[seen]
        return bool(np.median(squared_errors) > self._ledger.totals["label"][seen].var() > 0)

    # What Keras calls

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        request = Request(frozenset(["row"]), frozenset([self._request]))
        self._listen("train", Listener(request, self._receive))

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._take_rows_out_of_validation()

    def on_train_end(self, logs: Any = None) -> None:
        super().on_train_end(logs)
        self._settle()
        backend, model = support.backend(), self._models["train"]
        weights = [tensors.current(backend, weight) for weight in model.trainable_weights]
        if weights and not tensors.all_finite(backend, weights):
            self._has_spoilt_weights = True

    # From blocks to the ledger

    def _receive(self, execution: Execution) -> None:
        for block in execution.blocks:
            if not reading.is_present("row", block):
                raise ValueError("ExampleRanking needs to know the rows; pass numbered(x) for x")
            if not reading.has_margins(block):
                raise RuntimeError(
                    "ExampleRanking reads the loss that was given to compile(), and the model's "
                    "train step never computes one; call model.compute_loss(x, y, y_pred) in it"
                )
            self._backlog.add(block, block.nbytes)

    def _add(self, block: Block) -> None:
        rows = reading.rows_of(block)
        assert rows is not None
        for task, column in reading.margins_of(self._request, block):
            measures = reading.whole_batches(column)
            if measures.shape[:2] != rows.shape:
                raise ValueError(
                    f"the step had {rows.shape[1]} examples, but computed a loss for "
                    f"{measures.shape[1]}; ExampleRanking needs one for each, in their order"
                )
            if self._task not in (None, task):
                raise ValueError(f"this ranking is of {self._task}; use a new one for {task}")
            self._task = task
            self._ledger.add(rows.ravel(), measures.reshape(-1, len(COLUMNS)))

    def _settle(self) -> None:
        self._backlog.flush()
        self._ledger.settle()
