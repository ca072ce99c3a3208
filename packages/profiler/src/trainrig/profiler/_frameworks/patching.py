"""Put in the trace the calls for which a framework leaves no event of its own."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from . import lookup
from .adapter import Adapter

_TOOL = "the finding host_sync"


def mark_calls(adapter: Adapter, labels: Mapping[str, str], undo: contextlib.ExitStack) -> bool:
    """Wrap each function in a span until `undo` closes. `labels` maps its path to the span's name.

    If one of them has moved, warn and wrap none, since a trace in which only some waits are marked
    would be misread. Return whether they were wrapped.
    """
    try:
        for path in labels:
            lookup.find(path, _TOOL)
    except RuntimeError as problem:
        lookup.warn(problem)
        return False
    for path, label in labels.items():
        owner_path, _, name = path.rpartition(".")
        owner = lookup.find(owner_path, _TOOL)
        undo.enter_context(_replaced(owner, name, _in_span(getattr(owner, name), adapter, label)))
    return True


def _in_span(function: Callable[..., Any], adapter: Adapter, label: str) -> Callable[..., Any]:
    def marked(*args: Any, **kwargs: Any) -> Any:
        with adapter.span(label):
            return function(*args, **kwargs)

    return marked


@contextlib.contextmanager
def _replaced(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Replace an attribute of a class or a module for the length of the block."""
    original = vars(owner).get(name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if original is None:  # the class inherits it
            delattr(owner, name)
        else:
            setattr(owner, name, original)
