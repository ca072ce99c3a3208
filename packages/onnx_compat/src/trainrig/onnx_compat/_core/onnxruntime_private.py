"""The private parts of onnxruntime that we rely on."""

import functools
from typing import Any

import onnx
from onnxruntime.capi import onnxruntime_pybind11_state as native

ERRORS: tuple[type[Exception], ...] = (
    RuntimeError,
    ValueError,
    *(
        value
        for value in vars(native).values()
        if isinstance(value, type) and issubclass(value, Exception)
    ),
)
"""What loading or running a bad file raises. The native errors have no base class of their own."""


@functools.cache
def _cpu_kernels() -> list[Any]:
    kernels = native.get_all_opkernel_def()
    return [k for k in kernels if k.provider == "CPUExecutionProvider" and not k.domain]


@functools.cache
def kernel_types(op: str, variable: str, opset: int) -> frozenset[int]:
    """Return the dtypes that the CPU kernels of `op` accept for a type variable such as "T"."""
    return frozenset(
        onnx.TensorProto.DataType.Value(name[len("tensor(") : -1].upper())
        for kernel in _cpu_kernels()
        if kernel.op_name == op and kernel.version_range[0] <= opset <= kernel.version_range[1]
        for name in kernel.type_constraints.get(variable, ())
        if name.startswith("tensor(")
    )
