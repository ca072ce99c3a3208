"""Temporary replacement of other libraries' attributes."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

from . import internals

LOCK = threading.RLock()
"""Held while patching and while converting, since tf2onnx keeps its state in globals."""

_MISSING = object()


@contextlib.contextmanager
def assigned(owner: ModuleType | type, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of a module or class. Afterward put back what was there, if anything."""
    # Not getattr: a class that inherited the attribute must go back to inheriting it.
    before = vars(owner).get(name, _MISSING)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _MISSING:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def swapped(owner: ModuleType | type, name: str, value: Any) -> AbstractContextManager[None]:
    """Replace an attribute of a framework's module or class.

    Raises IncompatibleFramework if there is none, since nothing would call the replacement.
    """
    _current(owner, name)
    return assigned(owner, name, value)


def wrapped(
    owner: ModuleType | type, name: str, wrap: Callable[[Any], Any]
) -> AbstractContextManager[None]:
    """Replace a function of a framework's module or class by `wrap(function)`."""
    return assigned(owner, name, wrap(_current(owner, name)))


def intercepted(
    owner: type, name: str, wrapper: Callable[..., Any]
) -> AbstractContextManager[None]:
    """Route this thread's calls of a method to `wrapper(method, self, ...)`. Hold `LOCK`.

    Other threads, which may be training with the same classes, keep getting the plain method.
    """
    thread = threading.get_ident()
    plain = _current(owner, name)

    @functools.wraps(plain)
    def method(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return wrapper(plain, *args, **kwargs)
        return plain(*args, **kwargs)

    return assigned(owner, name, method)


def _current(owner: ModuleType | type, name: str) -> Any:
    path = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
    framework = path.partition(".")[0]
    return internals.attribute(framework, owner, name)
