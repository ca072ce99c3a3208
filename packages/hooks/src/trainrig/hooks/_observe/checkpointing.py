"""Replaying what a hook did to a call when gradient checkpointing recomputes that call.

    with edit(model, "fc", lambda name, output: output + 1):
        loss = checkpoint(model, x).sum()
    loss.backward()

Here the backward pass runs `fc` again, and by then the hook is gone. Unless 1 is added again, the
gradients are those of another function. So the hook leaves an action with each checkpoint around
it, and the checkpoint installs its actions as hooks for as long as it recomputes.

The replay thus belongs to the checkpoint and not to the model. It happens after the hook has been
removed, and it does not happen to a forward pass that was made without the hook.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from .._core import self_checks, torch_private
from .._core.attachment import register
from .._core.stack import frames

# A hook without the module: a function of (args, kwargs) before a call, and of `output` too after.
Action = Callable[..., Any]


class Position(NamedTuple):
    """Where a hook sits: on which module, on which side of the call, and among which others."""

    module: nn.Module
    before: bool
    hook_id: int


class _ThreadState(threading.local):
    replaying = False
    # How many blocks of saved-tensor hooks were open when the innermost replay began.
    outer_pack_hooks = 0


_thread = _ThreadState()


class _Replay:
    """Wraps one checkpoint's function, with an action for each hooked call inside it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.actions: dict[Position, list[Action]] = {}  # in the order of the module's calls

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as undo:
            # Each stand-in moves ahead of all hooks with a greater id than its original's, and so
            # of all earlier stand-ins. Installing the last one first thus keeps their order.
            for position in sorted(self.actions, key=lambda position: -position.hook_id):
                hook = _replaying_hook(position, iter(self.actions[position]))
                handle = undo.enter_context(register(position.module, hook, before=position.before))
                torch_private.keep_order(position.module, handle.id, position.hook_id)

            undo.callback(setattr, _thread, "replaying", _thread.replaying)
            undo.callback(setattr, _thread, "outer_pack_hooks", _thread.outer_pack_hooks)
            _thread.replaying = True
            _thread.outer_pack_hooks = len(torch_private.pack_hooks())
            return self.function(*args, **kwargs)


def _replaying_hook(position: Position, actions: Iterator[Action]) -> Callable[..., Any]:
    """Return a module hook that runs the next of `actions` at each call."""

    def hook(module: nn.Module, *call: Any) -> Any:
        action = next(actions, None)
        if action is None:
            return None
        # A checkpoint nested in this one starts afresh now, and will recompute the call again.
        replay_in_recomputation(position, action)
        return action(*call)

    return hook


def is_replaying() -> bool:
    """Tell whether this thread is recomputing a checkpoint that holds actions."""
    return _thread.replaying


def require_replay(tool: str) -> None:
    """Raise if a checkpoint may enclose this call, and is of a kind that we cannot replay in."""
    self_checks.require(tool, self_checks.hook_order)
    if torch_private.has_saved_tensor_hooks():
        self_checks.require(tool, self_checks.non_reentrant_checkpoints)
    # Inference mode gives the same sign as a reentrant checkpoint, but no backward pass follows it.
    if torch_private.inside_custom_function() and not torch.is_inference_mode_enabled():
        self_checks.require(tool, self_checks.reentrant_checkpoints)


def replay_in_recomputation(position: Position, action: Action) -> bool:
    """Have `action` run as the hook when this call is recomputed; tell if a checkpoint took it."""
    checkpoints = _enclosing_checkpoints()
    for owner, attribute in checkpoints:
        replay = getattr(owner, attribute)
        if not isinstance(replay, _Replay):
            replay = _Replay(replay)
            setattr(owner, attribute, replay)
        replay.actions.setdefault(position, []).append(action)
    return bool(checkpoints)


def _enclosing_checkpoints() -> list[torch_private.Checkpoint]:
    """Return the checkpoints around this call; in a replay, only those that began inside it.

    One further out has merely called `backward` in its forward pass. It did not make this call.
    """
    checkpoints = list(torch_private.reentrant_checkpoints(_frames_since_replay()))
    if torch_private.has_saved_tensor_hooks():
        pack_hooks = torch_private.pack_hooks()[_thread.outer_pack_hooks :]
        checkpoints += torch_private.non_reentrant_checkpoints(pack_hooks)
    return checkpoints


def _frames_since_replay() -> Iterator[FrameType]:
    for frame in frames():
        if frame.f_code is _Replay.__call__.__code__:
            return
        yield frame
