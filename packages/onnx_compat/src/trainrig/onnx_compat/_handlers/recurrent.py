"""The native LSTM, GRU and RNN nodes that `_recurrent.py` marks while tracing."""

import json
from collections.abc import Sequence

from .builder import Builder, Op, Value
from .registry import handles


@handles("NativeRecurrence")
def recurrence(b: Builder, op: Op) -> Sequence[Value]:
    """Take time-major inputs and weights in ONNX's layout; return the outputs and states."""
    settings, sequence, kernel, recurrent_kernel, bias, *states = op.inputs
    attributes = json.loads(settings.static("configuration").item())
    outputs, *final = b.node(
        attributes.pop("kind"),
        [sequence, kernel, recurrent_kernel, bias, None, *(state.unsqueeze(0) for state in states)],
        attr=attributes,
        output_count=1 + len(states),
    )
    return [outputs.squeeze(1), *(state.squeeze(0) for state in final)]
