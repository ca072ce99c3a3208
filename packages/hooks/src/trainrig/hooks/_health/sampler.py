"""Takes the histograms of one step in many, since they cost far more than a reduction."""

from functools import partial

import torch
from torch import Tensor

from .._core import torch_private
from .._core.gradients import on_gradient
from .._core.values import floats, widened
from .histogram import histogram
from .report import ACTIVATION, GRADIENT, KINDS, WEIGHT_GRADIENT

_Counts = dict[tuple[int, str], Tensor]  # a histogram for each module's number and kind of tensor


class Sampler:
    """Counts the `steps`, and keeps the histograms of the latest sampled one, `sampled_step`.

    The caller reports outputs only while it is `active`, and gradients only of `weights_left`.
    """

    def __init__(self, every: int) -> None:
        if not isinstance(every, int) or every < 0:
            raise ValueError(f"expected health_every >= 1, or 0 for never, got {every!r}")
        self._every = every
        self._counts: _Counts = {}
        self._training = False  # whether the sampled step had gradients on
        self.steps = 0
        self.sampled_step = 0
        self.active = False
        self.weights_left: set[int] = set()  # ids, so that each weight is counted once

    def begin_step(self, weights: set[int], *, possible: bool) -> None:
        """Decide whether to sample the step that begins, if that is `possible`.

        A training step is worth more than one without gradients. So the first training step is
        sampled even right after an evaluation, and an evaluation never replaces its sample.
        """
        self.steps += 1
        training = _is_training()
        if training == self._training:
            wanted = not self.sampled_step or self.steps - self.sampled_step >= self._every
        else:
            wanted = training
        self.active = wanted and possible and self._every > 0
        if self.active:
            self.sampled_step = self.steps
            self._training = training
            # A new dict, since hooks on an earlier step's gradients may yet write to the old one.
            self._counts = {}
            self.weights_left = set(weights)

    def on_output(self, module: int, tensor: Tensor) -> None:
        """Count an output, and later its gradient."""
        # A checkpoint's recomputation is not counted again, but its graph may be the one that runs.
        if torch_private.backward_id() == torch_private.NO_BACKWARD:
            _count(self._counts, module, ACTIVATION, tensor)
        if tensor.grad_fn is not None:
            on_gradient(tensor, partial(_count, self._counts, module, GRADIENT))

    def on_weight_gradient(self, module: int, weight: Tensor, gradient: Tensor) -> None:
        """Count the gradient of one of `weights_left`."""
        self.weights_left.discard(id(weight))
        _count(self._counts, module, WEIGHT_GRADIENT, gradient)

    def on_host(self, names: list[str]) -> dict[tuple[str, str], Tensor]:
        """Return the histograms on the CPU, by module name and kind, in the model's order."""
        if not self._counts:
            raise RuntimeError(
                "no step has been sampled: run one, with health_every above 0. Compiled code is "
                "not sampled, so run that step under torch.compiler.set_stance('force_eager')"
            )
        counts = {}
        for module, name in enumerate(names):
            for kind in KINDS:
                if (module, kind) in self._counts:
                    counts[name, kind] = self._counts[module, kind].cpu()
        return counts


def _is_training() -> bool:
    if torch.is_grad_enabled():
        return True
    # A reentrant checkpoint has gradients off in the forward pass of a training step.
    return torch_private.may_be_checkpointed() and not torch.is_inference_mode_enabled()


def _count(counts: _Counts, module: int, kind: str, tensor: Tensor) -> None:
    values = floats(tensor)
    if values is None:
        return
    bins = histogram(widened(values))
    earlier = counts.get((module, kind))
    if earlier is not None:
        bins = earlier + bins.to(earlier.device)
    counts[module, kind] = bins
