"""The functions on NumPy and CuPy arrays."""

import sys
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from . import _cpu, _cuda, _memory, _rule

Array = TypeVar("Array")


def dropout(x: Array, p: float, *, seed: int, offset: int = 0, out: Array | None = None) -> Array:
    """Zero each element with probability `p`, and multiply the others by 1 / (1 - p).

    `x` is a NumPy or CuPy array of float16, bfloat16, float32 or float64, in any layout. The mask
    depends only on `p`, `seed` and `offset` plus the element's row-major position, so the same call
    on a gradient is the backward pass. The result is laid out like `x`, or goes to `out`, which
    may be `x` itself.

    >>> dropout(np.ones(8, np.float32), 0.5, seed=0)
    array([2., 0., 2., 2., 2., 2., 2., 2.], dtype=float32)
    """
    return _apply(x, tuple(range(len(_shape(x)))), p, seed, offset, out)


def dropout1d(x: Array, p: float, *, seed: int, offset: int = 0, out: Array | None = None) -> Array:
    """As `dropout`, for whole channels of (N, C, L); `offset` counts channels."""
    _rule.check_channel_rank(_shape(x), 1)
    return _apply(x, (0, 1), p, seed, offset, out)


def dropout2d(x: Array, p: float, *, seed: int, offset: int = 0, out: Array | None = None) -> Array:
    """As `dropout`, for whole channels of (N, C, H, W); `offset` counts channels.

    >>> dropout2d(np.ones((1, 4, 5, 5)), 0.5, seed=0).mean(axis=(2, 3))
    array([[2., 0., 2., 2.]])
    """
    _rule.check_channel_rank(_shape(x), 2)
    return _apply(x, (0, 1), p, seed, offset, out)


def dropout3d(x: Array, p: float, *, seed: int, offset: int = 0, out: Array | None = None) -> Array:
    """As `dropout`, for whole channels of (N, C, D, H, W); `offset` counts channels."""
    _rule.check_channel_rank(_shape(x), 3)
    return _apply(x, (0, 1), p, seed, offset, out)


def drop_path(x: Array, p: float, *, seed: int, offset: int = 0, out: Array | None = None) -> Array:
    """As `dropout`, for whole samples of (N, ...); `offset` counts samples."""
    _rule.check_has_samples(_shape(x))
    return _apply(x, (0,), p, seed, offset, out)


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

    `residual` and `bias` have x's dtype and broadcast to its shape. `out` may be `x` or `residual`.

    >>> dropout_add(np.ones(4), np.full(4, 10.0), 0.5, seed=0, bias=np.arange(4.0))
    array([12., 10., 16., 18.])
    """
    _shape(residual, "residual")
    return _apply(x, tuple(range(len(_shape(x)))), p, seed, offset, out, bias, residual)


def keep_mask(
    shape: int | Sequence[int], p: float, *, seed: int, offset: int = 0
) -> NDArray[np.bool_]:
    """Return a NumPy array that is True for each kept unit.

    `shape` is that of the units: `x.shape` for `dropout`, `(N, C)` for the channel functions and
    `(N,)` for `drop_path`.

    >>> keep_mask((2, 2), 0.5, seed=0)
    array([[ True, False],
           [ True,  True]])
    """
    sizes = shape if isinstance(shape, Sequence) else (shape,)
    ones = np.ones([_rule.check_uint64(size, "each size in shape") for size in sizes], np.float16)
    dropout(ones, p, seed=seed, offset=offset, out=ones)
    return np.asarray(ones.view(np.uint16) != 0)


def kernel(x: object = None) -> str:
    """Return the name of the kernel that runs on an array or tensor, by default on the CPU.

    The names are "avx2", "portable" (C), "numpy" (no C extension), "cuda" and "jax" (pure JAX).

    >>> kernel() in ("avx2", "portable", "numpy")
    True
    """
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and isinstance(x, torch.Tensor):
        if not x.is_cpu and not x.is_cuda:
            raise ValueError(f"there is no kernel for {x.device}; move the tensor to CPU or CUDA")
        return "cuda" if x.is_cuda else _cpu.name
    if jax and isinstance(x, jax.Array):
        from .jax import _primitive

        return _primitive.kernel(x)
    if x is not None:
        _shape(x)
    return "cuda" if _is_cupy(x) else _cpu.name


def _is_cupy(x: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(x, cupy.ndarray)


def _shape(x: Any, name: str = "x") -> tuple[int, ...]:
    if isinstance(x, np.ndarray) or _is_cupy(x):
        return tuple(x.shape)
    library = type(x).__module__.partition(".")[0].replace("jaxlib", "jax")
    fix = f"use trainrig.gpu_ops.{library}" if library in ("torch", "jax") else "use numpy.asarray"
    raise TypeError(f"{name} must be a NumPy or CuPy array, got {type(x).__name__}; {fix}")


def _memory_of(array: Any) -> _rule.Operand:
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr, array.strides


def _operand(array: Any, name: str, x: Any) -> _rule.Operand:
    """Check that `array` can take part in an operation on `x`, and broadcast it to x's shape."""
    if array is x:
        return _memory_of(x)
    shape = _shape(array, name)
    if _device(array) != _device(x):
        raise ValueError(f"{name} is on {_device(array)} but x is on {_device(x)}; move one")
    if type(array) is not np.ndarray and np.ma.isMaskedArray(array):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; pass {name}.data")
    if array.dtype != x.dtype:
        raise TypeError(f"{name} is {array.dtype} but x is {x.dtype}; convert one with astype")
    _rule.check_broadcasts(name, shape, x.shape)
    address, own = _memory_of(array)
    strides = (0 if size == 1 else stride for size, stride in zip(shape, own, strict=True))
    return address, (*[0] * (x.ndim - len(shape)), *strides)


