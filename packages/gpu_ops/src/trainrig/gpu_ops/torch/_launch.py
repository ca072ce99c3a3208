"""Hands plain tensors to the CPU or CUDA kernel, with no copy."""

import functools

import torch
from torch import Tensor

from .. import _cpu, _cuda, _rule
from . import _private

DTYPES = {getattr(torch, name): index for index, name in enumerate(_rule.DTYPES)}

if _cpu.native_kernels and (_entry_points := _private.openmp_entry_points()):
    from .. import _native

    _native.share_openmp(*_entry_points)


@functools.lru_cache(maxsize=1024)
def _job(
    dtype: torch.dtype, shape: torch.Size, axes: tuple[int, ...], p: float
) -> tuple[int, tuple[int, ...], tuple[int, ...], int, float]:
    return DTYPES[dtype], shape, _rule.unit_strides(shape, axes), _rule.threshold(p), _rule.scale(p)


def readable_seed(seed: Tensor, x: Tensor) -> int | Tensor:
    """Return the tensor if it is on x's GPU, where the kernel reads it, and otherwise its value."""
    return seed if x.is_cuda and seed.device == x.device else int(seed)


def launch(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    p: float,
    seed: int | Tensor,
    offset: int,
    axes: tuple[int, ...],
    inplace: bool = False,
) -> Tensor:
    """Return residual + dropout(x + bias), where the units are row-major over `axes`.

    A `seed` tensor is on x's GPU; see `readable_seed`.
    """
    out = x if inplace else torch.empty_like(x)
    shape = x.shape
    job = _job(x.dtype, shape, axes, p)
    source = x.data_ptr(), x.stride()
    target = source if inplace else (out.data_ptr(), out.stride())
    added = None if bias is None else (bias.data_ptr(), bias.expand(shape).stride())
    kept = None if residual is None else (residual.data_ptr(), residual.expand(shape).stride())
    arrays = target, source, added, kept
    if x.is_cpu:
        _cpu.run(torch.get_num_threads(), True, not inplace, *job, seed, offset, *arrays)
        return out
    device, size = x.get_device(), x.element_size()
    pointer, value = (0, seed) if isinstance(seed, int) else (seed.data_ptr(), 0)
    # Returning to the previous device through CuPy would create a context on it, which takes
    # hundreds of megabytes of a GPU that the program may never use. torch's guard creates none.
    with torch.cuda.device(device):
        stream = _private.current_stream(device)
        _cuda.run(device, stream, pointer, size, *job, value, offset, *arrays)
    return out
