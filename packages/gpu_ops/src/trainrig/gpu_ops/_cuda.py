"""Compiles the CUDA kernels through CuPy on first use, and launches them."""

import contextlib
import functools
import struct
from pathlib import Path
from typing import Any

import numpy as np

from . import _cuda_plan
from ._rule import ITEM_SIZES, LIMIT, Operand

OPTIONS = ("--std=c++17",)
_ARGUMENTS = struct.Struct("7Qdq")  # the fields of Params up to `threshold`


def source(*kernels: str) -> str:
    """Return one text that defines the named kernels. CuPy's cache would miss an included file."""
    folder = Path(__file__).with_name("kernels")
    header, body = ((folder / name).read_text("utf-8") for name in ("philox.h", "dropout.cu"))
    uses = "".join(f"KERNEL({kernel.replace('_', ', ')})\n" for kernel in kernels)
    return body.replace('#include "philox.h"', header) + uses


def _cupy() -> Any:
    try:
        import cupy
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "dropout on CUDA needs CuPy; install trainrig-gpu-ops with the extra for your CUDA "
            "version (in PyTorch, torch.version.cuda), [cuda12] or [cuda13]"
        ) from error
    return cupy


@functools.cache
def _kernel(name: str) -> Any:
    return _cupy().RawKernel(source(name), name, options=OPTIONS)


class _ForeignStream(int):
    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, int(self)


@functools.lru_cache(maxsize=256)
def _stream(handle: int, device: int) -> Any:
    cuda = _cupy().cuda
    return cuda.Stream.from_external(_ForeignStream(handle)) if handle else cuda.Stream.null


def on_stream(stream: object) -> Any:
    """Return a context that makes any library's stream CuPy's current one."""
    if not hasattr(stream, "__cuda_stream__"):
        raise TypeError(
            f"expected a CUDA stream, got {type(stream).__name__}; pass a cupy.cuda.Stream, or "
            "another object with __cuda_stream__"
        )
    return _cupy().cuda.Stream.from_external(stream)


def launch(device: int, stream: int | None, kernel: str, grid: int, params: bytes) -> None:
    # CuPy passes a NumPy array of one element by value.
    argument = np.frombuffer(params, f"V{len(params)}")
    with (
        _cupy().cuda.Device(device),
        contextlib.nullcontext() if stream is None else _stream(stream, device),
    ):
        _kernel(kernel)((grid,), (_cuda_plan.BLOCK,), (argument,))


def run(
    device: int,
    stream: int | None,
    seed_pointer: int,
    stride_bytes: int,
    dtype: int,
    shape: tuple[int, ...],
    unit_strides: tuple[int, ...],
    threshold: int,
    scale: float,
    seed: int,
    offset: int,
    *arrays: Operand | None,
) -> None:
    """Queue what `_native.run` does, for `arrays` out, x, bias and residual.

    `stream` is a raw handle, or None for CuPy's current stream. A `seed_pointer` other than 0 is
    the device address of the seed. The arrays' strides count steps of `stride_bytes`.
    """
    if 0 in shape:
        return
    addresses = [array[0] if array else 0 for array in arrays]
    strides = [array[1] if array else None for array in arrays]
    low_bits = addresses[0] | addresses[1] | addresses[2] | addresses[3]
    if low_bits % ITEM_SIZES[dtype]:
        raise _cuda_plan.alignment_error(dtype)
    aligned = low_bits % _cuda_plan.PACK_BYTES == 0
    plan = _cuda_plan.plan(dtype, shape, unit_strides, aligned, stride_bytes, *strides)
    head = _ARGUMENTS.pack(*addresses, seed_pointer, seed % LIMIT, offset % LIMIT, scale, threshold)
    launch(device, stream, plan.kernel, plan.grid, head + plan.geometry)
