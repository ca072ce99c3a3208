"""Every use of torch's private API."""

import torch

from . import _stack


def recomputing() -> bool:
    """Whether activation checkpointing is running a forward pass for the second time."""
    if torch._C._current_graph_task_id() == -1:
        return False
    for module, function in _stack.callers():
        if function == "_engine_run_backward":
            break
        if module == "torch.utils.checkpoint":
            return True
    return False
