"""The losses that TensorFlow fuses with their softmax.

tf2onnx exponentiates the raw logits, which overflows float32 from 89 on. ONNX's LogSoftmax
subtracts their maximum first.
"""

from collections.abc import Sequence

import numpy as np

from ..builder import Builder, Op, Value
from ..registry import handles


@handles("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits")
def cross_entropy(b: Builder, op: Op) -> Sequence[Value]:
    """Return -sum(labels log softmax(logits)) for each row, and its gradient by the logits.

    The logits have shape (batch, classes). So have the labels, except in the sparse op, which takes
    one class number for each row.
    """
    logits, labels = op.inputs
    log_probabilities = b.op("LogSoftmax", logits, axis=-1)
    if op.type.startswith("Sparse"):
        classes = b.arange(logits.size(1))
        is_label = labels.cast(np.int64).unsqueeze(1).eq(classes)
        # A product would make NaN of a masked class, whose logit is -inf.
        terms = b.where(is_label, log_probabilities, 0)
        labels = is_label.cast(log_probabilities.dtype)
    else:
        terms = log_probabilities * labels
    loss = -terms.reduce("Sum", axis=1)
    gradient = b.op("Exp", log_probabilities) - labels
    return loss, gradient
