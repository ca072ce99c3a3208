"""How far apart two tensors are, whatever their dtypes, devices and masks."""

import math

import torch
from torch import Tensor


def dense(tensor: Tensor) -> Tensor:
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor.to_padded_tensor(0) if tensor.is_nested else tensor.to_dense()


def masked(tensor: Tensor) -> Tensor:
    """Mark -Inf, and the dtype's lowest value that many models use in its place."""
    return tensor.float() <= max(torch.finfo(tensor.dtype).min, torch.finfo(torch.float32).min) / 2


def relative_error(got: Tensor, want: Tensor) -> float:
    """Return the relative L2 error; for integers, the share that differ."""
    got = got.to(want.device)
    if want.is_complex() and got.is_complex():
        got, want = (torch.view_as_real(t.resolve_conj()) for t in (got, want))
    if not (want.is_floating_point() and got.is_floating_point()):
        return float((got != want).sum()) / max(1, want.numel())
    agree = masked(got) & masked(want)
    got, want = got.cpu().double(), want.cpu().double()
    agree = agree.cpu() | (got.isnan() & want.isnan()) | (got.isinf() & (got == want))
    got, want = got.masked_fill(agree, 0), want.masked_fill(agree, 0)
    difference = float((got - want).norm())
    if not math.isfinite(difference):
        return math.inf
    return difference / (float(want.norm()) or float(got.norm()) or 1)


def cast(want: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copy `want`, without letting one layer's overflow become the next layer's error."""
    if want.is_floating_point() and torch.finfo(dtype).max < torch.finfo(want.dtype).max:
        limit = torch.finfo(dtype).max
        want = torch.where(want.isfinite(), want.clamp(-limit, limit), want)
    return want.to(device, dtype, copy=True)
