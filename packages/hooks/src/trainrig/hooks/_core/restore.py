"""Putting back what a trial run changes: random state and buffers."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from . import torch_private
from .values import is_allocated


@contextlib.contextmanager
def same_random_state() -> Iterator[None]:
    """Rewind the global generators of Python, NumPy and torch afterwards."""
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        numpy = sys.modules.get("numpy")
        if numpy:
            undo.callback(numpy.random.set_state, numpy.random.get_state())

        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator:
            backend = torch.get_device_module(accelerator)
            # Asking for a generator's state would start a device that the program does not use.
            if getattr(backend, "is_initialized", lambda: True)():
                for index in range(torch.accelerator.device_count()):
                    undo.callback(backend.set_rng_state, backend.get_rng_state(index), index)
        yield


@contextlib.contextmanager
def same_buffers(model: nn.Module) -> Iterator[None]:
    """Restore the buffers afterwards, whether they were written to or replaced."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            undo.callback(
                _rebind_buffers, module, torch_private.buffers(module), dict(vars(module))
            )
            for buffer in module.buffers(recurse=False):
                if not nn.parameter.is_lazy(buffer):
                    undo.callback(_restore_values, buffer, buffer.detach().clone())
        yield


def _restore_values(tensor: Tensor, saved: Tensor) -> None:
    if not is_allocated(tensor):
        return
    # Through .data, so that a graph that the caller has yet to run backward stays valid.
    if tensor.shape == saved.shape:
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(saved)
    else:
        tensor.data = saved


def _rebind_buffers(
    module: nn.Module, buffers: dict[str, Tensor | None], attributes: dict[str, Any]
) -> None:
    """Give a module that has replaced, added or dropped a buffer its old `buffers` again.

    It gets its old `attributes` too, since they may describe a buffer. A rotary cache that has
    grown from 8 to 16 positions, say, must not get back the short table and keep `length == 16`.
    """
    present = torch_private.buffers(module)
    if present.keys() == buffers.keys() and all(present[name] is buffers[name] for name in present):
        return
    for name in present.keys() - buffers.keys():
        delattr(module, name)
    vars(module).clear()
    vars(module).update(attributes)
    for name, buffer in buffers.items():
        if name in present:
            setattr(module, name, buffer)  # which keeps it out of the state_dict if it was
        else:
            module.register_buffer(name, buffer)
