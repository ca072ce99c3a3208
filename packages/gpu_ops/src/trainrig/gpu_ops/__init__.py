"""Dropout that computes its mask from a seed, and stores nothing else for the backward pass.

The functions here take NumPy and CuPy arrays. The same masks come from `trainrig.gpu_ops.torch`,
`trainrig.gpu_ops.jax` and, in Hetu's graph interface, `trainrig.gpu_ops.graph`. Each of those is
imported at its first use, as in `gpu_ops.torch.enable()`.

A *unit* is what is kept or dropped as a whole: an element, a channel or a sample. Units are
numbered in row-major order, starting from `offset`. Whether one is kept depends only on its number,
on `p` and on the seed, and never on the device, layout, dtype, thread count or framework.
"""

# How a call flows:
#
# 1. A front end (`_arrays`, `torch/`, `jax/`, `graph`) checks the arguments with `_checks`.
# 2. It reduces the call to a `_job.Job`, a seed, an offset and the addresses of its arrays.
# 3. A kernel computes `residual + dropout(x + bias)` on those. `_cpu` picks the C extension
#    (`csrc/`) or `_numpy_kernel`; `_cuda` launches `kernels/dropout.cu` as `_cuda_plan` says.
#
# Every kernel follows `_rule`. A *block* is eight consecutive units, which one run of the Philox
# generator decides.

import importlib as _importlib
import typing as _typing

from ._arrays import (
    drop_path,
    dropout,
    dropout1d,
    dropout2d,
    dropout3d,
    dropout_add,
    keep_mask,
    kernel,
)

__version__ = "0.2.0"

__all__ = [
    "drop_path",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "dropout_add",
    "keep_mask",
    "kernel",
]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not _typing.TYPE_CHECKING:  # a type checker would accept any misspelt name

    def __getattr__(name: str) -> object:
        """Import a front end at its first use, as in `gpu_ops.torch.enable()`."""
        if name not in ("graph", "jax", "torch"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _importlib.import_module(f"{__name__}.{name}")
