"""Marks the Keras recurrent layers that ONNX has a native node for, while a model is traced.

The mark is an IdentityN op on the results of Keras's own loop, with the native node's operands as
further inputs. So the traced graph stays correct for TensorFlow, wherever it ends up cached, while
the converter can take the operands and drop the loop. The inputs of a mark are:

    last output, all outputs, *final states,                      (the results)
    settings as JSON, X, W, R, B, *initial states, mask if any    (the operands)

X, W, R and B are the sequences, kernel, recurrent kernel and bias, as ONNX lays them out.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from .._core.swap import intercepted
from .._core.types import FIRST_OPSET

MARK = "native_recurrence"
"""The name of the IdentityN op."""


class _Activation(NamedTuple):
    """An activation as ONNX's recurrent ops name it. Some scale by `alpha` and add `beta`."""

    name: str
    alpha: float | None = None
    beta: float | None = None


class _NativeOp(NamedTuple):
    """The ONNX op for one class of Keras cell."""

    kind: str
    gate_order: tuple[int, ...]
    """The position in Keras's weights of each gate, in ONNX's order."""


_ACTIVATIONS = {
    keras.activations.tanh: _Activation("Tanh"),
    keras.activations.sigmoid: _Activation("Sigmoid"),
    keras.activations.relu: _Activation("Relu"),
    keras.activations.softsign: _Activation("Softsign"),
    keras.activations.hard_sigmoid: _Activation("HardSigmoid", alpha=1 / 6, beta=0.5),
    keras.activations.linear: _Activation("Affine", alpha=1.0, beta=0.0),
}
_NATIVE_OPS = {
    # Keras has the gates input, forget, cell, output; ONNX has input, output, forget, cell.
    keras.layers.LSTMCell: _NativeOp("LSTM", gate_order=(0, 3, 1, 2)),
    keras.layers.GRUCell: _NativeOp("GRU", gate_order=(0, 1, 2)),
    keras.layers.SimpleRNNCell: _NativeOp("RNN", gate_order=(0,)),
}


@contextlib.contextmanager
def marking_recurrences(opset: int | None = None) -> Iterator[None]:
    """Mark the recurrent layers that this thread traces. Hold `swap.LOCK`.

    Nothing is marked for an opset that our handlers do not reach; tf2onnx makes a Loop there.
    """
    if opset and opset < FIRST_OPSET:
        yield
        return

    running: set[int] = set()  # The ids of the layers that are inside `inner_loop` now.

    def marked(
        plain: Callable[..., Any],
        layer: Any,
        sequences: Any,
        initial_state: Any,
        mask: Any,
        training: Any = False,
    ) -> Any:
        # LSTM and GRU fall back on the method of their base class, which must not mark again.
        if id(layer) in running:
            return plain(layer, sequences, initial_state, mask, training)
        running.add(id(layer))
        try:
            results = plain(layer, sequences, initial_state, mask, training)
        finally:
            running.remove(id(layer))

        # The first mask is that of the sequences. Any others are those of the states.
        mask = next(iter(keras.tree.flatten(mask)), None)
        if training or not _is_native(layer.cell, mask) or tf.executing_eagerly():
            return results
        return _mark(layer, sequences, initial_state, mask, results)

    with contextlib.ExitStack() as stack:
        for layer_class in (keras.layers.LSTM, keras.layers.GRU, keras.layers.RNN):
            stack.enter_context(intercepted(layer_class, "inner_loop", marked))
        yield


def marked_results(op: Any) -> int:
    """Return how many of an op's inputs are the results of a marked loop; 0 for other ops."""
    if op.type != "IdentityN" or not op.name.rpartition("/")[2].startswith(MARK):
        return 0
    # The settings, which come right after the results, are the only string.
    dtypes = [tensor.dtype for tensor in op.inputs]
    return dtypes.index(tf.string)


def _activations(cell: Any) -> list[Any]:
    """Return a cell's activation functions, in the order in which ONNX lists them."""
    if type(cell) is keras.layers.SimpleRNNCell:
        return [cell.activation]
    if type(cell) is keras.layers.LSTMCell:
        return [cell.recurrent_activation, cell.activation, cell.activation]
    return [cell.recurrent_activation, cell.activation]


