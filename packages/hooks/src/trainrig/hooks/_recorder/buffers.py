"""The buffers as they were before the step, since a bad forward pass ruins running means."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._core import torch_private
from .._core.values import REDUCIBLE

# Larger buffers are masks, tables or quantised weights, and not statistics or counters.
_LARGEST_STATISTIC = 2**16


class SavedBuffers:
    """Empty until the first `save`."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self._tables = [torch_private.buffer_table(module) for module in modules.values()]
        self._slots: list[tuple[dict[str, Any], str]] = []
        self._copies: list[Tensor] = []

    def save(self) -> None:
        """Copy the buffers, into the memory of the last copies if they fit."""
        slots, buffers = [], []
        for table in filter(None, self._tables):
            for name, buffer in table.items():
                if _may_change(buffer):
                    slots.append((table, name))
                    buffers.append(buffer.detach())  # type: ignore[union-attr]
        self._slots = slots
        if buffers and list(map(_form, buffers)) == list(map(_form, self._copies)):
            torch_private.copy_each(self._copies, buffers)
        else:
            self._copies = [buffer.clone() for buffer in buffers]

    def restore(self) -> None:
        """Put the saved values back."""
        for buffer, saved in self._pairs():
            with torch.inference_mode(buffer.is_inference()):
                buffer.data.copy_(saved)

    def have_gone_bad(self, device: torch.device) -> Tensor:
        """Return 1 if a statistic has a new NaN or Inf, and else 0, without waiting for the device.

        The loss need not show it: BatchNorm reads its running variance only in evaluation.
        """
        present, earlier = [], []
        for buffer, saved in self._pairs():
            if saved.dtype in REDUCIBLE and saved.numel() <= _LARGEST_STATISTIC:
                present.append(buffer.detach().flatten().to(device))
                earlier.append(saved.flatten().to(device))
        if not present:
            return torch.zeros((), dtype=torch.float32, device=device)
        is_finite, was_finite = torch.cat(present + earlier).isfinite().chunk(2)
        return (was_finite > is_finite).any().float()

    def _pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each buffer with its copy. One that has changed its shape is a cache."""
        for (table, name), saved in zip(self._slots, self._copies, strict=True):
            buffer = table.get(name)
            if buffer is not None and _form(buffer) == _form(saved):
                yield buffer, saved


def _may_change(buffer: Tensor | None) -> bool:
    if type(buffer) is not Tensor or buffer.layout is not torch.strided:
        return False
    if 0 in buffer.stride():  # an expanded view cannot be written to
        return False
    return buffer.is_floating_point() or buffer.numel() <= _LARGEST_STATISTIC


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device
