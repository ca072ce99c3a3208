"""A histogram of magnitudes from which the result of a cast to a narrower float can be read."""

import torch
from torch import Tensor

# Each float32 exponent is split at the mantissas where a cast changes its outcome, so the shares
# are exact, also after scaling by a power of two.
_EDGES = [
    0,
    1,  # half the smallest subnormal rounds to zero, and anything more does not
    (1 << 15) + 1,  # the same for bfloat16, where that half is a float32 subnormal
    (13 << 19) + 1,  # float8_e4m3fn rounds up to 464 to its largest value
    7 << 20,  # float8_e5m2 overflows from here
    255 << 15,  # bfloat16
    2047 << 12,  # float16
]
_CHUNK = 1 << 20  # bounds the scratch memory
_FLOAT32 = torch.finfo(torch.float32)


def histogram(values: Tensor) -> Tensor:
    """Count `values` into the bins of `bin_floors()`, on their device and without a sync."""
    counts = torch.zeros(256 * len(_EDGES), dtype=torch.int64, device=values.device)
    edges = torch.tensor(_EDGES[1:], dtype=torch.int32).to(values.device, non_blocking=True)
    one = counts.new_ones(())
    for chunk in values.reshape(-1).split(_CHUNK):
        size = chunk.abs()
        if size.dtype == torch.float64:
            ordinary = size.isfinite() & (size > 0)
            size = torch.where(ordinary, size.clamp(2.0**-149, _FLOAT32.max), size)
        bits = size.float().view(torch.int32)
        bins = torch.bucketize(bits & 0x7FFFFF, edges, right=True)
        bins.add_(bits >> 23 & 255, alpha=len(_EDGES))
        counts.scatter_add_(0, bins, one.expand_as(bins))
    return counts


def bin_floors() -> Tensor:
    """Return the smallest magnitude of each bin, as float64. Zero has the first bin to itself."""
    bits = (torch.arange(256, device="cpu")[:, None] << 23) + torch.tensor(_EDGES, device="cpu")
    return bits.flatten().int().view(torch.float32).double()
