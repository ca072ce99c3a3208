"""All that we use of CuPy beyond its documented API.

To call a `RawKernel` takes a fifth of the time that a whole launch may. CuPy's thin binding of the
driver takes next to none.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any


def driver_launch(cupy: ModuleType, kernel: Any) -> tuple[Callable[..., None], int]:
    """Return the binding of cuLaunchKernel, and a `RawKernel`'s handle on the current device."""
    try:
        return cupy.cuda.driver.launchKernel, kernel.kernel.ptr
    except AttributeError as error:
        raise RuntimeError(
            f"trainrig.gpu_ops cannot run dropout on CUDA with CuPy {cupy.__version__}, whose "
            f"private API has changed: {error}. Upgrade trainrig-gpu-ops, or install an earlier "
            "CuPy"
        ) from error
