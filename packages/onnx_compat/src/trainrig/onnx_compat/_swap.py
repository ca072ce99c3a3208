"""Temporary replacement of other libraries' attributes."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

LOCK = threading.RLock()
"""Held while patching and while converting, since tf2onnx keeps its state in globals."""

_MISSING = object()


@contextlib.contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of a module or class, and put back what was there."""
    before = vars(owner).get(name, _MISSING)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _MISSING:
            delattr(owner, name)
        else:
            setattr(owner, name, before)
