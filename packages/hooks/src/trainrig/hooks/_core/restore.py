"""Putting back what a trial run changes: random state, buffers, gradients, weights, optimizers."""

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


def _restore_storage(weight: Tensor, data: Tensor) -> None:
    """Undo `weight.data = ...`, which is no op and writes to no memory."""
    if weight.untyped_storage() is not data.untyped_storage():
        weight.data = data


class TrainingState(contextlib.ExitStack):
    """Restores gradients, weights and optimizers on exit, copying only those that change.

    The caller must report each write with `before_write`. `leaves` has, by id, the tensors whose
    gradients were set aside.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.leaves: dict[int, Tensor] = {}
        # By storage, since a write through any view counts, and weights may share one.
        self._uncopied_weights: dict[torch.UntypedStorage, list[Tensor]] = {}
        self._optimizers: set[torch.optim.Optimizer] = set()
        for parameter in model.parameters():
            if not nn.parameter.is_lazy(parameter):
                self.add_leaf(parameter)
                self._add_weight(parameter)
        # We are not told of the step's optimizers, so each is met as it is about to step.
        self.enter_context(register_optimizer_step_pre_hook(self._add_optimizer))

    def add_leaf(self, leaf: Tensor) -> None:
        """Set the gradient of `leaf` aside, so that the run starts from none."""
        if id(leaf) not in self.leaves:
            self.leaves[id(leaf)] = leaf
            self.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None

    def before_write(self, values: Tensor) -> None:
        """Copy any weights that share memory with `values`, if this is the first write to it."""
        for weight in self._uncopied_weights.pop(values.untyped_storage(), ()):
            self.callback(_restore_values, weight, weight.clone())

    def _add_weight(self, weight: Tensor) -> None:
        if type(weight) in (Tensor, nn.Parameter) and weight.layout == torch.strided:
            self.callback(_restore_storage, weight, weight.data)
        values = floats(weight)
        if values is not None:
            self._uncopied_weights.setdefault(values.untyped_storage(), []).append(values)

    def _add_optimizer(self, optimizer: torch.optim.Optimizer, *call: Any) -> None:
        if optimizer in self._optimizers:
            return
        self._optimizers.add(optimizer)
        for group in optimizer.param_groups:
            for weight in group["params"]:
                self._add_weight(weight)

        # The optimizer works on copies of its state, and gets the originals back.
        originals = dict(optimizer.state)
        for weight, state in originals.items():
            optimizer.state[weight] = copy.deepcopy(state)
        self.callback(optimizer.state.update, originals)
        self.callback(optimizer.state.clear)  # callbacks run in reverse, so this one is first
