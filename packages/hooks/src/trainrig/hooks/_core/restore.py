"""Putting back what a trial run changes."""

import contextlib
import copy
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from . import torch_private
from .values import floats, is_allocated


@contextlib.contextmanager
def same_random_state() -> Iterator[None]:
    """Rewind the global generators of Python, NumPy and torch afterwards."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if accelerator := torch.accelerator.current_accelerator(check_available=True):
            backend = torch.get_device_module(accelerator)
            if getattr(backend, "is_initialized", lambda: True)():
                for index in range(torch.accelerator.device_count()):
                    stack.callback(backend.set_rng_state, backend.get_rng_state(index), index)
        yield


def _put_back(tensor: Tensor, saved: Tensor) -> None:
    # Through .data, so that a graph that the caller has yet to run backward stays valid.
    if not is_allocated(tensor):
        return
    if tensor.shape == saved.shape:
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(saved)
    else:
        tensor.data = saved


def _rebind(module: nn.Module, buffers: dict[str, Tensor | None], rest: dict[str, Any]) -> None:
    """Undo a swap of buffers, along with attributes that describe them, as a cache's length."""
    now = torch_private.buffers(module)
    if now.keys() == buffers.keys() and all(now[name] is buffers[name] for name in now):
        return
    for name in now.keys() - buffers.keys():
        delattr(module, name)
    vars(module).clear()
    vars(module).update(rest)
    for name, buffer in buffers.items():
        if name in now:
            setattr(module, name, buffer)
        else:
            module.register_buffer(name, buffer)


def _point_back(weight: Tensor, data: Tensor) -> None:
    """Undo `weight.data = ...`, which is no op and writes to no memory."""
    if weight.untyped_storage() is not data.untyped_storage():
        weight.data = data


@contextlib.contextmanager
def same_buffers(model: nn.Module) -> Iterator[None]:
    """Restore the buffers afterwards, whether they were written to or replaced."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.callback(_rebind, module, torch_private.buffers(module), dict(vars(module)))
            for buffer in module.buffers(recurse=False):
                if not nn.parameter.is_lazy(buffer):
                    stack.callback(_put_back, buffer, buffer.detach().clone())
        yield


class TrainingState(contextlib.ExitStack):
    """Restores gradients, weights and optimizers on exit, copying only those that change."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.leaves: dict[int, Tensor] = {}
        self._unchanged: dict[torch.UntypedStorage, list[Tensor]] = {}
        self._optimizers: set[torch.optim.Optimizer] = set()
        for parameter in model.parameters():
            if not nn.parameter.is_lazy(parameter):
                self.add_leaf(parameter)
                self._add_weight(parameter)
        self.enter_context(register_optimizer_step_pre_hook(self._add_optimizer))

    def add_leaf(self, leaf: Tensor) -> None:
        """Set the gradient of `leaf` aside, so that the run starts from none."""
        if id(leaf) not in self.leaves:
            self.leaves[id(leaf)] = leaf
            self.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None

    def _add_weight(self, weight: Tensor) -> None:
        if type(weight) in (Tensor, nn.Parameter) and weight.layout == torch.strided:
            self.callback(_point_back, weight, weight.data)
        if (values := floats(weight)) is not None:
            self._unchanged.setdefault(values.untyped_storage(), []).append(values)

    def before_write(self, values: Tensor) -> None:
        for weights in self._unchanged.pop(values.untyped_storage(), ()):
            self.callback(_put_back, weights, weights.clone())

    def _add_optimizer(self, optimizer: torch.optim.Optimizer, *call: Any) -> None:
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            for group in optimizer.param_groups:
                for weight in group["params"]:
                    self._add_weight(weight)
            saved = dict(optimizer.state)
            optimizer.state.update({key: copy.deepcopy(state) for key, state in saved.items()})
            self.callback(optimizer.state.update, saved)
            self.callback(optimizer.state.clear)
