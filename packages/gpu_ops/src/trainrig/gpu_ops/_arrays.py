"""The front end for NumPy and CuPy arrays.

Each function only says which axes number its units, and `_apply` does the rest. Pickles name these
functions by this module's path, so they stay here.
"""

import sys
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from . import _checks, _cpu, _cuda, _frameworks, _job, _operands, _rule
from ._operands import shape_of

Array = TypeVar("Array")

# The axes that number the units of channel dropout and of stochastic depth.
_CHANNEL_AXES = (0, 1)
_SAMPLE_AXES = (0,)

# The C kernel would use one thread on a smaller array anyway, so the cores are not counted for it.
_THREADS_FROM_BYTES = 2**20


def dropout(x: Array, p: float, *, seed: int, offset: int = 0, out: Array | None = None) -> Array:
    """Zero each element with probability `p`, and multiply the others by 1 / (1 - p).

    The same call on a gradient is the backward pass. A dropped value is 0, even if it was inf or
    NaN. Every error comes before anything is written.

    Args:
        x: A NumPy or CuPy array with any strides, of float16, bfloat16 (from `ml_dtypes`), float32
            or float64.
        p: The probability of dropping, from 0 to 1. It is rounded to a multiple of 1/65536.
        seed: An integer from 0 to 2**64 - 1. Two calls with one seed share a mask, so give each
            layer and step its own.
        offset: The number of the first element. For a shard, the count of elements before it.
        out: An array to write to, with x's shape, dtype and device. It may be `x` itself.

    Returns:
        `out`, or a new array that is laid out like `x`.

    Raises:
        TypeError: An argument has another type or dtype, or `out` is a masked array other than `x`.
        ValueError: A number is out of range. Or `out` is read-only, has another shape or device, or
            partly overlaps an input.

    Examples:
        >>> dropout(np.ones(8, np.float32), 0.5, seed=0)
        array([2., 0., 2., 2., 2., 2., 2., 2.], dtype=float32)
    """
    return _apply(x, _every_axis(x), p, seed, offset, out)


def dropout1d(x: Array, p: float, *, seed: int, offset: int = 0, out: Array | None = None) -> Array:
    """As `dropout`, for whole channels of (N, C, L); `offset` counts channels.

    Any other rank raises `ValueError`.
    """
    _checks.channel_rank(shape_of(x), spatial=1)
    return _apply(x, _CHANNEL_AXES, p, seed, offset, out)


def dropout2d(x: Array, p: float, *, seed: int, offset: int = 0, out: Array | None = None) -> Array:
    """As `dropout`, for whole channels of (N, C, H, W); `offset` counts channels.

    Any other rank raises `ValueError`.

    Examples:
        >>> dropout2d(np.ones((1, 4, 5, 5)), 0.5, seed=0).mean(axis=(2, 3))
        array([[2., 0., 2., 2.]])
    """
    _checks.channel_rank(shape_of(x), spatial=2)
    return _apply(x, _CHANNEL_AXES, p, seed, offset, out)


def dropout3d(x: Array, p: float, *, seed: int, offset: int = 0, out: Array | None = None) -> Array:
    """As `dropout`, for whole channels of (N, C, D, H, W); `offset` counts channels.

    Any other rank raises `ValueError`.
    """
    _checks.channel_rank(shape_of(x), spatial=3)
    return _apply(x, _CHANNEL_AXES, p, seed, offset, out)


def drop_path(x: Array, p: float, *, seed: int, offset: int = 0, out: Array | None = None) -> Array:
    """As `dropout`, for whole samples of (N, ...); `offset` counts samples."""
    _checks.has_samples(shape_of(x))
    return _apply(x, _SAMPLE_AXES, p, seed, offset, out)


def dropout_add(
    x: Array,
    residual: Array,
    p: float,
    *,
    seed: int,
    bias: Array | None = None,
    offset: int = 0,
    out: Array | None = None,
) -> Array:
    """Return `residual + dropout(x + bias)`, bit for bit, in one pass over memory.

    Args:
        x: As in `dropout`.
        residual: An array with x's dtype and device, which broadcasts to x's shape.
        p: As in `dropout`.
        seed: As in `dropout`.
        bias: An array like `residual`, or None for no bias.
        offset: As in `dropout`.
        out: As in `dropout`. It may also be `residual` itself.

    Raises:
        TypeError: As in `dropout`, or `residual` or `bias` has another dtype or is a masked array.
        ValueError: As in `dropout`, or one of them is on another device or does not broadcast.

    Examples:
        >>> dropout_add(np.ones(4), np.full(4, 10.0), 0.5, seed=0, bias=np.arange(4.0))
        array([12., 10., 16., 18.])
    """
    shape_of(residual, "residual")  # refuses None, which `_apply` would take for no residual
    return _apply(x, _every_axis(x), p, seed, offset, out, bias=bias, residual=residual)