def _is_native(cell: Any, mask: Any) -> bool:
    """Tell whether a native node computes what this cell does. For a subclass it may not."""
    return (
        type(cell) in _NATIVE_OPS
        and (mask is None or mask.shape.rank == 2)
        and cell.compute_dtype != "float64"  # onnxruntime has no such kernel.
        and all(activation in _ACTIVATIONS for activation in _activations(cell))
    )


def _mark(layer: Any, sequences: Any, initial_state: Any, mask: Any, results: Any) -> Any:
    """Pass the results of `layer.inner_loop` through a mark, and return them in the same form."""
    operands = _operands(layer, sequences, initial_state, mask)

    last, outputs, states = results
    if not layer.return_sequences:
        # Keras kept the last step only, and will not read it. The native node has every step.
        shape = [tf.shape(sequences)[0], tf.shape(sequences)[1], layer.cell.units]
        outputs = tf.zeros(shape, last.dtype)

    marked = [last, _swap_batch_and_time(outputs), *keras.tree.flatten(states)]
    passed_on = tf.identity_n([*marked, *operands], name=MARK)
    last, outputs, *states = passed_on[: len(marked)]
    return last, _swap_batch_and_time(outputs), states


def _swap_batch_and_time(tensor: Any) -> Any:
    """Keras has the batch first, and ONNX has time first. A mask lacks the third axis."""
    return tf.transpose(tensor, [1, 0, 2][: tensor.shape.rank])


def _operands(layer: Any, sequences: Any, initial_state: Any, mask: Any) -> list[Any]:
    cell = layer.cell
    gate_order = _NATIVE_OPS[type(cell)].gate_order

    def cast(tensor: Any) -> Any:
        return keras.ops.cast(keras.ops.convert_to_tensor(tensor), cell.compute_dtype)

    def in_running_order(tensor: Any) -> Any:
        steps = _swap_batch_and_time(tensor)
        if layer.go_backwards:
            return tf.reverse(steps, [0])
        return steps

    def in_gate_order(weight: Any) -> Any:
        gates = tf.split(cast(weight), len(gate_order), axis=-1)
        return tf.concat([gates[position] for position in gate_order], axis=-1)

    width = len(gate_order) * cell.units
    bias = cell.bias if cell.use_bias else tf.zeros([width])
    bias = tf.reshape(in_gate_order(bias), [1, -1])

    # The leading axis of each weight counts directions, of which a Keras layer has one.
    operands = [
        tf.constant(json.dumps(_settings(layer, is_masked=mask is not None))),
        in_running_order(cast(sequences)),
        tf.transpose(in_gate_order(cell.kernel))[None],
        tf.transpose(in_gate_order(cell.recurrent_kernel))[None],
        # ONNX wants a recurrent bias after the input's. Only a GRU with reset_after has one.
        tf.pad(bias, [[0, 0], [0, 2 * width - bias.shape[1]]]),
        *map(cast, keras.tree.flatten(initial_state)),
    ]
    if mask is not None:
        operands.append(in_running_order(tf.cast(mask, tf.bool)))
    return operands


def _settings(layer: Any, *, is_masked: bool) -> dict[str, Any]:
    """Return the attributes of the native node, and its "kind" and "masking" for the handler."""
    cell = layer.cell
    kind = _NATIVE_OPS[type(cell)].kind
    activations = [_ACTIVATIONS[function] for function in _activations(cell)]
    settings = {
        "kind": kind,
        "hidden_size": cell.units,
        "activations": [activation.name for activation in activations],
    }

    # ONNX lists the parameters of only those activations that take any.
    for activation in activations:
        if activation.alpha is not None:
            settings.setdefault("activation_alpha", []).append(activation.alpha)
            settings.setdefault("activation_beta", []).append(activation.beta)

    # What the output is at a masked step: zeros, or that of the step before.
    if not is_masked:
        settings["masking"] = None
    elif layer.zero_output_for_mask:
        settings["masking"] = "zeros"
    else:
        settings["masking"] = "repeat"

    if kind == "GRU":
        settings["linear_before_reset"] = int(cell.reset_after)
    return settings
