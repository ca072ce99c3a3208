"""Ops that work on each element alone, with TensorFlow's rules for signs, zeros, NaN and infinity.

floats        sign bits, infinities, `atan2`, `nextafter`, rounding
division      quotients and remainders
logarithms    `log1p`, `expm1` and their kin
comparisons   `where`, and comparisons of integers
bitwise       bit operations and bitcasts
activations   gelu and the hard sigmoid, recognised among the ops that spell them
normalization layer and RMS normalization, likewise
sigmoid       the sigmoid's tail
quantization  fake quantization

ONNX computes both choices of a Where. So a handler here works out the ordinary formula everywhere,
lets it give NaN where it does not apply, and then selects the special cases over it.

The functions without `@handles`, such as `floats.atan2`, are formulas that other folders share.
"""

from . import bitwise, comparisons, division, floats, logarithms, quantization, sigmoid

__all__ = [
    "bitwise",
    "comparisons",
    "division",
    "floats",
    "logarithms",
    "quantization",
    "sigmoid",
]
