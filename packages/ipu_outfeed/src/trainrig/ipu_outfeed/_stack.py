"""Who is calling, for what the frameworks tell in no other way."""

import sys
from collections.abc import Iterator
from typing import Any


def callers() -> Iterator[tuple[str, str]]:
    """Yield the module and function name of each frame of the stack, innermost first."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        yield frame.f_globals.get("__name__", ""), frame.f_code.co_name
        frame = frame.f_back
