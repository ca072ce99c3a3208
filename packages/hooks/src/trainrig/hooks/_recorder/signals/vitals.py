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

_NUMBERS_PER_RANK = 4
_LONGEST_JOINED = 2**14


class Vitals(NamedTuple):
    """`losses` has one per rank. `gradient_norm` is unscaled, and None if there is no gradient."""

    losses: list[float]
    gradient_norm: float | None
    loss_scale: float

    @property
    def loss(self) -> float:
        """The mean over the ranks."""
        return sum(self.losses) / len(self.losses)

    @property
    def is_finite(self) -> bool:
        """Whether every loss and every gradient is."""
        return math.isfinite(self.loss) and math.isfinite(self.gradient_norm or 0)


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
    weights = training.trained_weights()
    device = weights[0].device
    gradients = _gradients_by_copies(weights, ranks)
    squares = torch.zeros((), dtype=torch.float32, device=device)
    for copies, group in gradients.items():
        norm = _norm(group, device)
        squares.addcmul_(norm, norm, value=1 / copies)

    has_gradients = torch.full_like(squares, bool(gradients))
    own = [loss.to(device, torch.float32), squares, has_gradients, training.loss_scale(device)]
    message = ranks.concatenate(torch.stack(own))
    if extra is not None:
        message = torch.cat([message, extra.to(device)])
    numbers = message.tolist()

    end = _NUMBERS_PER_RANK * ranks.count
    losses, all_squares, all_have, scales = (
        numbers[offset:end:_NUMBERS_PER_RANK] for offset in range(_NUMBERS_PER_RANK)
    )
    if not any(all_have):
        return Vitals(losses, None, scales[0]), numbers[end:]
    total = math.sqrt(sum(all_squares))
    if math.isinf(total):  # finite gradients can overflow in their squares
        total = math.hypot(*ranks.gather(_norm_without_overflow(gradients)))
    if training.gradients_are_scaled():
        total /= scales[0] or math.nan  # a scale can collapse to 0
    return Vitals(losses, total, scales[0]), numbers[end:]


def _norm(gradients: list[Tensor], device: torch.device) -> Tensor:
    # Most gradients are those of biases and scales, for which the call costs more than the sum.
    vectors, others = [], []
    for gradient in gradients:
        if gradient.ndim == 1 and gradient.numel() <= _LONGEST_JOINED and gradient.device == device:
            vectors.append(gradient)
        else:
            others.append(gradient)
    if vectors:
        others.append(torch.cat(vectors))

    norms = torch_private.norm_of_each(others)
    norms = [norm if norm.device == device else norm.to(device) for norm in norms]
    total: Tensor = torch.linalg.vector_norm(torch.stack(norms).float())
    return total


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
