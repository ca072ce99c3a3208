"""Takes the histograms of one step in many, since they cost far more than a reduction."""

import threading
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._core import torch_private
from .._core.gradients import on_gradient
from .._core.values import floats, widened
from .histogram import histogram
from .report import ACTIVATION, GRADIENT, WEIGHT, WEIGHT_GRADIENT
from .scaling import SCALINGS, Scaling, in_plain_bins, scaled_histograms

# A tensor of this many values takes little more room than its histograms.
_MOST_VALUES_KEPT = 1 << 14
# Release 0.1.0 had no records of weights. With those first, a module's last record is as it was.
_KINDS_IN_ORDER_OF_USE = WEIGHT, ACTIVATION, GRADIENT, WEIGHT_GRADIENT


class _Tally:
    """The histograms of one kind of tensor of one module.

    Small tensors are copied, and counted only if the report is asked for. Counting takes dozens of
    ops however small the tensor is.
    """

    def __init__(self, *, is_weight: bool) -> None:
        self.plain: Tensor | None = None
        self.scaled: Tensor | None = None
        self._is_weight = is_weight
        self._kept: list[Tensor] = []
        self._room = _MOST_VALUES_KEPT

    def add(self, values: Tensor) -> None:
        if values.numel() <= self._room:
            self._room -= values.numel()
            self._kept.append(values.clone())
        else:
            self._count(values)

    def on_host(self, dtype: torch.dtype, scaling: Scaling | None) -> Tensor:
        while self._kept:
            self._count(self._kept.pop())
        bins = self.scaled if scaling else self.plain
        if bins is None:
            raise RuntimeError("release 0.1.0 took this sample, with no scaling; watch a new step")
        if scaling is None:
            return bins.cpu()
        return in_plain_bins(bins.cpu()[SCALINGS.index(scaling)], dtype)

    def _count(self, values: Tensor) -> None:
        values = widened(values)
        self.plain = _sum(self.plain, histogram(values))
        self.scaled = _sum(self.scaled, scaled_histograms(values, is_weight=self._is_weight))


class _Sample:
    """The histograms of one call of the model and its backward pass."""

    def __init__(self, step: int, *, is_whole: bool) -> None:
        self.step = step
        self.is_whole = is_whole
        self.thread = threading.get_ident()
        self.takes_gradients = False
        self.tallies: dict[tuple[int, str], _Tally] = {}  # by module number and kind
        # What must be counted only once: modules by number, and weights by id and kind.
        self.modules: set[int] = set()
        self.weights: set[tuple[int, str]] = set()

    def count(self, module: int, kind: str, tensor: Tensor) -> None:
        if torch.compiler.is_compiling():  # compiled autograd was turned on after the forward pass
            return
        values = floats(tensor)
        if values is None:
            return
        if (module, kind) not in self.tallies:
            self.tallies[module, kind] = _Tally(is_weight=kind in (WEIGHT, WEIGHT_GRADIENT))
        self.tallies[module, kind].add(values)

    def is_new_weight(self, weight: Tensor, kind: str) -> bool:
        is_new = (id(weight), kind) not in self.weights
        self.weights.add((id(weight), kind))
        return is_new


class Sampler:
    """Counts calls in `steps`, and keeps the histograms of the latest sampled one, `sampled_step`.

    The caller reports outputs only while it is `active`, and the gradients of weights only in its
    own step number `training_step`.
    """

    def __init__(self, every: int) -> None:
        if not isinstance(every, int) or every < 0:
            raise ValueError(f"expected health_every >= 1, or 0 for never, got {every!r}")
        self._every = every
        self._sample = _Sample(step=-1, is_whole=True)
        self._training = False  # whether the sampled call had gradients on
        self.steps = 0
        self.sampled_step = 0
        self.active = False
        self.training_step: int | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_sample" not in state:  # from release 0.1.0
            self._sample = _Sample(step=-1, is_whole=True)
            for key, bins in vars(self).pop("_counts").items():
                tally = self._sample.tallies[key] = _Tally(is_weight=False)
                tally.plain = bins

    def begin_call(self, step: int, *, possible: bool, is_whole: bool) -> None:
        """Decide whether to sample the call that begins, if that is `possible`.

        A training step is worth more than one without gradients. So the first training step is
        sampled even right after an evaluation, and an evaluation never replaces its sample.

        A call is not `is_whole` if parts of the model run and the model itself does not. Its end
        is then a guess. So its sample stays open through the step, and takes each module once.
        """
        self.steps += 1
        training = _is_training()
        if training == self._training:
            wanted = not self.sampled_step or self.steps - self.sampled_step >= self._every
        else:
            wanted = training

        if wanted and possible and self._every > 0:
            # A new one, since hooks on an earlier step's gradients may yet write to the old one.
            self._sample = _Sample(step, is_whole=is_whole)
            # Compiled autograd would have to trace the hooks that count them.
            self._sample.takes_gradients = not torch_private.compiles_autograd()
            self._training = training
            self.sampled_step = self.steps
            self.training_step = step if training else None
            self.active = True
            return
        sample = self._sample
        is_own_thread = sample.thread == threading.get_ident()
        if step != sample.step or (is_own_thread and (is_whole or sample.is_whole)):
            self.active = False

    def on_outputs(self, module: int, outputs: Iterable[Tensor]) -> None:
        """Count the outputs of a module's call, and later their gradients."""
        sample = self._sample
        # A checkpoint's recomputation is not counted again, but its graph may be the one that runs.
        first_run = torch_private.backward_id() == torch_private.NO_BACKWARD
        if first_run:
            is_repeat = module in sample.modules and not sample.is_whole
            if is_repeat or sample.thread != threading.get_ident():
                return
            sample.modules.add(module)
        for tensor in outputs:
            if first_run:
                sample.count(module, ACTIVATION, tensor)
            if tensor.grad_fn is not None and sample.takes_gradients:
                on_gradient(tensor, partial(sample.count, module, GRADIENT))

    def is_new_weight(self, weight: Tensor) -> bool:
        """Tell whether this is the first time that the sample is offered a weight."""
        return self._sample.is_new_weight(weight, WEIGHT)

    def on_weight(self, values: Tensor, module: int) -> None:
        """Count a weight."""
        self._sample.count(module, WEIGHT, values)

    def on_weight_gradient(self, module: int, weight: Tensor, gradient: Tensor) -> None:
        """Count a weight's gradient, unless it has been."""
        if self._sample.is_new_weight(weight, WEIGHT_GRADIENT):
            self._sample.count(module, WEIGHT_GRADIENT, gradient)

    def on_host(
        self, names: list[str], dtype: torch.dtype, scaling: Scaling | None
    ) -> dict[tuple[str, str], Tensor]:
        """Return the histograms on the CPU, by module name and kind, in the model's order."""
        tallies = self._sample.tallies
        if not tallies:
            raise RuntimeError(
                "no step has been sampled: run one, with health_every above 0. Compiled code is "
                "not sampled, so run that step under torch.compiler.set_stance('force_eager')"
            )
        counts = {}
        for module, name in enumerate(names):
            for kind in _KINDS_IN_ORDER_OF_USE:
                if (module, kind) in tallies:
                    counts[name, kind] = tallies[module, kind].on_host(dtype, scaling)
        return counts


def _is_training() -> bool:
    if torch.is_grad_enabled():
        return True
    # A reentrant checkpoint has gradients off in the forward pass of a training step.
    return torch_private.may_be_checkpointed() and not torch.is_inference_mode_enabled()


def _sum(earlier: Tensor | None, bins: Tensor) -> Tensor:
    return bins if earlier is None else earlier + bins.to(earlier.device)
