"""Temporary stand-ins for the attributes of Keras's objects."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

_MISSING = object()


class Patch(NamedTuple):
    """An attribute to put on an object."""

    target: Any
    name: str
    value: Any


@contextlib.contextmanager
def patched(patches: Sequence[Patch]) -> Iterator[None]:
    """Set attributes on instances for the length of a block, shadowing methods of their classes.

    This writes to each `__dict__`, because `setattr` would have Keras track the value as part of
    the model.
    """
    before = [vars(target).get(name, _MISSING) for target, name, _ in patches]
    for target, name, value in patches:
        vars(target)[name] = value
    try:
        yield
    finally:
        for (target, name, _), value in zip(patches, before, strict=True):
            if value is _MISSING:
                vars(target).pop(name, None)
            else:
                vars(target)[name] = value
