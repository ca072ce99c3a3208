"""Histograms of a tensor after the scaling that FP8 training applies before each cast.

A scale brings the largest magnitude of a group of values to the top of the 8-bit range. So nothing
overflows, and what flushes depends on the group. The scales here are for `float8_e4m3fn`. The top
of `float8_e5m2` is exactly 2**7 times as high, so its histogram is the same one, moved.
"""

import math
from collections.abc import Iterator
from typing import Literal, get_args

import torch
from torch import Tensor
from torch.nn.functional import pad

from .histogram import BINS_PER_EXPONENT, CHUNK_SIZE, EXPONENTS, MANTISSA_BITS, float32_magnitudes

Scaling = Literal["tensor", "block", "mx"]
SCALINGS: tuple[Scaling, ...] = get_args(Scaling)

_BLOCK = 128
_MX_BLOCK = 32
_TOP = torch.finfo(torch.float8_e4m3fn).max
# A group of smaller values is scaled as if this were its largest, so that the scale fits float32.
_SMALLEST_MAXIMUM = 2.0**-110
_MANTISSA_MASK = (1 << MANTISSA_BITS) - 1
_INFINITY_BITS = (EXPONENTS - 1) << MANTISSA_BITS
# Each exponent has a bin for the power of two itself, at which flushing ends, and one for the rest.
_BINS = 2 * EXPONENTS


def scaled_histograms(values: Tensor, *, is_weight: bool) -> Tensor:
    """Return a row of counts for each of `SCALINGS`, on the device of `values` and with no sync.

    Blocks run along the last dimension. Those of a weight, or of its gradient, run along all but
    the first, and for `"block"` they are square.
    """
    if is_weight and values.ndim > 1:
        matrix = values.flatten(1)
    else:
        matrix = values.reshape(-1, values.shape[-1] if values.ndim else 1)
    tiles = list(_tiles(matrix))
    largest = torch.stack([_finite(float32_magnitudes(tile)).amax() for tile in tiles]).amax()

    counts = torch.zeros(len(SCALINGS), _BINS, dtype=torch.int64, device=values.device)
    one = counts.new_ones(())
    for tile in tiles:
        magnitudes = float32_magnitudes(tile)
        finite = _finite(magnitudes)
        scaled = (
            finite * _scale(largest),
            _scaled_by_block(finite, _BLOCK if is_weight else 1, _BLOCK, power_of_two=False),
            _scaled_by_block(finite, 1, _MX_BLOCK, power_of_two=True),
        )
        # Inf and NaN go in the last bin, and a value that underflows in the product is still no 0.
        least_bits = magnitudes.view(torch.int32).clamp(max=1)
        least_bits.masked_fill_(magnitudes != finite, _INFINITY_BITS)
        bits = torch.stack(scaled).view(torch.int32).clamp_(min=least_bits).flatten(1)
        bins = (bits >> MANTISSA_BITS).add_((bits + _MANTISSA_MASK) >> MANTISSA_BITS).long()
        counts.scatter_add_(1, bins, one.expand_as(bins))
    return counts


def in_plain_bins(counts: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a row of `scaled_histograms` as `histogram` would count the values scaled to `dtype`.

    A value is placed at the start of its exponent, which has the same outcome in the cast.
    """
    shift = round(math.log2(torch.finfo(dtype).max / _TOP))
    by_exponent = counts.view(EXPONENTS, 2)
    bins = counts.new_zeros(EXPONENTS, BINS_PER_EXPONENT)
    # The first exponent holds zero and the last Inf, and neither moves.
    bins[0, :2], bins[-1, :2] = by_exponent[0], by_exponent[-1]
    bins[1 + shift : -1, :2] = by_exponent[1 : -1 - shift]
    return bins.flatten()


def _tiles(matrix: Tensor) -> Iterator[Tensor]:
    """Split a matrix between its blocks, into parts that bound the scratch memory."""
    rows, columns = matrix.shape
    width = min(columns, CHUNK_SIZE // min(rows, _BLOCK) // _BLOCK * _BLOCK)
    height = max(CHUNK_SIZE // width // _BLOCK, 1) * _BLOCK
    for band in matrix.split(height):
        yield from band.split(width, dim=1)


def _finite(magnitudes: Tensor) -> Tensor:
    return magnitudes.nan_to_num(0, 0, 0)


def _scale(largest: Tensor) -> Tensor:
    # `_TOP / largest` would multiply by a reciprocal, which rounds twice.
    return torch.full_like(largest, _TOP).div_(largest.clamp(min=_SMALLEST_MAXIMUM))


def _scaled_by_block(matrix: Tensor, height: int, width: int, *, power_of_two: bool) -> Tensor:
    rows, columns = matrix.shape
    height, width = min(height, rows), min(width, columns)
    padding = 0, -columns % width, 0, -rows % height
    padded = pad(matrix, padding) if any(padding) else matrix
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    scales = _scale(blocks.amax((1, 3), keepdim=True))
    if power_of_two:  # rounded down, so that the largest value still fits
        scales.view(torch.int32).bitwise_and_(~_MANTISSA_MASK)
    scaled: Tensor = blocks * scales
    return scaled.reshape(padded.shape)[:rows, :columns]