def _device(array: Any) -> str:
    return "the CPU" if isinstance(array, np.ndarray) else f"cuda:{array.device.id}"


def _check_out(out: Any, x: Any, inputs: dict[str, _rule.Operand | None]) -> None:
    if _shape(out, "out") != x.shape:
        raise ValueError(f"out has shape {out.shape} but x has {x.shape}; they must be equal")
    target = _operand(out, "out", x)
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise ValueError("out is read-only; pass a writable array, or leave it out")
    if _memory.overlaps_itself(x.shape, out.strides, x.itemsize):
        raise ValueError("several elements of out share memory, as in a broadcast; pass a copy")
    for name, operand in inputs.items():
        if operand and _memory.overlaps_partly(target, operand, x.shape, x.itemsize):
            raise ValueError(f"out partly overlaps {name}; pass {name} itself or a separate array")


def _apply(
    x: Any,
    axes: tuple[int, ...],
    p: float,
    seed: int,
    offset: int,
    out: Array | None,
    bias: Any = None,
    residual: Any = None,
) -> Array:
    p = _rule.check_probability(p)
    seed = _rule.check_uint64(seed, "seed")
    offset = _rule.check_offset(offset, x.shape, axes)
    if x.dtype.type.__name__ not in _rule.DTYPES or not x.dtype.isnative:
        raise _rule.dtype_error(x.dtype)
    inputs = {
        name: None if array is None else _operand(array, name, x)
        for name, array in (("x", x), ("bias", bias), ("residual", residual))
    }
    if out is not None:
        _check_out(out, x, inputs)
    result: Array = _empty_like(x) if out is None else out
    job = (
        _rule.DTYPES.index(x.dtype.type.__name__),
        x.shape,
        _rule.unit_strides(x.shape, axes),
        _rule.threshold(p),
        _rule.scale(p),
        seed,
        offset,
        _memory_of(result),
    )
    if isinstance(x, np.ndarray):
        threads = _cpu.threads() if x.nbytes >> 20 else 1
        _cpu.run(threads, False, out is None, *job, *inputs.values())
    else:
        _cuda.run(x.device.id, None, 0, 1, *job, *inputs.values())
    return result


def _empty_like(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return np.empty_like(x)
    with x.device:
        return sys.modules["cupy"].empty_like(x)
