"""Which kernel runs on the CPU, and on how many threads."""

import functools
import importlib
import os
import warnings
from collections.abc import Callable
from typing import Any

from . import _numpy_kernel

VARIABLE = "TRAINRIG_GPU_OPS_KERNEL"

try:
    # A `from` import alone would blame a missing file on a circular import.
    importlib.import_module(f"{__package__}._native")
    from . import _native
except ImportError as error:
    native_kernels: tuple[str, ...] = ()
    _why_not_native = str(error)
else:
    native_kernels = _native.kernels()
    _why_not_native = ""

name: str
run: Callable[..., None]


def select(choice: str) -> None:
    """Make the named kernel the one that `run` calls, or the best one if `choice` is empty."""
    global name, run
    available = (*native_kernels, "numpy")
    if choice and choice not in available:
        raise ValueError(
            f"{VARIABLE} is {choice!r}, but this install on this CPU has only "
            f"{', '.join(available)}; name one of them or unset it"
        )
    name = choice or available[0]
    if name != "numpy":
        run = functools.partial(_native.run, native_kernels.index(name))
    else:
        run = _numpy_kernel.run if choice else _run_fallback


@functools.cache
def warn_if_fallback() -> None:
    if run is _run_fallback:
        warnings.warn(
            f"trainrig.gpu_ops has no C extension ({_why_not_native}), so the same masks come from "
            "a far slower kernel. Install a C compiler and Python's headers, then reinstall "
            f"trainrig-gpu-ops with --no-cache-dir; or set {VARIABLE}=numpy to accept this.",
            RuntimeWarning,
            stacklevel=2,
        )


def _run_fallback(*arguments: Any) -> None:
    warn_if_fallback()
    _numpy_kernel.run(*arguments)


def threads() -> int:
    """Return OMP_NUM_THREADS, or the cores that this process may use, up to 16."""
    setting = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if setting.isdecimal() and int(setting):
        return int(setting)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 16)


select(os.environ.get(VARIABLE, ""))
