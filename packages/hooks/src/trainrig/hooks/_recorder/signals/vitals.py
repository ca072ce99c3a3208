"""The loss and the gradient norm of a step on all ranks, for one wait on the device."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import torch_private
from ..._core.values import floats, is_distributed, widened
from ..ranks import Ranks
from ..training import Training

# What a rank sends in place of a norm.
_NO_GRADIENTS = -1.0
_LONGEST_JOINED = 2**14
_SHORTEST_DOTTED = 2**17


class Vitals(NamedTuple):
    """The lists have one entry per rank. `gradient_norm` is unscaled, and None if there is none."""

    losses: list[float]
    bad_buffers: list[bool]
    gradient_norm: float | None
    loss_scale: float

    @property
    def loss(self) -> float:
        """The mean over the ranks."""
        return sum(self.losses) / len(self.losses)

    @property
    def bad_forward_passes(self) -> list[int]:
        """The indices of the ranks whose loss or buffers are not finite."""
        pairs = enumerate(zip(self.losses, self.bad_buffers, strict=True))
        return [index for index, (loss, is_bad) in pairs if is_bad or not math.isfinite(loss)]

    @property
    def is_finite(self) -> bool:
        """Whether every loss, buffer and gradient is."""
        return not self.bad_forward_passes and math.isfinite(self.gradient_norm or 0)


def loss_in(result: Any) -> Tensor:
    """Return the loss in what the user's function returned, as one detached number."""
    loss = result
    if isinstance(result, Mapping):
        loss = result.get("loss")
    elif isinstance(result, tuple) and result:
        loss = result[0]
    if isinstance(loss, float | int):
        return torch.tensor(float(loss), device="cpu")
    if not isinstance(loss, Tensor):
        raise TypeError(
            "expected the function to return its loss: a tensor, a number, a tuple that starts "
            f"with one, or a mapping with 'loss'; got {type(result).__name__}"
        )
    loss = loss.detach()
    if is_distributed(loss):
        loss = loss.full_tensor()  # type: ignore[attr-defined]
    number: Tensor = loss.float().mean() if loss.ndim else loss
    return number


def read_vitals(
    training: Training, ranks: Ranks, loss: Tensor, extra: Tensor | None = None
) -> tuple[Vitals, list[float]]:
    """Return the vitals, and the numbers of `extra`, which come from the device with them."""
    device = training.device
    weights = training.trained_weights() or list(training.named_weights().values())
    gradients = _gradients_by_copies(weights, ranks)
    own = [
        loss.to(device, torch.float32),
        training.buffers.have_gone_bad(device),
        _own_share_of_norm(gradients, device),
    ]
    if training.scaler:
        own.append(training.loss_scale(device))
    message = ranks.concatenate(torch.stack(own))
    if extra is not None:
        message = torch.cat([message, extra.to(device)])
    numbers = message.tolist()

    end = len(own) * ranks.count
    losses, flags, shares, *scales = (numbers[first : end : len(own)] for first in range(len(own)))
    are_bad = list(map(bool, flags))
    shares = [share for share in shares if share != _NO_GRADIENTS]
    scale = scales[0][0] if scales else 1.0
    if not shares:
        return Vitals(losses, are_bad, None, scale), numbers[end:]
    total = math.hypot(*shares)
    if math.isinf(total):  # finite gradients can overflow in their squares
        total = math.hypot(*ranks.gather(_norm_without_overflow(gradients)))
    if training.gradients_are_scaled():
        total /= scale or math.nan  # a scale can collapse to 0
    return Vitals(losses, are_bad, total, scale), numbers[end:]


def _own_share_of_norm(gradients: dict[float, list[Tensor]], device: torch.device) -> Tensor:
    """Return this rank's share. The root of the sum of all ranks' squares is the whole norm."""
    share = None
    for copies, group in gradients.items():
        norm = _norm(group, device)
        if copies != 1:
            norm = norm / math.sqrt(copies)
        share = norm if share is None else torch.hypot(share, norm)
    if share is None:
        return torch.full((), _NO_GRADIENTS, dtype=torch.float32, device=device)
    return share


def _norm(gradients: list[Tensor], device: torch.device) -> Tensor:
    norms, vectors, others = [], [], []
    for gradient in gradients:
        size = gradient.numel()
        if size <= _LONGEST_JOINED and gradient.ndim == 1 and gradient.device == device:
            # Biases and scales are most gradients, and their calls cost more than their sums.
            vectors.append(gradient)
        elif size >= _SHORTEST_DOTTED and _has_fast_dot(gradient):
            flat = gradient.view(-1)
            norms.append(flat.dot(flat).sqrt())
        else:
            others.append(gradient)
    if vectors:
        others.append(torch.cat(vectors))
    if others:
        norms += torch_private.norm_of_each(others)

    norms = [norm if norm.device == device else norm.to(device) for norm in norms]
    total: Tensor = torch.linalg.vector_norm(torch.stack(norms).float())
    return total


def _has_fast_dot(gradient: Tensor) -> bool:
    """On a CPU, torch's norm uses one thread, and BLAS's dot product uses all."""
    return gradient.is_cpu and gradient.dtype is torch.float32 and gradient.is_contiguous()


def _gradients_by_copies(weights: list[Tensor], ranks: Ranks) -> dict[float, list[Tensor]]:
    """Group this rank's gradients by how many ranks hold the same values, to count each once."""
    plain: list[Tensor] = []
    groups = defaultdict(list, {float(ranks.count): plain})
    for weight in weights:
        gradient = weight.grad
        if gradient is None:
            continue
        if type(gradient) is Tensor and not gradient.is_sparse:
            plain.append(gradient)
            continue
        values = floats(gradient)
        if values is not None:
            groups[ranks.count / _shard_count(gradient)].append(widened(values))
    return {copies: group for copies, group in groups.items() if group}


def _shard_count(tensor: Any) -> int:
    count = 1
    if is_distributed(tensor):
        for size, placement in zip(tensor.device_mesh.shape, tensor.placements, strict=True):
            if not (placement.is_replicate() or placement.is_partial()):
                count *= size
    return count


def _norm_without_overflow(gradients: dict[float, list[Tensor]]) -> float:
    norms = []
    for copies, group in gradients.items():
        for gradient in group:
            largest = float(gradient.abs().max()) if gradient.numel() else 0.0
            if not math.isfinite(largest):
                return largest
            if largest:
                relative_norm = float(torch.linalg.vector_norm(gradient.abs().float() / largest))
                norms.append(largest * relative_norm / math.sqrt(copies))
    return math.hypot(*norms)
