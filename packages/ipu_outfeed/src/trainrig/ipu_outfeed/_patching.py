"""Temporary stand-ins for the attributes of Keras's objects."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

# An object, and the name and value of an attribute to put on it.
Patch = tuple[Any, str, Any]
_MISSING = object()


@contextlib.contextmanager
def patched(patches: Sequence[Patch]) -> Iterator[None]:
    """Shadow methods on instances, out of sight of Keras's attribute tracking."""
    saved: list[Patch] = [
        (vars(obj), name, vars(obj).get(name, _MISSING)) for obj, name, _ in patches
    ]
    for obj, name, value in patches:
        obj.__dict__[name] = value
    try:
        yield
    finally:
        for attributes, name, value in reversed(saved):
            if value is _MISSING:
                attributes.pop(name, None)
            else:
                attributes[name] = value
