"""Reduces a model's output to six numbers per example, on the device, for `ExampleRanking`.

An example's *margin* is the logit of its label less the largest other logit. That other class is
its *rival*. For logits of `[2, 5, 1]` and the label 0, the margin is -3 and the rival 1.

An example may have many labels, as a sequence or an image mask does. Each is at a *position*. Its
margin is then that of its worst position, since one wrong label makes it mislabelled. Its loss and
confidence are means. Padding does not count, and nor does a position whose sample weight is 0.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._backends import keras_private
from ..._backends.keras_private import OutputLoss
from .. import support
from .names import MarginRequest

# The columns of the array that is sent. `labels` is the number of positions that count, and -1 for
# an example that has a single label by its very shape. A label that is none of the classes has the
# `margin` -inf. For regression on one number, `margin` is the squared error.
COLUMNS = ("labels", "loss", "margin", "confidence", "label", "rival")
SINGLE_LABEL = -1
CLASSIFICATION, REGRESSION = "classification", "regression"

# Keras's loss functions for classes, with whether each takes raw scores whatever its options say.
_BINARY = {
    "binary_crossentropy": False,
    "binary_focal_crossentropy": False,
    "hinge": True,
    "squared_hinge": True,
}
_CATEGORICAL = {
    "sparse_categorical_crossentropy": False,
    "categorical_crossentropy": False,
    "categorical_focal_crossentropy": False,
    "kl_divergence": False,
    "categorical_hinge": True,
}
# Those for regression under which the output is an estimate of the label itself.
_ESTIMATING = (
    "mean_squared_error",
    "mean_absolute_error",
    "mean_absolute_percentage_error",
    "mean_squared_logarithmic_error",
    "huber",
    "log_cosh",
    "poisson",
)
# Probabilities are clipped to these before their logarithm is taken. Next to 1, float32 is coarse.
_NEAR_ZERO, _NEAR_ONE = 1e-37, 1 - 1e-7


def choose_output(request: MarginRequest, outputs: Sequence[OutputLoss]) -> int:
    """Return the index of the output that a ranking is about."""
    names = [output.name for output in outputs]
    if len(outputs) == 1:
        return 0
    if request.output not in names:
        raise ValueError(
            f"the model's outputs with a loss are {names}; pass one of them as "
            f"ExampleRanking(output=...), got {request.output!r}"
        )
    return names.index(request.output)


class _Positions(NamedTuple):
    """Tensors of one shape, `[examples, ...]`, with an item for each position."""

    margin: Any
    confidence: Any
    label: Any
    rival: Any
    counts: Any
    """Whether the position has a label at all, or None if they all do."""


class Reader:
    """Knows, from an output's loss, what its labels and predictions mean."""

    def __init__(self, request: MarginRequest, loss: Any) -> None:
        keras = support.load()
        self._ops = keras.ops
        self._key = request.key

        function = getattr(loss, "fn", None)
        known = _BINARY | _CATEGORICAL
        name = next((name for name in known if getattr(keras.losses, name) is function), None)
        self._estimates = any(getattr(keras.losses, name) is function for name in _ESTIMATING)
        self._is_poisson = function is keras.losses.poisson
        options = keras_private.options_of_loss(loss)
        self._axis = options.get("axis", -1)
        self._ignored_class = options.get("ignore_class")
        # None where the loss is not one of Keras's for classes, and shapes must tell.
        self._binary = None if name is None else name in _BINARY
        self._from_logits = request.from_logits
        if self._from_logits is None and name is not None:
            self._from_logits = known[name] or bool(options.get("from_logits"))

    def measure(self, y_true: Any, y_pred: Any, sample_weight: Any, losses: Any) -> dict[str, Any]:
        """Return `{key: {task: array}}`, where the array is `[examples, len(COLUMNS)]`."""
        if losses is None or not len(losses.shape) or not hasattr(y_pred, "shape"):
            raise ValueError(
                "ExampleRanking needs a loss on one tensor that returns a value for each example; "
                "leave the mean over the batch to Keras, as keras.losses.mean_squared_error does"
            )
        # Keras keeps these on the very tensors, so look before anything is converted.
        masks = [keras_private.mask_of(y_pred), keras_private.mask_of(losses)]
        logits = keras_private.logits_of(y_pred)
        if sample_weight is not None:
            masks.append(self._float(sample_weight) != 0)
        masks = [mask for mask in masks if mask is not None]

        y_true, losses = self._float(y_true), self._float(losses)
        if self._from_logits is None:
            task, columns = REGRESSION, self._of_regression(y_true, y_pred, losses, masks)
        else:
            positions = self._positions(y_true, self._float(y_pred), logits)
            task, columns = CLASSIFICATION, self._of_classification(positions, losses, masks)
        return {self._key: {task: self._ops.stack(columns, axis=1)}}

    def _float(self, tensor: Any) -> Any:
        ops = self._ops
        return ops.cast(ops.stop_gradient(ops.convert_to_tensor(tensor)), "float32")

    # At each position

    def _positions(self, y_true: Any, y_pred: Any, logits: Any) -> _Positions:
        ops = self._ops
        binary = self._binary
        if binary is None:
            binary = len(y_pred.shape) == 1 or y_pred.shape[-1] == 1

        if logits is not None:  # of a final softmax or sigmoid, and exact where that saturates
            logits = self._float(logits)
        elif self._from_logits:
            logits = y_pred
        elif binary:
            probabilities = ops.clip(y_pred, _NEAR_ZERO, _NEAR_ONE)
            logits = ops.log(probabilities) - ops.log1p(-probabilities)
        else:
            logits = ops.log(ops.maximum(y_pred, _NEAR_ZERO))

        if binary:
            return self._binary_positions(y_true, logits)
        return self._categorical_positions(y_true, logits)

    def _binary_positions(self, y_true: Any, logits: Any) -> _Positions:
        ops = self._ops
        if len(logits.shape) > 1 and logits.shape[-1] == 1:
            logits = logits[..., 0]
        label = ops.cast(self._align(y_true, logits) > 0.5, "float32")
        margin = logits * (2 * label - 1)
        return _Positions(margin, ops.sigmoid(margin), label, 1 - label, counts=None)

    def _categorical_positions(self, y_true: Any, logits: Any) -> _Positions:
        ops = self._ops
        same_rank = len(y_true.shape) == len(logits.shape)
        if self._axis != -1:
            logits = ops.moveaxis(logits, self._axis, -1)
            y_true = ops.moveaxis(y_true, self._axis, -1) if same_rank else y_true

        counts = None
        if same_rank and y_true.shape[-1] != 1:  # one-hot, or smoothed; padding is all zeros
            label = ops.cast(ops.argmax(y_true, axis=-1), "float32")
            counts = ops.max(y_true, axis=-1) > 0
        else:
            label = y_true[..., 0] if same_rank else y_true
            if self._ignored_class is not None:
                counts = label != self._ignored_class

        is_label = label[..., None] == ops.arange(ops.shape(logits)[-1], dtype="float32")
        of_others = ops.where(is_label, -float("inf"), logits)
        of_label = ops.max(ops.where(is_label, logits, -float("inf")), axis=-1)
        margin = of_label - ops.max(of_others, axis=-1)
        confidence = ops.exp(of_label - ops.logsumexp(logits, axis=-1))
        rival = ops.cast(ops.argmax(of_others, axis=-1), "float32")
        return _Positions(margin, confidence, label, rival, counts)

    # For each example

    def _of_classification(self, at: _Positions, losses: Any, masks: list[Any]) -> list[Any]:
        ops = self._ops
        if at.counts is not None:
            masks = [*masks, at.counts]
        counts = self._counted(masks, at.margin)
        loss = self._mean(losses, self._counted(masks, losses))
        if len(at.margin.shape) == 1:
            labels = SINGLE_LABEL * ops.cast(counts, "float32")
            return [labels, loss, at.margin, at.confidence, at.label, at.rival]

        axes = _position_axes(at.margin)
        margins = ops.where(counts, at.margin, float("inf"))
        is_worst = margins == ops.min(margins, axis=axes, keepdims=True)
        return [
            ops.sum(ops.cast(counts, "float32"), axis=axes),
            loss,
            ops.min(margins, axis=axes),
            self._mean(at.confidence, counts),
            ops.max(ops.where(is_worst, at.label, -1.0), axis=axes),
            ops.max(ops.where(is_worst, at.rival, -1.0), axis=axes),
        ]

    def _of_regression(self, y_true: Any, y_pred: Any, losses: Any, masks: list[Any]) -> list[Any]:
        ops = self._ops
        if self._is_poisson:
            losses = self._above_poisson_minimum(y_true, losses)
        counts = self._counted(masks, losses)
        loss = self._mean(losses, counts)
        labels = ops.cast(counts, "float32")
        if len(losses.shape) > 1:
            labels = ops.sum(labels, axis=_position_axes(losses))

        nothing = ops.full_like(loss, float("nan"))
        if any(size != 1 for size in y_true.shape[1:]):
            return [labels, loss, nothing, nothing, nothing, nothing]
        label, squared_error = self._align(y_true, loss), nothing
        if self._estimates:
            squared_error = ops.square(self._align(self._float(y_pred), loss) - label)
        return [SINGLE_LABEL * labels, loss, squared_error, nothing, label, nothing]

    def _above_poisson_minimum(self, y_true: Any, losses: Any) -> Any:
        """Take off the loss of a perfect prediction, which would favour the largest counts."""
        ops = self._ops
        minimum = y_true - y_true * ops.log(ops.maximum(y_true, _NEAR_ZERO))
        while len(minimum.shape) > len(losses.shape):
            minimum = ops.mean(minimum, axis=-1)
        return ops.maximum(losses - minimum, 0.0)

    def _counted(self, masks: Sequence[Any], like: Any) -> Any:
        """Return whether all the masks allow each item of `like`."""
        ops = self._ops
        counts = ops.ones_like(like, dtype="bool")
        for mask in masks:
            counts = ops.logical_and(counts, self._align(ops.cast(mask, "bool"), like))
        return counts

    def _align(self, tensor: Any, like: Any) -> Any:
        """Give a tensor the rank of `like`, by adding axes at its end or taking their maximum."""
        while len(tensor.shape) < len(like.shape):
            tensor = tensor[..., None]
        while len(tensor.shape) > len(like.shape):
            is_mask = "bool" in str(tensor.dtype)
            tensor = self._ops.any(tensor, axis=-1) if is_mask else self._ops.max(tensor, axis=-1)
        return tensor

    def _mean(self, values: Any, counts: Any) -> Any:
        """Return each example's mean over the positions that count."""
        if len(values.shape) == 1:
            return values
        ops, axes = self._ops, _position_axes(values)
        total = ops.sum(ops.where(counts, values, 0.0), axis=axes)
        return total / ops.maximum(ops.sum(ops.cast(counts, "float32"), axis=axes), 1.0)


def _position_axes(tensor: Any) -> tuple[int, ...]:
    return tuple(range(1, len(tensor.shape)))
