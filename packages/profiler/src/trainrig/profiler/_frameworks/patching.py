"""Wrap a framework's functions, to see the calls for which it leaves no event of its own."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from . import lookup
from .adapter import Adapter

Function = Callable[..., Any]
Wrap = Callable[[Function], Function]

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
        undo.enter_context(wrapped(path, _TOOL, functools.partial(_in_span, adapter, label)))
    return True


def _in_span(adapter: Adapter, label: str, function: Function) -> Function:
    def marked(*args: Any, **kwargs: Any) -> Any:
        with adapter.span(label):
            return function(*args, **kwargs)

    return marked


def wrapped(path: str, tool: str, wrap: Wrap) -> contextlib.AbstractContextManager[None]:
    """Do as `wrapped_attribute` does for the function at a path, or raise RuntimeError."""
    lookup.find(path, tool)
    module, _, attributes = path.partition(":")
    owner_path, _, name = attributes.rpartition(".")
    return wrapped_attribute(lookup.find(f"{module}:{owner_path}", tool), name, wrap)


@contextlib.contextmanager
def wrapped_attribute(owner: object, name: str, wrap: Wrap) -> Iterator[None]:
    """Replace a function of a class or a module with `wrap(function)` for the length of the block.

    If something else has wrapped it meanwhile, that wrapper stays, and so does ours inside it. So a
    wrapper must do no harm when it is called after the block.
    """
    function = getattr(owner, name)
    original = vars(owner).get(name)
    wrapper = wrap(function)
    if inspect.isfunction(function):  # a native one has no signature to hand on
        functools.update_wrapper(wrapper, function)

    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        if vars(owner).get(name) is wrapper:
            if original is None:  # the class inherits it
                delattr(owner, name)
            else:
                setattr(owner, name, original)
