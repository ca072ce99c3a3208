"""Writes ONNX's LSTM, GRU and RNN nodes for the Keras layers that were marked while tracing.

tf2onnx would write most such layers as a Loop, which is slower.

Keras can mask any steps of a sequence. ONNX only takes a length for each, and ignores the steps
after it. So the unmasked steps are *packed* to the front, and their outputs are moved back
afterward. With a, b, c for the inputs and A, B, C for their outputs:

    input                  -  a  -  b  c
    steps seen so far      0  1  1  2  3
    packed                 a  b  c  -  -
    output, "zeros"        0  A  0  B  C
    output, "repeat"       0  A  A  B  C
"""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..builder import Builder, Op, Size, Value
from ..registry import handles


@dataclasses.dataclass(frozen=True)
class _Layer:
    """A recurrent layer in ONNX's terms."""

    kind: str  # "LSTM", "GRU" or "RNN".
    attributes: dict[str, Any]
    weights: list[Value]  # The kernel, the recurrent kernel and the bias.
    initial_states: list[Value]

    def run(self, b: Builder, sequence: Value, lengths: Value | None) -> tuple[Value, list[Value]]:
        """Add the node. Return the output of every step, and the final states.

        A sequence of length 0 runs one step, whose results the caller has to ignore.
        """
        step_taints = self._taints(b, sequence, lengths)
        last_taint = step_taints.take(-1)

        # An empty batch or sequence aborts onnxruntime. So an axis of size 0 gets one entry, which
        # is cut off again.
        steps, rows, _ = sequence.sizes()
        extra_steps, extra_rows = _one_if_empty(steps), _one_if_empty(rows)

        # ONNX's states and outputs have an axis for the directions, of which there is one here.
        states = [_padded(state, extra_rows).unsqueeze(0) for state in self.initial_states]
        if lengths is not None:
            lengths = b.op("Max", _padded(lengths, extra_rows), 1).cast(np.int32)
        outputs, *final_states = b.node(
            self.kind,
            [_padded(sequence, extra_steps, extra_rows), *self.weights, lengths, *states],
            attr=self.attributes,
            output_count=1 + len(states),
        )

        units = self.attributes["hidden_size"]
        outputs = _cut(outputs.squeeze(1), steps, rows) + step_taints
        finals = [_cut(state.squeeze(0), rows) + last_taint for state in final_states]
        return outputs.declare([steps, rows, units]), [x.declare([rows, units]) for x in finals]

    def _taints(self, b: Builder, sequence: Value, lengths: Value | None) -> Value:
        """Return NaN for each step from a sequence's first NaN on, and 0 for the others.

        onnxruntime clips the gates, which turns NaN into a number. Adding this puts it back. The
        shape is (time, batch, 1).
        """

        def taint(x: Value) -> Value:
            # A sum of magnitudes is NaN only if an element is, and Min keeps just that.
            return b.op("Min", abs(x).reduce("Sum", axis=x.rank - 1, keep=True), 0)

        taints = taint(sequence)
        if lengths is not None:
            is_used = b.arange(sequence.size(0)).unsqueeze(1) < lengths
            taints = b.where(is_used.unsqueeze(2), taints, 0)
        taints = b.op("CumSum", taints, b.const(0, np.int64))
        for state in self.initial_states:
            if state.producer.type != "Fill":  # The default, which is zeros.
                taints = taints + taint(state)
        return taints


def _one_if_empty(size: Size) -> Size:
    return size.eq(0).cast(np.int64) if isinstance(size, Value) else 0


def _padded(x: Value, *amounts: Size) -> Value:
    """Add zeros at the ends of the first axes."""
    if not any(isinstance(amount, Value) for amount in amounts):
        return x
    return x.b.pad(x, before=[0] * x.rank, after=[*amounts, *[0] * (x.rank - len(amounts))])


def _cut(x: Value, *sizes: Size) -> Value:
    """Cut the first axes back to these sizes."""
    if not any(isinstance(size, Value) for size in sizes):
        return x
    return x.b.op("Slice", x, x.b.vector([0] * len(sizes)), x.b.vector(sizes))


@handles("NativeRecurrence")
def recurrence(b: Builder, op: Op) -> Sequence[Value]:
    """Return the last output, the outputs of all steps, and the final states.

    The inputs are the settings as JSON, the time-major sequence, three weights in ONNX's layout,
    the initial states, and a time-major mask if the settings name a kind of masking. The settings
    other than "kind" and "masking" are attributes of the ONNX node.
    """
    settings, sequence, kernel, recurrent_kernel, bias, *rest = op.inputs
    attributes = json.loads(settings.static("configuration").item())
    kind = attributes.pop("kind")
    masking = attributes.pop("masking")
    weights = [kernel, recurrent_kernel, bias]

    if masking is None:
        layer = _Layer(kind, attributes, weights, initial_states=rest)
        outputs, final_states = layer.run(b, sequence, lengths=None)
        last_output = final_states[0]  # In all three kinds, the first state is the output.
        return [last_output, outputs, *final_states]

    *initial_states, mask = rest
    layer = _Layer(kind, attributes, weights, initial_states)
    return _run_masked(b, layer, sequence, mask, masked_steps_give_zeros=masking == "zeros")


def _run_masked(
    b: Builder, layer: _Layer, sequence: Value, mask: Value, *, masked_steps_give_zeros: bool
) -> list[Value]:
    seen = b.op("CumSum", mask.cast(np.int64), 0)
    lengths = seen.take(-1).declare(mask.shape[1:])
    packed = _pick_steps(b, sequence, _packing_order(b, mask, seen)).declare(sequence.shape)
    outputs, final_states = layer.run(b, packed, lengths)

    # With a step of zeros in front, `seen` is the index of each step's latest output.
    outputs = b.pad(outputs, before=[1, 0, 0], after=[0, 0, 0])
    source = seen
    if masked_steps_give_zeros:
        source = seen * mask.cast(np.int64)
    results = [_pick_steps(b, outputs, source.take(-1)), _pick_steps(b, outputs, source)]

    has_run = (lengths > 0).unsqueeze(1)
    for final, initial in zip(final_states, layer.initial_states, strict=True):
        results.append(b.where(has_run, final, initial))
    return results


def _packing_order(b: Builder, mask: Value, seen: Value) -> Value:
    """Return the times of each sequence's unmasked steps, followed by zeros: 1 3 4 0 0 above."""
    length, batch = mask.sizes()
    times = b.arange(length).unsqueeze(1).expand([length, batch])
    # The masked steps all go to a spare row at the end, which is cut off.
    destinations = b.where(mask, seen - 1, length)
    order = b.op("ScatterElements", b.full([length + 1, batch], 0, np.int64), destinations, times)
    return order.slice(0, length, axis=0).declare(mask.shape)


def _pick_steps(b: Builder, x: Value, steps: Value) -> Value:
    """Return y[..., i] = x[steps[..., i], i], for x of shape (time, batch, features)."""
    length, batch, features = x.sizes()
    rows = x.reshape([length * batch, features])
    return rows.take(steps * batch + b.arange(batch))
