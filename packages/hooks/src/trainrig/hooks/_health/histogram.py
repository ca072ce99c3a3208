"""A histogram of magnitudes from which the result of a cast to a narrower float can be read.

Bins follow the bits of float32: 8 of exponent and 23 of mantissa. A bin per exponent would nearly
do, but float16 overflows from 65520, which is inside one. So each exponent is split at the
mantissas where some cast changes its outcome. The shares are then exact, and stay so after scaling
by a power of two, which only moves the exponent.
"""

import torch
from torch import Tensor

EXPONENTS = 256
EXPONENT_BIAS = 127
_MANTISSA_BITS = 23
_MANTISSA_MASK = (1 << _MANTISSA_BITS) - 1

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
_CHUNK_SIZE = 1 << 20  # bounds the scratch memory
_SMALLEST_FLOAT32 = 2.0**-149
_LARGEST_FLOAT32 = torch.finfo(torch.float32).max


def histogram(values: Tensor) -> Tensor:
    """Count `values` into the bins of `bin_floors()`, on their device and without a sync."""
    counts = torch.zeros(EXPONENTS * len(_EDGES), dtype=torch.int64, device=values.device)
    edges = torch.tensor(_EDGES[1:], dtype=torch.int32).to(values.device, non_blocking=True)
    one = counts.new_ones(())
    for chunk in values.reshape(-1).split(_CHUNK_SIZE):
        bits = _as_float32(chunk.abs()).view(torch.int32)
        exponents = (bits >> _MANTISSA_BITS) & (EXPONENTS - 1)
        bins = torch.bucketize(bits & _MANTISSA_MASK, edges, right=True)
        bins.add_(exponents, alpha=len(_EDGES))
        counts.scatter_add_(0, bins, one.expand_as(bins))  # `bincount` would wait for the device
    return counts


def _as_float32(magnitudes: Tensor) -> Tensor:
    """Cast, without letting a float64 outside float32's range pass for zero or Inf."""
    if magnitudes.dtype == torch.float64:
        ordinary = magnitudes.isfinite() & (magnitudes > 0)
        clamped = magnitudes.clamp(_SMALLEST_FLOAT32, _LARGEST_FLOAT32)
        magnitudes = torch.where(ordinary, clamped, magnitudes)
    return magnitudes.float()


def bin_floors() -> Tensor:
    """Return the smallest magnitude of each bin, as float64. Zero has the first bin to itself."""
    exponents = torch.arange(EXPONENTS, device="cpu")[:, None]
    bits = (exponents << _MANTISSA_BITS) + torch.tensor(_EDGES, device="cpu")
    return bits.flatten().int().view(torch.float32).double()
