"""Compiles the CUDA kernels through CuPy on first use, and launches them.

CuPy is imported only then. It serves torch's tensors too, as a compiler and a launcher: their
memory and their streams stay torch's.
"""

import contextlib
import ctypes
import functools
import struct
import threading
from pathlib import Path
from typing import Any

from . import _cupy_private
from ._cuda_plan import PACK_BYTES, THREADS_PER_BLOCK, Kernel, plan
from ._job import Job, Operands
from ._rule import LIMIT, UNITS_PER_BLOCK

OPTIONS = ("--std=c++17",)

# The first fields of `Params` in kernels/dropout.cu, which change from call to call: the addresses
# of four arrays, seed_pointer, seed, offset, the scale twice, and threshold. The plan supplies the
# others.
_CALL_FIELDS = struct.Struct("4Q Q Q Q d f I")

PARAMS_BYTES = 760

_ABSENT = (0, None)


class _Thread(threading.local):
    """What each thread keeps between launches. The driver copies the arguments during a launch."""

    def __init__(self) -> None:
        params = ctypes.create_string_buffer(PARAMS_BYTES)
        self.params = memoryview(params).cast("B")
        self.arguments = ctypes.c_void_p(ctypes.addressof(params))  # an array of one pointer
        self.arguments_address = ctypes.addressof(self.arguments)
        self.loaded: dict[tuple[Kernel, int], tuple[Any, int]] = {}  # by kernel and device


_thread = _Thread()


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

    # This is spelled out, since loops here would cost as much as all the rest of the launch.
    (out, out_strides), (x, x_strides), bias_operand, residual_operand = operands
    bias, bias_strides = bias_operand or _ABSENT
    residual, residual_strides = residual_operand or _ABSENT
    strides = out_strides, x_strides, bias_strides, residual_strides
    remainders = (
        out % PACK_BYTES,
        x % PACK_BYTES,
        bias % PACK_BYTES,
        residual % PACK_BYTES,
        offset % UNITS_PER_BLOCK,
    )
    dtype, shape, unit_strides, threshold, scale = job
    kernel, grid, geometry = plan(dtype, shape, unit_strides, strides, remainders, stride_bytes)
    call_fields = _CALL_FIELDS.pack(
        out, x, bias, residual, seed_pointer, seed % LIMIT, offset % LIMIT, scale, scale, threshold
    )
    launch(device, stream, kernel, grid, call_fields + geometry)


def launch(device: int, stream: int | None, kernel: Kernel, grid: int, params: bytes) -> None:
    """Queue the kernel on `grid` thread blocks, with the bytes of its `Params`."""
    cuda = _cupy().cuda
    if cuda.runtime.getDevice() != device:
        with cuda.Device(device):
            launch(device, stream, kernel, grid, params)
        return

    launch_kernel, function = _thread.loaded.get((kernel, device)) or _load(kernel, device)
    if stream is None:
        stream = cuda.get_current_stream().ptr
    _thread.params[:] = params
    arguments = _thread.arguments_address
    # After the sizes of the grid and the block: shared memory, the stream, and two ways to pass
    # arguments, of which this uses the first.
    launch_kernel(function, grid, 1, 1, THREADS_PER_BLOCK, 1, 1, 0, stream, arguments, 0)


def _load(kernel: Kernel, device: int) -> tuple[Any, int]:
    """Get a kernel ready for this thread to launch on `device`, which is the current one."""
    cupy = _cupy()
    # The driver needs a context on this thread, which may have made no CUDA call yet. Unlike the
    # customary free(0), this call is allowed while a graph is being captured.
    cupy.cuda.runtime.setDevice(device)
    _thread.loaded[kernel, device] = _cupy_private.driver_launch(cupy, _compiled(kernel))
    return _thread.loaded[kernel, device]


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


def source(*kernels: Kernel) -> str:
    """Return one text that defines the kernels."""
    folder = Path(__file__).with_name("kernels")
    header = (folder / "philox.h").read_text("utf-8")
    body = (folder / "dropout.cu").read_text("utf-8")
    # CuPy keys its cache on this text, and would miss a change in an included file.
    text = body.replace('#include "philox.h"', header)
    for kernel in kernels:
        kind, dtype, index_bits, rank, options = kernel
        text += f"KERNEL({kernel.name}, {kind}, {dtype}, {index_bits}, {rank}, {int(options)})\n"
    return text


@functools.cache
def _compiled(kernel: Kernel) -> Any:
    return _cupy().RawKernel(source(kernel), kernel.name, options=OPTIONS)


@functools.cache
def _cupy() -> Any:
    try:
        import cupy
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "dropout on CUDA needs CuPy; install trainrig-gpu-ops with the extra for your CUDA "
            "version (in PyTorch, torch.version.cuda), [cuda12] or [cuda13]"
        ) from error
    return cupy
