"""The one private name of the standard library that the package uses."""

import gc
import sys
from types import FrameType


def innermost_frame(thread: int) -> FrameType | None:
    """Return the frame that `thread` is running, or None if the thread has ended."""
    # In Python 3.11, a garbage collection inside `_current_frames` can deadlock.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames().get(thread)
    finally:
        if was_collecting:
            gc.enable()
