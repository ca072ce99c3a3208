"""Hands plain tensors to the CPU or CUDA kernel, with no copy."""

import functools

import torch
from torch import Tensor, empty_like, get_num_threads  # a lookup in `torch` is slow for a module

from .. import _checks, _cpu, _cuda, _job, _rule
from . import _private

# Each dtype that the kernels take, and the number by which they know it.
DTYPES = {getattr(torch, name): index for index, name in enumerate(_rule.DTYPES)}

# All that decides a mask: p, the seed, the offset, and the axes over which units are row-major.
# It is built at every call, where a named tuple would cost too much.
Mask = tuple[float, int | Tensor, int, tuple[int, ...]]


def launch(x: Tensor, mask: Mask) -> Tensor:
    """Return dropout(x), unseen by autograd and with nothing checked.

    This is `launch_fused` for the usual case, with its helpers written out. A seed that is a tensor
    has to be on x's GPU; see `readable_seed`.
    """
    p, seed, offset, axes = mask
    job = _job.describe(DTYPES[x.dtype], x.shape, axes, p)
    out = empty_like(x)
    operands = (out.data_ptr(), out.stride()), (x.data_ptr(), x.stride()), None, None
    if x.is_cpu:
        threads = get_num_threads()
        _cpu.run(job, seed, offset, operands, threads=threads, is_torch=True, new_output=True)
    else:
        _run_on_cuda(x, job, seed, offset, operands)
    return out


def launch_fused(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, mask: Mask, *, inplace: bool = False
) -> Tensor:
    """As `launch`, for residual + dropout(x + bias)."""
    p, seed, offset, axes = mask
    shape = x.shape
    job = _job.describe(DTYPES[x.dtype], shape, axes, p)
    out = x if inplace else empty_like(x)
    operands = operand(out), operand(x), _broadcast(bias, shape), _broadcast(residual, shape)
    run(x, job, seed, offset, operands, new_output=not inplace)
    return out


def operand(tensor: Tensor) -> _job.Operand:
    return tensor.data_ptr(), tensor.stride()


def _broadcast(addend: Tensor | None, shape: torch.Size) -> _job.Operand | None:
    if addend is None:
        return None
    return addend.data_ptr(), _broadcast_strides(addend.shape, addend.stride(), shape)


@functools.lru_cache(maxsize=1024)
def _broadcast_strides(
    own_shape: torch.Size, strides: _job.Strides, shape: torch.Size
) -> _job.Strides:
    """Return the strides that `expand` would give, in a fraction of its time.

    >>> _broadcast_strides((1, 5), (5, 1), shape=(2, 3, 5))
    (0, 0, 1)
    """
    _checks.broadcasts("a bias or residual", own_shape, shape)
    own = [0 if size == 1 else stride for size, stride in zip(own_shape, strides, strict=True)]
    return (0,) * (len(shape) - len(own)) + tuple(own)


def run(
    x: Tensor,
    job: _job.Job,
    seed: int | Tensor,
    offset: int,
    operands: _job.Operands,
    *,
    new_output: bool,
) -> None:
    """Run a job on the device of `x`."""
    if x.is_cpu:
        threads = get_num_threads()
        _cpu.run(job, seed, offset, operands, threads=threads, is_torch=True, new_output=new_output)
    else:
        _run_on_cuda(x, job, seed, offset, operands)


def readable_seed(seed: Tensor, x: Tensor) -> int | Tensor:
    """Return the tensor if it is on x's GPU, where the kernel reads it, and otherwise its value.

    To fetch a value from the GPU would wait for the device, and would freeze it into a CUDA graph.
    """
    if x.is_cuda and seed.device == x.device:
        return seed
    return int(seed)


def _run_on_cuda(
    x: Tensor, job: _job.Job, seed: int | Tensor, offset: int, operands: _job.Operands
) -> None:
    """Queue the kernel on x's device, on the stream that is torch's current one there."""
    if isinstance(seed, int):
        seed_value, seed_pointer = seed, 0
    else:
        seed_value, seed_pointer = 0, seed.data_ptr()
    device = x.get_device()
    if device != torch.cuda.current_device():
        # Returning to the previous device through CuPy would create a context on it, which takes
        # hundreds of megabytes of a GPU that the program may never use. torch's guard creates none.
        with torch.cuda.device(device):
            _run_on_cuda(x, job, seed, offset, operands)
        return
    _cuda.run(
        job,
        seed_value,
        offset,
        operands,
        device=device,
        stream=_private.current_stream(device),
        seed_pointer=seed_pointer,
        stride_bytes=_rule.ITEM_SIZES[job.dtype],
    )


# The C kernel runs on torch's OpenMP pool, with which threads of its own would compete.
_openmp = _private.openmp_entry_points()
if _openmp is not None:
    _cpu.share_openmp(*_openmp)
