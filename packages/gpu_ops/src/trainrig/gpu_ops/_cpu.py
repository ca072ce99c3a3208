"""Which kernel runs on the CPU, and on how many threads.

The C extension offers one kernel for each instruction set that this CPU has. Where it could not be
built, `_numpy_kernel` gives the same results far more slowly, and the user is told once.
"""

import functools
import importlib
import os
import warnings
from collections.abc import Callable
from typing import Any

from . import _numpy_kernel

# The environment variable that names a kernel. It is read once, at import.
VARIABLE = "TRAINRIG_GPU_OPS_KERNEL"

# The most threads that a call starts unless OMP_NUM_THREADS asks for more.
_MAX_DEFAULT_THREADS = 16

# The kernels of the C extension that this CPU can run, best first.
native_kernels: tuple[str, ...]

try:
    # A `from` import alone would blame a missing file on a circular import.
    importlib.import_module(f"{__package__}._native")
    from . import _native
except ImportError as error:
    native_kernels = ()
    _why_not_native = str(error)
else:
    native_kernels = _native.kernels()
    _why_not_native = ""

# The kernel in use, which `select` sets. `run` takes the arguments of `_numpy_kernel.run`. It is
# a variable and not a function, which spares each call a Python frame.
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
    if is_native():
        run = functools.partial(_native.run, native_kernels.index(name))
    elif choice:  # whoever asks for the slow kernel needs no warning
        run = _numpy_kernel.run
    else:
        run = _run_fallback


def is_native() -> bool:
    """Return whether the kernel in use is one of the C extension's."""
    return name != "numpy"


@functools.cache
def warn_if_fallback() -> None:
    """Warn, once in a process, if the C extension is missing and nobody chose to do without."""
    if run is _run_fallback:
        warnings.warn(
            f"trainrig.gpu_ops has no C extension ({_why_not_native}), so the same masks come from "
            "a far slower kernel. Install a C compiler and Python's headers, then reinstall "
            f"trainrig-gpu-ops with --no-cache-dir; or set {VARIABLE}=numpy to accept this.",
            RuntimeWarning,
            stacklevel=2,
        )


def _run_fallback(*arguments: Any, **options: Any) -> None:
    warn_if_fallback()
    _numpy_kernel.run(*arguments, **options)


def threads() -> int:
    """Return OMP_NUM_THREADS, or the cores that this process may use, up to 16."""
    # The variable may list a count for each level of nesting, as in "4,2". The first is ours.
    setting = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if setting.isdecimal() and int(setting) > 0:
        return int(setting)

    if hasattr(os, "sched_getaffinity"):  # not on macOS or Windows
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    return min(cores, _MAX_DEFAULT_THREADS)


def share_openmp(parallel: int, thread_number: int) -> None:
    """Lend the C kernel, if there is one, the addresses of GOMP_parallel and omp_get_thread_num."""
    if native_kernels:
        _native.share_openmp(parallel, thread_number)


def xla_handler() -> object:
    """Return the C kernel that is in use, as a capsule for `jax.ffi.register_ffi_target`."""
    return _native.xla_handler(native_kernels.index(name), threads())


select(os.environ.get(VARIABLE, ""))
