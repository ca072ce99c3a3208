"""The objects that one run trains with, and the names of its weights."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._core import torch_private
from .._core.patterns import named_modules
from .._core.values import is_distributed
from .buffers import SavedBuffers


class Training:
    """A model with its optimizers, and its gradient scaler if that is enabled."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Optimizer | Sequence[Optimizer] | None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        self.model = model
        self.modules = named_modules(model, "FlightRecorder")
        self.buffers = SavedBuffers(self.modules)
        if optimizers is None:
            optimizers = []
        elif not isinstance(optimizers, list | tuple):
            optimizers = [optimizers]  # type: ignore[list-item]
        self.optimizers = [_unwrapped(optimizer) for optimizer in optimizers]
        if not (scaler is None or isinstance(scaler, torch.amp.GradScaler)):
            raise TypeError(f"expected a GradScaler as the scaler, got {type(scaler).__name__}")
        # The file and line that call the optimizer's step, once one has.
        self.update_line = "", 0
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None

    def trained_weights(self) -> list[Tensor]:
        """Return the weights that the optimizers hold."""
        weights = []
        for optimizer in self.optimizers:
            weights += weights_of(optimizer)
        return weights

    @property
    def device(self) -> torch.device:
        """Where the first trained weight is, or without an optimizer the model's first."""
        if self.optimizers:
            device: torch.device = self.optimizers[0].param_groups[0]["params"][0].device
            return device
        return next(iter(self.named_weights().values())).device

    def named_weights(self) -> dict[str, Tensor]:
        """Return the model's weights, then any others that the optimizers hold. Each comes once."""
        by_id: dict[int, tuple[str, Tensor]] = {}
        for prefix, module in self.modules.items():
            for name, weight in module.named_parameters(prefix, recurse=False):
                by_id.setdefault(id(weight), (name, weight))
        for index, other in enumerate(self.trained_weights()):
            by_id.setdefault(id(other), (f"(weight {index} of the optimizer)", other))
        return {name: weight for name, weight in by_id.values() if not nn.parameter.is_lazy(weight)}

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the model's buffers, also those that its `state_dict` leaves out."""
        for prefix, module in self.modules.items():
            for name, buffer in module.named_buffers(prefix, recurse=False):
                if not nn.parameter.is_lazy(buffer):
                    yield name, buffer

    def loss_scale(self, device: torch.device) -> Tensor:
        """Return the scaler's present scale, or 1, without waiting for the device."""
        one = torch.ones((), dtype=torch.float32, device=device)
        return self.scaler.scale(one) if self.scaler else one

    def gradients_are_scaled(self) -> bool:
        """Tell whether the gradients still carry the loss scale."""
        if not (self.scaler and self.optimizers):
            return False
        return not torch_private.has_unscaled(self.scaler, self.optimizers[0])


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    """Return the weights of all the optimizer's groups."""
    weights = []
    for group in optimizer.param_groups:
        weights += group["params"]
    return weights


def module_of(weight_name: str) -> str | None:
    """Return the name of a weight's module, or None for a weight outside the model."""
    if weight_name.startswith("("):
        return None
    return weight_name.rpartition(".")[0]


def local_part(tensor: Tensor) -> Tensor:
    """Return a detached view of what this process holds of `tensor`."""
    tensor = tensor.detach()
    if is_distributed(tensor):
        tensor = tensor.to_local()  # type: ignore[attr-defined]
    return tensor


def _unwrapped(optimizer: Any) -> Optimizer:
    # Accelerate, Lightning and Fabric wrap the optimizer. Only the inner one calls step hooks.
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"expected a torch.optim.Optimizer or a list of them, got {type(optimizer).__name__}"
        )
    return optimizer
