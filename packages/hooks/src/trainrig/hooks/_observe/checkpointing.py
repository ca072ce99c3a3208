"""Repeating what a hook did to a call when gradient checkpointing recomputes that call.

The repeat belongs to the checkpoint and not to the model. So it happens also when the hook has been
removed by then, and it does not happen to a forward pass that was made without the hook.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from .._core import torch_private
from .._core.attachment import register

Action = Callable[..., Any]
_thread = threading.local()


class Position(NamedTuple):
    """Where a hook sits."""

    module: nn.Module
    before: bool
    hook_id: int


class _Recompute:
    """Wraps one checkpoint's function, with an action for each hooked call inside it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.actions: dict[Position, list[Action]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for position in sorted(self.actions, key=lambda position: -position.hook_id):
                hook = _in_turn(position, iter(self.actions[position]))
                handle = register(position.module, hook, before=position.before)
                stack.enter_context(handle)
                torch_private.keep_order(position.module, handle.id, position.hook_id)
            stack.callback(setattr, _thread, "repeating", repeating())
            _thread.repeating = True
            return self.function(*args, **kwargs)


def _in_turn(position: Position, actions: Iterator[Action]) -> Action:
    def hook(module: nn.Module, *call: Any) -> Any:
        if (action := next(actions, None)) is None:
            return None
        repeat_in_recompute(position, action)  # for checkpoints nested in this one
        return action(*call)

    return hook


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not _Recompute.__call__.__code__:
        yield frame
        frame = frame.f_back


def repeating() -> bool:
    return getattr(_thread, "repeating", False)


def repeat_in_recompute(position: Position, action: Action) -> bool:
    """Have `action` run as the hook when this call is recomputed; tell if a checkpoint took it."""
    found = list(torch_private.checkpoints(_frames()))
    for owner, attribute in found:
        if not isinstance(recompute := getattr(owner, attribute), _Recompute):
            setattr(owner, attribute, recompute := _Recompute(recompute))
        recompute.actions.setdefault(position, []).append(action)
    return bool(found)
