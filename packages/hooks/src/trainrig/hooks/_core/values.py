"""The floating-point numbers inside any kind of tensor."""

import math

import torch
from torch import Tensor

from . import torch_private

# torch has reductions for these; the 8-bit floats must be widened first.
REDUCIBLE = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_STRIDED = torch.strided


def floats(tensor: Tensor) -> Tensor | None:
    """Return a dense, real, detached view of the numbers that this process holds, if any."""
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.is_meta:
        return None
    if torch_private.is_batched(tensor):
        return None
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):  # a DTensor, whose own reductions would communicate
        tensor = tensor.to_local()
    if tensor.layout == torch.sparse_coo:
        tensor = torch_private.sparse_values(tensor)
    elif tensor.is_mkldnn:
        tensor = tensor.to_dense()
    elif tensor.is_nested or tensor.layout != torch.strided:
        tensor = tensor.values()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    return tensor if tensor.numel() else None


def widened(values: Tensor) -> Tensor:
    return values if values.dtype in REDUCIBLE else values.float()


def is_allocated(tensor: Tensor) -> bool:
    """Tell whether a tensor may be read. FSDP frees the memory of weights between their uses."""
    dense = type(tensor) is Tensor and tensor.layout is _STRIDED and tensor.numel() > 0
    return not dense or tensor.untyped_storage().nbytes() > 0


def all_finite(values: Tensor) -> bool:
    if not is_allocated(values):
        return True
    # Ten times cheaper than isfinite().all(), and unlike a sum it cannot overflow.
    low, high = torch.aminmax(widened(values))
    return math.isfinite(low) and math.isfinite(high)


def non_finite(values: Tensor) -> Tensor:
    return ~widened(values).isfinite()
