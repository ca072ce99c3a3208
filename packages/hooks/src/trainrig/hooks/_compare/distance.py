"""How far apart two tensors are, whatever their dtypes, devices and masks."""

import math

import torch
from torch import Tensor


def dense(tensor: Tensor) -> Tensor:
    """Return a quantised, nested or sparse tensor as an ordinary one."""
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.is_nested:
        return tensor.to_padded_tensor(0)
    return tensor.to_dense()


def _masked(tensor: Tensor) -> Tensor:
    """Mark -Inf, and the dtype's lowest value that many models use in its place."""
    lowest = max(torch.finfo(tensor.dtype).min, torch.finfo(torch.float32).min)
    return tensor.float() <= lowest / 2  # a score may have been added to it


def relative_error(got: Tensor, want: Tensor) -> float:
    """Return the relative L2 error; for integers, the share that differ.

    Positions that both mask, or where both hold the same NaN or Inf, are left out. A NaN or Inf in
    only one of them gives an infinite error.

    >>> relative_error(torch.tensor([3.0, 5.0, -math.inf]), torch.tensor([3.0, 4.0, -math.inf]))
    0.2
    """
    got = got.to(want.device)
    if want.is_complex() and got.is_complex():
        got = torch.view_as_real(got.resolve_conj())
        want = torch.view_as_real(want.resolve_conj())
    if not (want.is_floating_point() and got.is_floating_point()):
        return float((got != want).sum()) / max(1, want.numel())

    both_masked = (_masked(got) & _masked(want)).cpu()
    got, want = got.cpu().double(), want.cpu().double()  # not every device has float64
    both_nan = got.isnan() & want.isnan()
    same_inf = got.isinf() & (got == want)
    left_out = both_masked | both_nan | same_inf
    got, want = got.masked_fill(left_out, 0), want.masked_fill(left_out, 0)

    difference = float((got - want).norm())
    if not math.isfinite(difference):
        return math.inf
    # Against a reference of zeros, any other result has an error of 1.
    size = float(want.norm()) or float(got.norm()) or 1
    return difference / size


def cast(want: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copy `want`, without letting one layer's overflow become the next layer's error.

    A finite 1e8 becomes 65504 in float16, and not Inf.
    """
    if want.is_floating_point() and torch.finfo(dtype).max < torch.finfo(want.dtype).max:
        limit = torch.finfo(dtype).max
        want = torch.where(want.isfinite(), want.clamp(-limit, limit), want)
    return want.to(device, dtype, copy=True)
