"""Every use of torch's private API. Importing this does not load torch."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..._core import stack
from ..._core.frameworks import TORCH
from ..._core.stack import Functions

_TOOL = "enqueue with activation checkpointing"
# What torch gives as the id of the backward pass under way when there is none.
_NO_BACKWARD_PASS = -1


def foreach(operation: str) -> Callable[..., Any]:
    """Return the form of an operation, such as "norm", that takes lists of tensors in one call."""
    name = "_foreach_" + operation
    function: Callable[..., Any] | None = getattr(sys.modules["torch"], name, None)
    if function is None:
        raise TORCH.lacks(f"torch.{name}", tool="StopOnNaN")
    return function


def recomputing() -> bool:
    """Whether activation checkpointing is running a forward pass for the second time.

    That is so when checkpointing's code was called from within a backward pass. A gradient hook
    runs in a backward pass too, but with no such code between it and the call of `backward`.
    """
    backward_pass_id = getattr(sys.modules["torch"]._C, "_current_graph_task_id", None)
    if backward_pass_id is not None and backward_pass_id() == _NO_BACKWARD_PASS:
        return False
    if not _called_by_checkpointing():
        return False
    if backward_pass_id is None:  # this could as well be the first forward pass
        raise TORCH.lacks("torch._C._current_graph_task_id", tool=_TOOL)
    return True


def _called_by_checkpointing() -> bool:
    """Whether checkpointing's code is on the stack, inside the innermost call of `backward`."""
    checkpoint = sys.modules.get("torch.utils.checkpoint")
    if checkpoint is None:
        return False
    modules = _recomputing_modules(checkpoint)
    starts_backward_pass = _backward_functions()
    for frame in stack.frames():
        if frame in starts_backward_pass:
            return False
        if frame.f_globals.get("__name__") in modules:
            return True
    return False


@functools.cache
def _backward_functions() -> Functions:
    autograd = sys.modules["torch"].autograd
    return Functions.of(autograd.backward, autograd.grad)


@functools.cache
def _recomputing_modules(checkpoint: ModuleType) -> frozenset[str]:
    """Return the names of the modules whose code recomputes, wherever torch keeps it.

    Autograd can call back into checkpointing in two ways. The reentrant kind is a custom
    `Function`, and the other kind a pair of hooks on saved tensors. Both are found by their public
    base classes, so that their own names do not matter.
    """
    autograd = sys.modules["torch"].autograd
    modules: set[str] = set()
    for base in (autograd.Function, autograd.graph.saved_tensors_hooks):
        subclasses = []
        for value in vars(checkpoint).values():
            if isinstance(value, type) and issubclass(value, base) and value is not base:
                subclasses.append(value)
        if not subclasses:
            name = f"subclass of {base.__name__} in {checkpoint.__name__}"
            raise TORCH.lacks(name, tool="enqueue during a backward pass")
        modules.update(subclass.__module__ for subclass in subclasses)
    return frozenset(modules)
