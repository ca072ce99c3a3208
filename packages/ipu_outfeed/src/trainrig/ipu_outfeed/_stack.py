"""Who is calling, for what the frameworks tell in no other way."""

import sys
from collections.abc import Iterator
from types import FrameType


def frames() -> Iterator[FrameType]:
    """Yield the frames of the stack, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def callers() -> Iterator[tuple[str, str]]:
    """Yield the module and function name of each frame of the stack, innermost first."""
    return ((frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame in frames())
