"""The floating-point numbers inside any kind of tensor."""

import math
import sys

import torch
from torch import Tensor, nn

from . import torch_private

# torch has reductions for these; the 8-bit floats must be widened first.
REDUCIBLE = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_PLAIN_CLASSES = (Tensor, nn.Parameter)


def floats(tensor: Tensor) -> Tensor | None:
    """Return a dense, real, detached view of the numbers that this process holds, if any.

    That is the local shard of a DTensor, the stored values of a sparse or nested tensor, and both
    parts of a complex one. Integers, empty tensors, meta tensors and batched gradients give None.
    """
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.is_meta:
        return None
    if torch_private.is_batched(tensor):
        return None

    tensor = tensor.detach()
    if is_distributed(tensor):  # its own reductions would communicate
        tensor = tensor.to_local()  # type: ignore[attr-defined]
    if tensor.layout == torch.sparse_coo:
        tensor = torch_private.sparse_values(tensor)
    elif tensor.is_mkldnn:
        tensor = tensor.to_dense()
    elif tensor.is_nested or tensor.layout != torch.strided:
        tensor = tensor.values()
    if tensor.is_complex():
        # `view_as_real` refuses a lazily conjugated tensor. Conjugating again gives the plain one.
        if tensor.is_conj():
            tensor = tensor.conj()
        tensor = torch.view_as_real(tensor)
    return tensor if tensor.numel() else None


def is_distributed(tensor: Tensor) -> bool:
    """Tell a DTensor, without importing `torch.distributed.tensor`."""
    if type(tensor) in _PLAIN_CLASSES:  # nearly all are, and this test is the quickest
        return False
    home = sys.modules.get("torch.distributed.tensor")
    return home is not None and isinstance(tensor, home.DTensor)


def widened(values: Tensor) -> Tensor:
    """Return `values` in a dtype that torch can reduce."""
    return values if values.dtype in REDUCIBLE else values.float()


def is_allocated(tensor: Tensor) -> bool:
    """Tell whether a tensor may be read. FSDP frees the memory of weights between their uses."""
    needs_memory = type(tensor) is Tensor and tensor.layout is torch.strided and tensor.numel() > 0
    return not needs_memory or tensor.untyped_storage().nbytes() > 0


def all_finite(values: Tensor) -> bool:
    """Tell whether `values`, a result of `floats`, are all finite. This waits for the device."""
    if not is_allocated(values):
        return True
    # Ten times cheaper than isfinite().all(), and unlike a sum it cannot overflow.
    low, high = torch.aminmax(widened(values))
    return math.isfinite(low) and math.isfinite(high)


def non_finite(values: Tensor) -> Tensor:
    """Mark the elements that are NaN or Inf."""
    return ~widened(values).isfinite()


def dtype_name(dtype: torch.dtype) -> str:
    """Return "float16" for `torch.float16`."""
    return str(dtype).removeprefix("torch.")
