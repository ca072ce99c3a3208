"""Temporary replacement of other libraries' attributes."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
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


def intercepted(
    owner: type, name: str, wrapper: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Route this thread's calls of a method to `wrapper(method, self, ...)`. Hold `LOCK`."""
    thread, plain = threading.get_ident(), getattr(owner, name)

    @functools.wraps(plain)
    def method(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return wrapper(plain, *args, **kwargs)
        return plain(*args, **kwargs)

    return swapped(owner, name, method)
