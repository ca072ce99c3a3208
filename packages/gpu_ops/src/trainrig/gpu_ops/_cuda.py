"""Compiles the CUDA kernels through CuPy on first use, and launches them.

CuPy is imported only then. It serves torch's tensors too, as a compiler and a launcher: their
memory and their streams stay torch's.
"""

import contextlib
import functools
import struct
from pathlib import Path
from typing import Any

import numpy as np

from . import _cuda_plan
from ._job import Job, Operands
from ._rule import ITEM_SIZES, LIMIT

OPTIONS = ("--std=c++17",)

# The first fields of `Params` in kernels/dropout.cu, which change from call to call: the addresses
# of four arrays, seed_pointer, seed, offset, scale and threshold. The plan supplies the others.
_CALL_FIELDS = struct.Struct("4Q Q Q Q d q")


def run(
    job: Job,
    seed: int,
    offset: int,
    operands: Operands,
    *,
    device: int,
    stream: int | None = None,
    seed_pointer: int = 0,
    stride_bytes: int = 1,
) -> None:
    """Queue on a GPU what `_native.run` does on the CPU.

    Args:
        stream: A raw handle, or None for CuPy's current stream.
        seed_pointer: Unless 0, the device address of a seed that replaces `seed`.
        stride_bytes: The bytes in one step of the operands' strides. torch counts elements.
    """
    if 0 in job.shape:
        return

    addresses, strides = [], []
    address_bits = 0  # a multiple of a power of two only if every address is
    for operand in operands:
        address, array_strides = operand or (0, None)
        addresses.append(address)
        strides.append(array_strides)
        address_bits |= address
    if address_bits % ITEM_SIZES[job.dtype]:
        raise _cuda_plan.alignment_error(job.dtype)

    plan = _cuda_plan.plan(
        job.dtype,
        job.shape,
        job.unit_strides,
        tuple(strides),
        aligned=address_bits % _cuda_plan.PACK_BYTES == 0,
        stride_bytes=stride_bytes,
    )
    call_fields = _CALL_FIELDS.pack(
        *addresses, seed_pointer, seed % LIMIT, offset % LIMIT, job.scale, job.threshold
    )
    launch(device, stream, plan.kernel, plan.grid, call_fields + plan.geometry)


def launch(device: int, stream: int | None, kernel: str, grid: int, params: bytes) -> None:
    """Queue the named kernel on `grid` thread blocks, with the bytes of its `Params`."""
    # CuPy passes a NumPy array of one element by value.
    argument = np.frombuffer(params, f"V{len(params)}")
    with _cupy().cuda.Device(device), _stream_context(stream, device):
        _compiled(kernel)((grid,), (_cuda_plan.THREADS_PER_BLOCK,), (argument,))


def on_stream(stream: object) -> Any:
    """Return a context that makes any library's stream CuPy's current one. None changes nothing."""
    if stream is None:
        return contextlib.nullcontext()
    if not hasattr(stream, "__cuda_stream__"):
        raise TypeError(
            f"expected a CUDA stream, got {type(stream).__name__}; pass a cupy.cuda.Stream, or "
            "another object with __cuda_stream__"
        )
    return _cupy().cuda.Stream.from_external(stream)


def source(*kernels: str) -> str:
    """Return one text that defines the named kernels, such as "flat_float32"."""
    folder = Path(__file__).with_name("kernels")
    header = (folder / "philox.h").read_text("utf-8")
    body = (folder / "dropout.cu").read_text("utf-8")
    # CuPy keys its cache on this text, and would miss a change in an included file.
    text = body.replace('#include "philox.h"', header)
    for kernel in kernels:
        kind, dtype = kernel.split("_")
        text += f"KERNEL({kind}, {dtype})\n"
    return text


@functools.cache
def _compiled(kernel: str) -> Any:
    return _cupy().RawKernel(source(kernel), kernel, options=OPTIONS)


class _ForeignStream(int):
    """A raw handle, in the protocol through which CUDA libraries share streams."""

    def __cuda_stream__(self) -> tuple[int, int]:
        protocol_version = 0
        return protocol_version, int(self)


@functools.lru_cache(maxsize=256)
def _stream_context(handle: int | None, device: int) -> Any:
    """Return a context that makes the stream current. Each device has its own entry."""
    if handle is None:
        return contextlib.nullcontext()
    streams = _cupy().cuda.Stream
    if handle == 0:  # the default stream
        return streams.null
    return streams.from_external(_ForeignStream(handle))


def _cupy() -> Any:
    try:
        import cupy
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "dropout on CUDA needs CuPy; install trainrig-gpu-ops with the extra for your CUDA "
            "version (in PyTorch, torch.version.cuda), [cuda12] or [cuda13]"
        ) from error
    return cupy
