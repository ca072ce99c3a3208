"""Reading the Python call stack: who is calling, and from inside which backward pass."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Literal

from . import torch_private
from .python_private import innermost_frame

Phase = Literal["data", "forward", "backward", "optimizer", "communication"]

# A line in one of these is never the one to show. That goes for all of trainrig, whose profiler
# wraps an optimizer's step.
_LIBRARIES = ("torch.", "trainrig.", "contextlib.")
UNKNOWN_LINE = "<unknown>", 0


def frames(innermost: FrameType | None = None) -> Iterator[FrameType]:
    """Yield the frames from `innermost` outwards; by default, from the one that iterates."""
    frame = innermost
    if frame is None:
        frame = inspect.currentframe()
        frame = frame and frame.f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_users(frame: FrameType) -> bool:
    """Tell whether the frame's line may be shown as the place of a fault."""
    module_name = frame.f_globals.get("__name__")
    return not f"{module_name}.".startswith(_LIBRARIES)


def calling_line() -> tuple[str, int]:
    """Return the file and line of the innermost frame of the user's."""
    for frame in frames():
        if is_users(frame):
            return frame.f_code.co_filename, frame.f_lineno
    return UNKNOWN_LINE


def first_argument(frame: FrameType) -> object:
    """Return the first positional argument of the frame's function, or None if it takes none."""
    code = frame.f_code
    if not code.co_argcount:
        return None
    return frame.f_locals.get(code.co_varnames[0])


def running_object(frame: FrameType) -> object:
    """Return `self` if the frame runs a method from outside this package, and otherwise None."""
    # Reading a frame's locals is slow, so the name of the argument is tested first.
    if frame.f_code.co_varnames[:1] != ("self",):
        return None
    # A frame keeps the locals that were read. Those of a method that walks the stack include its
    # own frame, and that cycle would keep the tensors of all its callers alive.
    if frame.f_globals.get("__name__", "").startswith("trainrig.hooks."):
        return None
    return frame.f_locals.get("self")


def inside_compiled_function() -> bool:
    """Tell whether the caller runs under `torch.compile`, which `eager` may have turned off."""
    entry = torch_private.compiled_entry_code()
    return any(frame.f_code is entry for frame in frames())


def backward_calls(thread: int) -> list[FrameType]:
    """Return the frames in which `thread` started the running backward passes, innermost first.

    There are several when a reentrant checkpoint runs a pass of its own inside the user's. The
    thread must be named because, on an accelerator, hooks run in another one.
    """
    entry = torch_private.backward_entry_code()
    return [frame for frame in frames(innermost_frame(thread)) if frame.f_code is entry]
