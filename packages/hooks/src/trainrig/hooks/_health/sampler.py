"""Histograms of one step in many, since they cost far more than a reduction."""

from functools import partial

import torch
from torch import Tensor

from .._core import torch_private
from .._core.gradients import on_gradient
from .._core.values import floats, widened
from .histogram import histogram
from .report import ACTIVATION, GRADIENT, KINDS, WEIGHT_GRADIENT

_Counts = dict[tuple[int, str], Tensor]


def _count(counts: _Counts, module: int, kind: str, tensor: Tensor) -> None:
    if (values := floats(tensor)) is not None:
        new = histogram(widened(values))
        old = counts.get((module, kind))
        counts[module, kind] = new if old is None else old + new.to(old.device)


class Sampler:
    def __init__(self, every: int) -> None:
        if not isinstance(every, int) or every < 0:
            raise ValueError(f"expected health_every >= 1, or 0 for never, got {every!r}")
        self._every = every
        self._counts: _Counts = {}
        self._training = False
        self.steps = self.sampled_step = 0
        self.active = False
        self.weights_left: set[int] = set()

    def begin_step(self, weights: set[int], *, possible: bool) -> None:
        """Decide whether to sample this step. A training step goes before one without gradients."""
        self.steps += 1
        training = torch.is_grad_enabled() or (
            torch_private.may_be_checkpointed() and not torch.is_inference_mode_enabled()
        )
        due = not self.sampled_step or self.steps - self.sampled_step >= self._every
        wanted = due if training == self._training else training
        self.active = wanted and possible and self._every > 0
        if self.active:
            self.sampled_step, self._training, self._counts = self.steps, training, {}
            self.weights_left = set(weights)

    def on_output(self, module: int, tensor: Tensor) -> None:
        if torch_private.backward_id() == -1:
            _count(self._counts, module, ACTIVATION, tensor)
        if tensor.grad_fn is not None:
            on_gradient(tensor, partial(_count, self._counts, module, GRADIENT))

    def on_weight_gradient(self, module: int, weight: Tensor, gradient: Tensor) -> None:
        self.weights_left.discard(id(weight))
        _count(self._counts, module, WEIGHT_GRADIENT, gradient)

    def on_host(self, names: list[str]) -> dict[tuple[str, str], Tensor]:
        if not self._counts:
            raise RuntimeError(
                "no step has been sampled: run one, with health_every above 0. Compiled code is "
                "not sampled, so run that step under torch.compiler.set_stance('force_eager')"
            )
        keys = sorted(self._counts, key=lambda key: (key[0], KINDS.index(key[1])))
        return {(names[module], kind): self._counts[module, kind].cpu() for module, kind in keys}
