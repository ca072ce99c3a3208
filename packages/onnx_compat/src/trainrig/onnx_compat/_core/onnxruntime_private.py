"""The private parts of onnxruntime that we rely on. Each raises IncompatibleFramework if moved."""

import functools
from typing import Any

import onnx

from . import internals

_NATIVE = "onnxruntime.capi.onnxruntime_pybind11_state"


@functools.cache
def _cpu_kernels() -> list[Any]:
    """Describe each CPU kernel of a standard operator."""
    kernels = []
    for kernel in internals.member(_NATIVE, "get_all_opkernel_def")():
        if kernel.provider == "CPUExecutionProvider" and not kernel.domain:
            kernels.append(kernel)
    if not kernels:
        raise internals.missing("onnxruntime", "list of CPU kernels")
    return kernels


@functools.cache
def kernel_types(op: str, variable: str, opset: int) -> frozenset[int]:
    """Return the dtypes that the CPU kernels of `op` accept for a type variable such as "T".

    >>> onnx.TensorProto.FLOAT in kernel_types("Conv", "T", 18)
    True
    """
    dtypes = set()
    for kernel in _cpu_kernels():
        if kernel.op_name != op:
            continue
        first_opset, last_opset = kernel.version_range
        if not first_opset <= opset <= last_opset:
            continue
        for constraint in kernel.type_constraints.get(variable, ()):
            # Such as "tensor(float)". The others are sequences and optionals.
            if constraint.startswith("tensor("):
                name = constraint.removeprefix("tensor(").removesuffix(")")
                dtypes.add(onnx.TensorProto.DataType.Value(name.upper()))
    return frozenset(dtypes)
