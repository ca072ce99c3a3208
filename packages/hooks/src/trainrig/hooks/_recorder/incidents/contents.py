"""Gathers what an incident's file holds, within a limit on its size.

Sharded tensors are made whole, which takes every rank. So all ranks gather, and only the one that
writes keeps the result.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._core.nested import tensors
from ..._core.values import is_distributed
from ..replay.start import Start
from ..training import Training
from .encoding import UnstorableError, encode
from .stored import FORMAT, VERSION


class Contents:
    """`parts` is what the file gets, and `notes` say what had to be left out."""

    def __init__(self, training: Training, most_bytes: int, *, is_writer: bool) -> None:
        self._training = training
        self._bytes_left = most_bytes
        self._is_writer = is_writer
        self.notes: list[str] = []
        self.parts: dict[str, Any] = {"format": FORMAT, "version": VERSION, "left_out": {}}

    def add_model(self) -> None:
        """Add the weights and buffers. Frozen weights are the first to go, as with LoRA."""
        modules = self._training.modules
        weights = self._training.named_weights()
        trained = {name: weight for name, weight in weights.items() if weight.requires_grad}
        buffers = {name: t for name, t in self._training.named_buffers() if _is_storable(t)}
        self.parts["eval"] = [name for name, module in modules.items() if not module.training]
        self.parts["trained"] = list(trained)
        if not all(map(_is_storable, trained.values())):
            self.leave_out("weights", "The weights are not stored: they are a tensor subclass.")
            return
        if not self._reserve("weights", "The weights are", [*trained.values(), *buffers.values()]):
            return

        frozen = {name: weight for name, weight in weights.items() if name not in trained}
        if not (all(map(_is_storable, frozen.values())) and self._fits(frozen.values())):
            self.notes.append("The frozen weights are not stored; a replay uses your model's own.")
            frozen = {}
        self.parts["weights"] = self._stored_all(trained | frozen)
        self.parts["buffers"] = self._stored_all(buffers)

    def add_gradients(self) -> None:
        """Add the gradients, from which an update can be run again."""
        weights = self._training.named_weights().items()
        gradients = {name: weight.grad for name, weight in weights if weight.grad is not None}
        if self._reserve("gradients", "The gradients are", gradients.values()):
            self.parts["gradients"] = self._stored_all(gradients)

    def add_optimizers(self) -> None:
        """Add each optimizer's class, state, and the names of the weights in its groups."""
        optimizers = self._training.optimizers
        states = [list(optimizer.state.values()) for optimizer in optimizers]
        if not self._reserve("optimizers", "The optimizer's state is", tensors(states)):
            return
        try:
            self.parts["optimizers"] = list(map(self._stored_optimizer, optimizers))
        except (UnstorableError, RuntimeError) as error:  # as from one that is sharded by rank
            self.leave_out("optimizers", f"The optimizer's state is not stored: {error}")

    def add_steps(self, starts: Sequence[Start]) -> None:
        """Add each step's batch and random state. This concerns the writer alone."""
        if not self._is_writer:
            return
        try:
            self.parts["steps"] = [
                {
                    "batch": encode(start.batch, _local_copy),
                    "random_state": encode(start.random_state, _local_copy),
                    "autocast": next(iter(start.autocast.values()), None),
                }
                for start in starts
            ]
        except UnstorableError as error:
            self.leave_out("steps", f"The batch is not stored, since it holds {error}.")

    def add_history(self, records: list[dict[str, Any]], marks: list[tuple[int, str]]) -> None:
        """Add the run's curves as columns, and the incidents to mark on them."""
        self.parts["marks"] = marks
        self.parts["history"] = {
            key: torch.tensor(
                [torch.nan if record[key] is None else record[key] for record in records],
                dtype=torch.float64,
                device="cpu",
            )
            for key in ("step", "loss", "grad_norm")
        }

    def leave_out(self, part: str, reason: str) -> None:
        """Record why `part` is missing, for the message now and for the error later."""
        self.parts["left_out"][part] = reason
        self.notes.append(reason)

    def _stored_optimizer(self, optimizer: Optimizer) -> dict[str, Any]:
        names = {id(weight): name for name, weight in self._training.named_weights().items()}
        groups = [group["params"] for group in optimizer.param_groups]
        return {
            "class": [type(optimizer).__module__, type(optimizer).__name__],
            "weights": [[names.get(id(weight)) for weight in group] for group in groups],
            "state": encode(optimizer.state_dict(), self._stored),
        }

    def _reserve(self, part: str, subject: str, found: Iterable[Tensor]) -> bool:
        if self._fits(found):
            return True
        self.leave_out(part, f"{subject} not stored; that would need a larger max_bytes=.")
        return False

    def _fits(self, found: Iterable[Tensor]) -> bool:
        size = sum(tensor.numel() * tensor.element_size() for tensor in found)
        if size > self._bytes_left:
            return False
        self._bytes_left -= size
        return True

    def _stored_all(self, named: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: self._stored(tensor) for name, tensor in named.items()}

    def _stored(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        if is_distributed(tensor):
            tensor = tensor.full_tensor()  # type: ignore[attr-defined]
        if not self._is_writer:
            return torch.empty(0, device="cpu")
        return _local_copy(tensor)


def _is_storable(tensor: Tensor) -> bool:
    return is_distributed(tensor) or (type(tensor.detach()) is Tensor and not tensor.is_meta)


def _local_copy(tensor: Tensor) -> Tensor:
    """Return the tensor on the CPU. A view is copied, or the file would get all that it views."""
    tensor = tensor.detach()
    if type(tensor) is not Tensor:
        if is_distributed(tensor) or tensor.is_nested:
            raise UnstorableError(f"a {type(tensor).__name__}")
        tensor = tensor.as_subclass(Tensor)
    is_view = tensor.layout is torch.strided and tensor.untyped_storage().nbytes() > tensor.nbytes
    return tensor.to("cpu", copy=is_view)
