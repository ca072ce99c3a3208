"""Turns NumPy and CuPy arrays into a kernel's operands, and refuses those that it cannot use."""

import sys
from typing import Any

import numpy as np

from . import _checks, _frameworks, _memory
from ._job import Operand, Operands


def shape_of(array: Any, name: str = "x") -> tuple[int, ...]:
    """Return the shape of a NumPy or CuPy array. For anything else, say what to use instead."""
    if isinstance(array, np.ndarray) or _frameworks.is_cupy_array(array):
        return tuple(array.shape)

    if _frameworks.is_torch_tensor(array):
        fix = "use trainrig.gpu_ops.torch"
    elif _frameworks.is_jax_array(array):
        fix = "use trainrig.gpu_ops.jax"
    else:
        fix = "use numpy.asarray"
    raise TypeError(f"{name} must be a NumPy or CuPy array, got {type(array).__name__}; {fix}")


def prepare(x: Any, bias: Any, residual: Any, out: Any) -> tuple[Any, Operands]:
    """Check the arrays of a call against `x`, and return the result's array and the operands.

    `bias`, `residual` and `out` may each be None. Without `out`, the result is newly allocated.
    """
    x_operand = _memory_of(x)
    bias_operand = residual_operand = None
    if bias is not None:
        bias_operand = _broadcast_operand(bias, "bias", x)
    if residual is not None:
        residual_operand = _broadcast_operand(residual, "residual", x)

    if out is None:
        out = _empty_like(x)
    else:
        _check_out(out, x, {"x": x_operand, "bias": bias_operand, "residual": residual_operand})
    return out, (_memory_of(out), x_operand, bias_operand, residual_operand)


def _broadcast_operand(array: Any, name: str, x: Any) -> Operand:
    """Check that `array` can take part in an operation on `x`, and broadcast it to x's shape."""
    if array is x:
        return _memory_of(x)

    shape = shape_of(array, name)
    if _device(array) != _device(x):
        raise ValueError(f"{name} is on {_device(array)} but x is on {_device(x)}; move one")
    # NumPy imports `ma` on first use, which the test of the type spares plain arrays.
    if type(array) is not np.ndarray and np.ma.isMaskedArray(array):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; pass {name}.data")
    if array.dtype != x.dtype:
        raise TypeError(f"{name} is {array.dtype} but x is {x.dtype}; convert one with astype")
    _checks.broadcasts(name, shape, x.shape)

    # A stride of 0 repeats the array along each axis that it lacks, or in which it has size 1.
    address, own_strides = _memory_of(array)
    strides = [0] * (x.ndim - len(shape))
    for size, stride in zip(shape, own_strides, strict=True):
        strides.append(0 if size == 1 else stride)
    return address, tuple(strides)


def _check_out(out: Any, x: Any, inputs: dict[str, Operand | None]) -> None:
    """Refuse an `out` that cannot hold the result, or whose writing would spoil an input."""
    if shape_of(out, "out") != x.shape:
        raise ValueError(f"out has shape {out.shape} but x has {x.shape}; they must be equal")
    target = _broadcast_operand(out, "out", x)
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise ValueError("out is read-only; pass a writable array, or leave it out")
    if _memory.overlaps_itself(x.shape, out.strides, x.itemsize):
        raise ValueError("several elements of out share memory, as in a broadcast; pass a copy")
    for name, operand in inputs.items():
        if operand is not None and _memory.overlaps_partly(target, operand, x.shape, x.itemsize):
            raise ValueError(f"out partly overlaps {name}; pass {name} itself or a separate array")


def _memory_of(array: Any) -> Operand:
    if isinstance(array, np.ndarray):
        return array.ctypes.data, array.strides
    return array.data.ptr, array.strides


def _device(array: Any) -> str:
    """Return the array's device, as an error message names it."""
    if isinstance(array, np.ndarray):
        return "the CPU"
    return f"cuda:{array.device.id}"


def _empty_like(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return np.empty_like(x)
    with x.device:  # CuPy allocates on the current device, which need not be x's
        return sys.modules["cupy"].empty_like(x)
