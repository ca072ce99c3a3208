"""The handlers of the arithmetic ops that may end a pattern of several.

Each asks the patterns in turn. Most products, quotients and sums end none, and go to tf2onnx.
"""

from collections.abc import Sequence

from .builder import Builder, Op, Value
from .convolution.forward import bias_of_1d_convolution
from .elementwise import activations, normalization
from .registry import Handler, handles

_PATTERNS: dict[str, list[Handler]] = {
    "AddV2": [bias_of_1d_convolution, normalization.shifted],
    "BiasAdd": [bias_of_1d_convolution],
    "Mul": [activations.gelu, activations.approximate_gelu, normalization.scaled],
    "RealDiv": [activations.hard_activations, normalization.scaled],
}


@handles(*_PATTERNS)
def end_of_pattern(b: Builder, op: Op) -> Value | Sequence[Value] | None:
    """Return what the first pattern that matches writes."""
    for pattern in _PATTERNS[op.type]:
        if (result := pattern(b, op)) is not None:
            return result
    return None
