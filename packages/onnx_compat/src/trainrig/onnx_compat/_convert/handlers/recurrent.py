"""The native LSTM, GRU and RNN nodes that `_recurrent.py` marks while tracing."""

import json
from collections.abc import Sequence

import numpy as np

from .builder import Builder, Op, Value
from .registry import handles


def _pick_steps(b: Builder, x: Value, steps: Value) -> Value:
    """From x of shape (time, batch, features), take for each sequence the steps given for it."""
    length, batch, width = x.sizes()
    return x.reshape([length * batch, width]).take(steps * batch + b.arange(batch))


@handles("NativeRecurrence")
def recurrence(b: Builder, op: Op) -> Sequence[Value]:
    """Take time-major inputs and weights in ONNX's layout.

    Return the last output, all outputs, and the final states.
    """
    settings, sequence, kernel, recurrent_kernel, bias, *states = op.inputs
    attributes = json.loads(settings.static("configuration").item())
    kind, masking = attributes.pop("kind"), attributes.pop("masking")

    def run(sequence: Value, lengths: Value | None) -> list[Value]:
        operands = [sequence, kernel, recurrent_kernel, bias, lengths]
        operands += [state.unsqueeze(0) for state in states]
        outputs, *final = b.node(kind, operands, attr=attributes, output_count=1 + len(states))
        return [outputs.squeeze(1), *(state.squeeze(0) for state in final)]

    if masking is None:
        outputs, *final = run(sequence, None)
        return [final[0], outputs, *final]

    # ONNX only knows padding at the end, so move each sequence's unmasked steps to the front.
    mask = states.pop()
    length, batch = mask.sizes()
    seen = b.op("CumSum", mask.cast(np.int64), 0)
    order = b.op(
        "ScatterElements",
        b.const(0, np.int64).expand([length + 1, batch]),
        b.where(mask, seen - 1, length),
        b.arange(length).unsqueeze(1).expand([length, batch]),
    ).slice(0, length, 0)
    lengths = seen.take(-1)
    packed = _pick_steps(b, sequence, order.declare(mask.shape))
    outputs, *final = run(packed, b.op("Max", lengths, 1).cast(np.int32))
    # A masked step gives zeros or repeats the previous output; before the first, that is zeros.
    outputs = b.pad(outputs, [1, 0, 0], [0, 0, 0])
    source = seen * mask.cast(np.int64) if masking == "zeros" else seen
    ran = (lengths > 0).unsqueeze(1)
    return [
        _pick_steps(b, outputs, source.take(-1)),
        _pick_steps(b, outputs, source),
        *(b.where(ran, after, before) for after, before in zip(final, states, strict=True)),
    ]
