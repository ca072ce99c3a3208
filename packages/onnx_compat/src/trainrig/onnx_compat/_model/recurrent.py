"""Marks the Keras recurrent layers that ONNX has a native node for, while a model is traced.

The mark is an IdentityN op on the results of Keras's own loop, with the native node's operands as
further inputs. So the traced graph stays correct for TensorFlow, wherever it ends up cached.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from .._core.swap import intercepted
from .._core.types import FIRST_OPSET

MARK = "native_recurrence"

_ACTIVATIONS: dict[Any, tuple[Any, ...]] = {
    keras.activations.tanh: ("Tanh",),
    keras.activations.sigmoid: ("Sigmoid",),
    keras.activations.relu: ("Relu",),
    keras.activations.softsign: ("Softsign",),
    keras.activations.hard_sigmoid: ("HardSigmoid", 1 / 6, 0.5),
    keras.activations.linear: ("Affine", 1.0, 0.0),
}
# The ONNX op, and Keras's gates in ONNX's order.
_CELLS = {
    keras.layers.LSTMCell: ("LSTM", (0, 3, 1, 2)),
    keras.layers.GRUCell: ("GRU", (0, 1, 2)),
    keras.layers.SimpleRNNCell: ("RNN", (0,)),
}


@contextlib.contextmanager
def marking_recurrences(opset: int | None = None) -> Iterator[None]:
    """Mark nothing for an opset that our handlers do not reach; tf2onnx makes a Loop there."""
    active: set[int] = set()

    def marked(
        plain: Callable[..., Any],
        layer: Any,
        sequences: Any,
        initial_state: Any,
        mask: Any,
        training: Any = False,
    ) -> Any:
        if id(layer) in active:  # LSTM and GRU fall back on the method of their base class.
            return plain(layer, sequences, initial_state, mask, training)
        active.add(id(layer))
        try:
            results = plain(layer, sequences, initial_state, mask, training)
        finally:
            active.remove(id(layer))
        mask = next(iter(keras.tree.flatten(mask)), None)  # The others are those of states.
        if training or not _is_native(layer.cell, mask) or tf.executing_eagerly():
            return results
        return _mark(layer, sequences, initial_state, mask, results)

    with contextlib.ExitStack() as stack:
        kinds = keras.layers.LSTM, keras.layers.GRU, keras.layers.RNN
        for kind in () if opset and opset < FIRST_OPSET else kinds:
            stack.enter_context(intercepted(kind, "inner_loop", marked))
        yield


def _activations(cell: Any) -> list[Any]:
    if type(cell) is keras.layers.SimpleRNNCell:
        return [cell.activation]
    repeats = 2 if type(cell) is keras.layers.LSTMCell else 1
    return [cell.recurrent_activation, *[cell.activation] * repeats]


def _is_native(cell: Any, mask: Any) -> bool:
    return (
        type(cell) in _CELLS
        and (mask is None or mask.shape.rank == 2)
        and cell.compute_dtype != "float64"  # onnxruntime has no such kernel.
        and all(activation in _ACTIVATIONS for activation in _activations(cell))
    )


def _mark(layer: Any, sequences: Any, initial_state: Any, mask: Any, results: Any) -> Any:
    cell = layer.cell
    kind, gates = _CELLS[type(cell)]
    activations = [_ACTIVATIONS[activation] for activation in _activations(cell)]
    settings = {"kind": kind, "hidden_size": cell.units, "activations": [a[0] for a in activations]}
    if scaled := [a for a in activations if len(a) > 1]:
        settings["activation_alpha"] = [a[1] for a in scaled]
        settings["activation_beta"] = [a[2] for a in scaled]
    masking = "zeros" if layer.zero_output_for_mask else "repeat"
    settings["masking"] = None if mask is None else masking
    if kind == "GRU":
        settings["linear_before_reset"] = int(cell.reset_after)

    def cast(x: Any) -> Any:
        return keras.ops.cast(keras.ops.convert_to_tensor(x), cell.compute_dtype)

    def in_time(x: Any) -> Any:
        x = tf.transpose(x, [1, 0, 2][: x.shape.rank])
        return tf.reverse(x, [0]) if layer.go_backwards else x

    def reorder(weight: Any) -> Any:
        parts = tf.split(cast(weight), len(gates), axis=-1)
        return tf.concat([parts[gate] for gate in gates], axis=-1)

    width = len(gates) * cell.units
    bias = tf.reshape(reorder(cell.bias if cell.use_bias else tf.zeros([width])), [1, -1])
    operands = [
        tf.constant(json.dumps(settings)),
        in_time(cast(sequences)),
        tf.transpose(reorder(cell.kernel))[None],
        tf.transpose(reorder(cell.recurrent_kernel))[None],
        tf.pad(bias, [[0, 0], [0, 2 * width - bias.shape[1]]]),
        *map(cast, keras.tree.flatten(initial_state)),
        *([] if mask is None else [in_time(tf.cast(mask, tf.bool))]),
    ]
    last, outputs, states = results
    if not layer.return_sequences:  # Keras kept the last step only, and will not read it.
        outputs = tf.zeros([tf.shape(sequences)[0], tf.shape(sequences)[1], cell.units], last.dtype)
    wanted = [last, tf.transpose(outputs, [1, 0, 2]), *keras.tree.flatten(states)]
    last, outputs, *states = tf.identity_n([*wanted, *operands], name=MARK)[: len(wanted)]
    return last, tf.transpose(outputs, [1, 0, 2]), states


def marked_results(op: Any) -> int:
    """Return how many of an op's inputs are the results of a marked loop; 0 for other ops."""
    if op.type != "IdentityN" or not op.name.rpartition("/")[2].startswith(MARK):
        return 0
    return [x.dtype for x in op.inputs].index(tf.string)
