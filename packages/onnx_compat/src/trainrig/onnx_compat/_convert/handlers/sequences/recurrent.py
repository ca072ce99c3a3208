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

from ..builder import Builder, Op, Value
from ..registry import handles


@dataclasses.dataclass(frozen=True)
class _Layer:
    """A recurrent layer in ONNX's terms."""

    kind: str  # "LSTM", "GRU" or "RNN".
    attributes: dict[str, Any]
    weights: list[Value]  # The kernel, the recurrent kernel and the bias.
    initial_states: list[Value]

    def run(self, b: Builder, sequence: Value, lengths: Value | None) -> tuple[Value, list[Value]]:
        """Add the node. Return the output of every step, and the final states."""
        # ONNX's states and outputs have an axis for the directions, of which there is one here.
        states = [state.unsqueeze(0) for state in self.initial_states]
        outputs, *final_states = b.node(
            self.kind,
            [sequence, *self.weights, lengths, *states],
            attr=self.attributes,
            output_count=1 + len(states),
        )
        return outputs.squeeze(1), [state.squeeze(0) for state in final_states]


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
    lengths = seen.take(-1)
    packed = _pick_steps(b, sequence, _packing_order(b, mask, seen))
    # A sequence that is masked throughout runs one step, whose results are then ignored.
    outputs, final_states = layer.run(b, packed, b.op("Max", lengths, 1).cast(np.int32))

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