def keep_mask(
    shape: int | Sequence[int], p: float, *, seed: int, offset: int = 0
) -> NDArray[np.bool_]:
    """Return a NumPy array that is True for each kept unit.

    Args:
        shape: That of the units: `x.shape` for `dropout`, `(N, C)` for the channel functions and
            `(N,)` for `drop_path`.
        p: As in `dropout`.
        seed: As in `dropout`.
        offset: The number of the first unit.

    Examples:
        >>> keep_mask((2, 2), 0.5, seed=0)
        array([[ True, False],
               [ True,  True]])
    """
    if not isinstance(shape, Sequence):
        shape = (shape,)
    sizes = [_checks.uint64(size, "each size in shape") for size in shape]
    # The kernels give no mask, so this drops from ones of the smallest dtype and sees what is left.
    values = np.ones(sizes, np.float16)
    dropout(values, p, seed=seed, offset=offset, out=values)
    return np.asarray(values.view(np.uint16) != 0)


def kernel(x: object = None) -> str:
    """Return the name of the kernel that drops from `x`.

    | Name | Where it runs |
    |---|---|
    | `avx512` | x86-64 CPUs with AVX-512 F, BW, DQ and VL |
    | `avx2` | other x86-64 CPUs with AVX2 and F16C |
    | `portable` | other CPUs, in C |
    | `numpy` | the CPU, where the C extension could not be built |
    | `cuda` | CuPy arrays and torch's CUDA tensors |
    | `jax` | JAX arrays on accelerators, on several devices, or without the C extension |

    The environment variable `TRAINRIG_GPU_OPS_KERNEL`, read at import, names the best CPU kernel
    that may be used, for attention too.

    The C kernels release the GIL. On tensors they use `torch.get_num_threads()` of torch's own
    threads. On other arrays they use `OMP_NUM_THREADS`, or one thread for each core up to 16.

    Args:
        x: An array or tensor of NumPy, CuPy, torch or JAX. None stands for a NumPy array.

    Raises:
        TypeError: `x` is no array, or JAX is tracing it.
        ValueError: `x` is a tensor on a device that has no kernel.

    Examples:
        >>> kernel() in ("avx512", "avx2", "portable", "numpy")
        True
    """
    if x is None:
        return _cpu.name
    if _frameworks.is_torch_tensor(x):
        return _kernel_for_torch(x)
    if _frameworks.is_jax_array(x):
        return _kernel_for_jax(x)
    if _frameworks.is_cupy_array(x):
        return "cuda"
    shape_of(x)  # refuses what is no array at all
    return _cpu.name


def _kernel_for_torch(x: Any) -> str:
    if x.is_cuda:
        return "cuda"
    if x.is_cpu:
        return _cpu.name
    raise ValueError(f"there is no kernel for {x.device}; move the tensor to CPU or CUDA")


def _kernel_for_jax(x: Any) -> str:
    """Return the choice that `jax._primitive` makes when it compiles for x's devices."""
    if isinstance(x, sys.modules["jax"].core.Tracer):
        raise TypeError("a traced array has no device yet; call kernel outside jit")
    platforms = [device.platform for device in x.devices()]
    if platforms == ["cpu"] and _cpu.is_native():
        return _cpu.name
    return "jax"


def _every_axis(x: object) -> tuple[int, ...]:
    """Return the axes that number the units when each element is one."""
    return tuple(range(len(shape_of(x))))


def _apply(
    x: Any,
    axes: tuple[int, ...],
    p: float,
    seed: int,
    offset: int,
    out: Array | None,
    *,
    bias: Any = None,
    residual: Any = None,
) -> Array:
    """Return `residual + dropout(x + bias)`, where the units are row-major over `axes`.

    Every check comes before anything is written.
    """
    p = _checks.probability(p)
    seed = _checks.uint64(seed, "seed")
    offset = _checks.offset(offset, x.shape, axes)
    job = _job.describe(_dtype_index(x.dtype), x.shape, axes, p)
    result: Array
    result, operands = _operands.prepare(x, bias, residual, out)

    if isinstance(x, np.ndarray):
        threads = _cpu.threads() if x.nbytes >= _THREADS_FROM_BYTES else 1
        _cpu.run(
            job, seed, offset, operands, threads=threads, is_torch=False, new_output=out is None
        )
    else:
        _cuda.run(job, seed, offset, operands, device=x.device.id)
    return result


def _dtype_index(dtype: Any) -> int:
    """Return the dtype's position in `_rule.DTYPES`, or refuse it."""
    # By name, so that bfloat16 is known without importing the library that defines it.
    name = dtype.type.__name__
    if name not in _rule.DTYPES or not dtype.isnative:
        raise _checks.dtype_error(dtype)
    return _rule.DTYPES.index(name)
