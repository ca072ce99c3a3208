"""Kineto's categories ("cat"), which say whether an event is the host's or a device's.

A process id cannot tell. Kineto files a GPU under its index, a container's main process is number
1, and idle Python threads go under 0. The capitalised names are those of old versions.
"""

import re

OPS = ("cpu_op", "Operator")
# On the host, beside ops, annotations and the calls of a device's runtime.
OTHER_HOST = ("Trace", "overhead", "cpu_instant_event", "python_function")

COPIES = ("gpu_memcpy", "gpu_memset", "Memcpy", "Memset")
GPU_WORK = ("kernel", "Kernel", *COPIES)
# These are drawn on a device, which does nothing in them: the annotations around its kernels, its
# waits, and ranges that carry hardware counters, whose times are made up.
ON_DEVICE_NO_WORK = ("gpu_user_annotation", "cuda_sync", "cuda_event", "cuda_profiler_range")

_RUNTIME_CALL = re.compile(r"\w+_(runtime|driver)|Runtime")


def is_runtime_call(category: object) -> bool:
    """Whether it holds the host's calls of a device's runtime, launches among them.

    >>> is_runtime_call("cuda_driver"), is_runtime_call("xpu_runtime"), is_runtime_call("kernel")
    (True, True, False)
    """
    return bool(_RUNTIME_CALL.fullmatch(str(category)))


def is_frameworks(category: object) -> bool:
    """Whether it holds the host's events that are not the program's own annotations."""
    return category in OPS or category in OTHER_HOST or is_runtime_call(category)


def is_hosts(category: object) -> bool:
    """Whether it is known to be the host's."""
    return category == "user_annotation" or is_frameworks(category)


def is_devices(category: object) -> bool:
    """Whether it is known to be a device's."""
    return category in GPU_WORK or category in ON_DEVICE_NO_WORK
