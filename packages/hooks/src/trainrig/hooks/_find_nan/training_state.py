"""Puts back what a step changes: weights, gradients, optimizers, and any tensor that it writes."""

import contextlib
import copy
import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakTensorKeyDictionary

from .._core import torch_private
from .._core.nested import tensors
from .._core.stack import frames
from .elements import all_finite
from .ops import Op, floats_in
from .snapshots import Snapshots
from .storages import local_memory, storages_of


class TrainingState(contextlib.ExitStack):
    """Restores on exit what the step has written to the tensors that were there before it.

    Call `before_op` and `after_op` around every op, and `add_optimizer` before one steps.
    """

    def __init__(self) -> None:
        super().__init__()
        self.leaves: dict[int, Tensor] = {}  # by id, the tensors that may get a gradient
        self._optimizers: list[Optimizer] = []
        self._new_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._data = WeakTensorKeyDictionary()  # for each tensor, the `.data` that it had
        self._zeroed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # stale gradients
        self._snapshots = self.enter_context(contextlib.closing(Snapshots()))
        self._gradients = self.enter_context(contextlib.ExitStack())
        self.callback(self._snapshots.restore_all)
        self.callback(self._restore_data)

    def add_model(self, model: nn.Module) -> None:
        """Save the trainable weights now, since a kernel or a thread may write to them unseen."""
        weights = [weight for weight in model.parameters() if not nn.parameter.is_lazy(weight)]
        # One bad gradient shows that all are left over from the step that failed.
        are_stale = any(map(_has_bad_gradient, weights))
        for weight in weights:
            self._add_leaf(weight, is_stale=are_stale)
            self._keep_data(weight)
            if weight.requires_grad:
                self._save(weight)
        for module in model.modules():
            table = torch_private.weight_table(module)
            self.callback(_rebind_weights, module, dict(table.items()))

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """Save all that `optimizer` may write, which a fused one does out of our sight."""
        if any(optimizer is known for known in self._optimizers):
            return
        self._optimizers.append(optimizer)
        for group in optimizer.param_groups:
            # Some count their steps here. The rate is a scheduler's, which is not rewound.
            settings = {key: value for key, value in group.items() if key != "lr"}
            self.callback(group.update, settings)
            for weight in group["params"]:
                self._keep_data(weight)
                self._save(weight)

        # The optimizer works on copies of its containers, which hold the same tensors.
        originals = dict(optimizer.state)
        for weight, state in originals.items():
            kept = {id(tensor): tensor for tensor in tensors(state)}
            for tensor in kept.values():
                self._keep_data(tensor)
                self._save(tensor)
            optimizer.state[weight] = copy.deepcopy(state, kept)
        self.callback(optimizer.state.update, originals)
        self.callback(optimizer.state.clear)  # callbacks run in reverse, so this one is first

    def before_op(self, op: Op) -> None:
        """Save what `op` will overwrite, and meet the leaves that are not the model's weights."""
        if torch_private.backward_id() == torch_private.NO_BACKWARD:
            for tensor in op.tensors:
                if tensor.requires_grad and tensor.is_leaf and id(tensor) not in self.leaves:
                    self._add_leaf(tensor, is_stale=_has_bad_gradient(tensor))

        if self._zeroed and op.name.endswith("zero_"):
            self._zeroed.difference_update(storages_of(op.targets))

        # Reading `.data` is a `detach`, and comes before `average.data = average.data * decay`.
        if op.name == "detach" and not self.is_new(op.tensors[0]) and not _inside_fsdp():
            self._keep_data(op.tensors[0])

        for target in op.tensors if op.is_collective else op.targets:
            memory = local_memory(target)
            if memory is None or self.is_new(memory) or self._snapshots.has(memory):
                continue
            # FSDP keeps track of which of its buffers hold gathered weights.
            if not _inside_fsdp():
                self._snapshots.save(memory)

    def after_op(self, op: Op, result: Any) -> None:
        """Note the memory that `op` has allocated."""
        made = set(storages_of(tensors(result)))
        if made and op.name != "tensor":  # whose input is its result
            made.difference_update(storages_of(op.tensors))
        self._new_storages.update(made)

    def is_new(self, tensor: Tensor) -> bool:
        """Tell whether the step has allocated the memory of `tensor`."""
        return all(storage in self._new_storages for storage in storages_of([tensor]))

    def has_zeroed_gradients(self) -> bool:
        """Tell whether the step has yet to clear a gradient that we set to zero, as it was bad."""
        gradients = tensors([leaf.grad for leaf in self.leaves.values()])
        return any(storage in self._zeroed for storage in storages_of(gradients))

    def _save(self, tensor: Tensor) -> None:
        memory = local_memory(tensor)
        if memory is not None and not self.is_new(memory):
            self._snapshots.save(memory)

    def _add_leaf(self, leaf: Tensor, *, is_stale: bool) -> None:
        """Let the step add to the gradient of `leaf`, or to zeros if that `is_stale`."""
        self.leaves[id(leaf)] = leaf
        gradient = leaf.grad
        if gradient is not None and _is_plain(gradient):
            self._save_gradient(leaf, gradient)
        else:
            self._gradients.callback(setattr, leaf, "grad", gradient)
            if gradient is None:
                return
            gradient = leaf.grad = gradient.detach().clone()
        if is_stale:
            for values in floats_in(gradient):
                values.data.zero_()
                self._zeroed.add(values.untyped_storage())

    def _save_gradient(self, leaf: Tensor, gradient: Tensor) -> None:
        """Save it without keeping it alive, so that `zero_grad` still frees its memory."""
        position = self._snapshots.copy(gradient)
        reference = weakref.ref(gradient)
        allocate = functools.partial(
            torch.empty_strided,
            gradient.shape,
            gradient.stride(),
            dtype=gradient.dtype,
            device=gradient.device,
        )

        def restore() -> None:
            leaf.grad = None
            original = reference()
            if original is None:
                original = allocate()
            self._snapshots.load(position, original)
            leaf.grad = original

        self._gradients.callback(restore)

    def _keep_data(self, tensor: Tensor) -> None:
        """Prepare to undo `tensor.data = ...`, which is no op and writes to no memory."""
        if _is_plain(tensor) and tensor not in self._data:
            self._data[tensor] = tensor.data

    def _restore_data(self) -> None:
        for tensor, data in list(self._data.items()):
            if tensor.untyped_storage() is not data.untyped_storage():
                tensor.data = data


def _rebind_weights(module: nn.Module, originals: dict[str, Tensor | None]) -> None:
    """Undo `module.weight = ...` and `load_state_dict(assign=True)`."""
    present = dict(torch_private.weight_table(module).items())
    for name, original in originals.items():
        replacement = present.get(name)
        # FSDP2 swaps shards, which are of another class, for full weights, and keeps track of it.
        if replacement is not original and type(replacement) is type(original):
            setattr(module, name, original)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    return type(tensor) in (Tensor, nn.Parameter) and is_dense and tensor.numel() > 0


def _has_bad_gradient(leaf: Tensor) -> bool:
    return not all(map(all_finite, floats_in(leaf.grad)))


def _inside_fsdp() -> bool:
    return any(map(torch_private.is_fsdp_frame, frames()))
