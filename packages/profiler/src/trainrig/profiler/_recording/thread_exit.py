"""A last chance to stop torch's profiler, which no other thread can do for this one."""

import threading
import weakref
from collections.abc import Callable

_this_thread = threading.local()


class _Sentinel:
    """Python drops a thread's local variables on that thread, as it ends."""


def call_when_thread_ends(callback: Callable[[], object]) -> Callable[[], object]:
    """Call back as this thread ends, or at exit on the main one. Return what cancels that."""
    if not hasattr(_this_thread, "sentinel"):
        _this_thread.sentinel = _Sentinel()
    return weakref.finalize(_this_thread.sentinel, callback).detach
