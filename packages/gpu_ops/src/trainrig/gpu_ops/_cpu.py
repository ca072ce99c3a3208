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

# All the names of kernels, best first. A CPU that can run one can run those after it.
_RANKING = ("avx512_bf16", "avx512", "avx2", "portable", "numpy")

# The most threads that a call starts unless OMP_NUM_THREADS asks for more.
_MAX_DEFAULT_THREADS = 16

# The kernels of the C extension that this CPU can run, best first: for dropout, and for attention.
native_kernels: tuple[str, ...]
attention_kernels: tuple[str, ...]

try:
    # A `from` import alone would blame a missing file on a circular import.
    importlib.import_module(f"{__package__}._native")
    from . import _native
except ImportError as error:
    native_kernels = attention_kernels = ()
    _why_not_native = str(error)
else:
    native_kernels = _native.kernels()
    attention_kernels = _native.attention_kernels()
    _why_not_native = ""

# The kernel in use, which `select` sets. `run` takes the arguments of `_numpy_kernel.run`. It is
# a variable and not a function, which spares each call a Python frame.
name: str
run: Callable[..., None]

# The same for attention, which has no NumPy kernel. `attend` takes the keywords of
# `_native.attend` apart from `kernel`, and may be called only if `is_native()`.
attention_name: str
attend: Callable[..., None]


def available() -> tuple[str, ...]:
    """Return the names that `select` takes on this CPU, best first."""
    present = {*native_kernels, *attention_kernels, "numpy"}
    return tuple(kernel for kernel in _RANKING if kernel in present)


def select(choice: str) -> None:
    """Use the best kernels that are no better than the named one, or the best if it is empty."""
    global name, run, attention_name, attend
    if choice and choice not in available():
        raise ValueError(
            f"{VARIABLE} is {choice!r}, but this install on this CPU has only "
            f"{', '.join(available())}; name one of them or unset it"
        )

    allowed = _RANKING[_RANKING.index(choice) :] if choice else _RANKING
    name = _best(native_kernels, allowed)
    attention_name = _best(attention_kernels, allowed)
    if is_native():
        position = native_kernels.index(name)
        run = functools.partial(_native.run, position)
        attend = functools.partial(
            _native.attend, position, kernel=attention_kernels.index(attention_name)
        )
    elif choice:  # whoever asks for the slow kernel needs no warning
        run = _numpy_kernel.run
    else:
        run = _run_fallback


def _best(kernels: tuple[str, ...], allowed: tuple[str, ...]) -> str:
    return next((kernel for kernel in allowed if kernel in kernels), "numpy")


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
