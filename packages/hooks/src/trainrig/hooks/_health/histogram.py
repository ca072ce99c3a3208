"""A histogram of magnitudes from which the result of a cast to a narrower float can be read.

Bins follow the bits of float32: 8 of exponent and 23 of mantissa. A bin per exponent would nearly
do, but float16 overflows from 65520, which is inside one. So each exponent is split at the
mantissas where some cast changes its outcome. The shares are then exact, and stay so after scaling
by a power of two, which only moves the exponent.
"""

import functools

import torch
from torch import Tensor

EXPONENTS = 256
EXPONENT_BIAS = 127
MANTISSA_BITS = 23
_MANTISSA_MASK = (1 << MANTISSA_BITS) - 1

# The first mantissa of each bin of an exponent.
_EDGES = [
    0,
    1,  # half the smallest subnormal rounds to zero, and anything more does not
    (1 << 15) + 1,  # the same for bfloat16, where that half is a float32 subnormal
    (13 << 19) + 1,  # float8_e4m3fn rounds up to 464 to its largest value
    7 << 20,  # float8_e5m2 overflows from here
    255 << 15,  # bfloat16 does from here
    2047 << 12,  # and float16 from here
]
BINS_PER_EXPONENT = len(_EDGES)
_LOW_BITS = 12  # every edge is a multiple of 2**12, or one more
CHUNK_SIZE = 1 << 20  # bounds the scratch memory
_SMALLEST_FLOAT32 = 2.0**-149
_LARGEST_FLOAT32 = torch.finfo(torch.float32).max


def histogram(values: Tensor) -> Tensor:
    """Count `values` into the bins of `bin_floors()`, on their device and without a sync."""
    counts = torch.zeros(EXPONENTS * BINS_PER_EXPONENT, dtype=torch.int64, device=values.device)
    one = counts.new_ones(())
    bin_of_span = _bin_of_span(values.device)
    for chunk in values.reshape(-1).split(CHUNK_SIZE):
        bits = float32_magnitudes(chunk).view(torch.int32)
        exponents = (bits >> MANTISSA_BITS) & (EXPONENTS - 1)
        mantissas = bits & _MANTISSA_MASK
        spans = (mantissas >> _LOW_BITS) + ((mantissas + ((1 << _LOW_BITS) - 1)) >> _LOW_BITS)
        bins = bin_of_span.index_select(0, spans).add_(exponents, alpha=BINS_PER_EXPONENT)
        counts.scatter_add_(0, bins, one.expand_as(bins))  # `bincount` would wait for the device
    return counts


@functools.cache
def _bin_of_span(device: torch.device) -> Tensor:
    """Return the bin of each span of mantissas, since a table is ten times as quick as a search.

    Span `2 * k` is the mantissa `k << _LOW_BITS`, and span `2 * k + 1` is all up to the next.
    """
    spans = torch.arange(2 << (MANTISSA_BITS - _LOW_BITS), device="cpu")
    first_mantissas = ((spans // 2) << _LOW_BITS) + spans % 2
    edges = torch.tensor(_EDGES[1:], device="cpu")
    return torch.bucketize(first_mantissas, edges, right=True).to(device)


def float32_magnitudes(values: Tensor) -> Tensor:
    """Return absolute values. A float64 outside float32's range does not pass for zero or Inf."""
    magnitudes = values.abs()
    if magnitudes.dtype == torch.float64:
        ordinary = magnitudes.isfinite() & (magnitudes > 0)
        clamped = magnitudes.clamp(_SMALLEST_FLOAT32, _LARGEST_FLOAT32)
        magnitudes = torch.where(ordinary, clamped, magnitudes)
    return magnitudes.float()


def bin_floors() -> Tensor:
    """Return the smallest magnitude of each bin, as float64. Zero has the first bin to itself."""
    exponents = torch.arange(EXPONENTS, device="cpu")[:, None]
    bits = (exponents << MANTISSA_BITS) + torch.tensor(_EDGES, device="cpu")
    return bits.flatten().int().view(torch.float32).double()
