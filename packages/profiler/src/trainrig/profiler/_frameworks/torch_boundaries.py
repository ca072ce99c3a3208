"""The points at which a running torch program can be asked to start or stop its profiler."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from . import lookup, torch_private

_TOOL = "capturing"

_listeners: tuple[Callable[..., None], ...] = ()  # replaced and never altered


@functools.cache
def hook_optimizers() -> None:
    """Register one hook for good: adding or removing one while an optimiser steps would raise."""

    def after_step(*_: object) -> None:
        for listener in _listeners:
            listener(is_step=True)

    register = lookup.find("torch.optim.optimizer:register_optimizer_step_post_hook", _TOOL)
    register(torch_private.not_compiled(after_step))


@contextlib.contextmanager
def watching(listener: Callable[..., None]) -> Iterator[None]:
    """Call `listener(is_step=...)` after each optimiser's step, and before each model's call."""
    global _listeners
    torch_private.in_backward()  # listeners ask this: if it has moved, raise here instead
    hook_optimizers()
    with contextlib.ExitStack() as stack:
        if not torch_private.has_compiled():  # or wrapping modules would make it compile again
            stack.enter_context(outermost_modules(lambda _: listener(is_step=False), None, _TOOL))
        _listeners += (listener,)
        try:
            yield
        finally:
            _listeners = tuple(other for other in _listeners if other != listener)


def outermost_modules(
    before: Callable[[Any], object], after: Callable[[Any], None] | None, tool: str
) -> contextlib.AbstractContextManager[None]:
    """Give each module that no other module calls to `before`, and once it returns to `after`."""
    this_thread = threading.local()

    def around(call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(this_thread, "inside", False):
            return call(module, *args, **kwargs)
        before(module)
        this_thread.inside = True
        try:
            result = call(module, *args, **kwargs)
        finally:
            this_thread.inside = False
        if after is not None:
            after(module)
        return result

    return torch_private.around_modules(around, tool)
