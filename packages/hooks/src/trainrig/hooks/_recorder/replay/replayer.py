"""Runs kept steps again: plainly, under `find_nan`, or as a sample."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import torch_private
from ..._core.attachment import eager
from ..._core.restore import same_buffers, same_random_state
from ..._find_nan.finding import Finding
from ..._find_nan.run import Investigation, investigate
from ..ranks import Ranks
from ..signals.magnitudes import Magnitudes, Sample
from ..signals.vitals import Vitals, loss_in, read_vitals
from ..training import Training, local_part
from .start import Start, copied


class Replayer:
    """Each replay starts with no gradients and no loss scale, and leaves the run as it was."""

    def __init__(self, training: Training) -> None:
        self._training = training
        # The hooks that see the real steps must not take a replay for one.
        self.is_running = False

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """Go back to before the step, and undo all that the block does apart from updates."""
        training = self._training
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, self, "is_running", self.is_running)
            self.is_running = True
            undo.enter_context(same_random_state())
            undo.enter_context(same_buffers(training.model))
            training.buffers.restore()
            if training.scaler:
                undo.enter_context(torch_private.scaling_off(training.scaler))
            for weight in training.named_weights().values():
                _set_gradient_aside(weight, undo)
            yield

    def run(self, starts: Sequence[Start]) -> Tensor:
        """Run the steps in order, inside a `trial`, and return the sum of their losses."""
        return self._runner(starts)()

    def vitals(self, starts: Sequence[Start], ranks: Ranks) -> Vitals:
        """Run the steps as the loop did, compiled if they were."""
        with self.trial():
            return read_vitals(self._training, ranks, self.run(starts))[0]

    def reaches_model(self, starts: Sequence[Start]) -> bool:
        """Run the steps, and tell whether the model got a gradient, if it has trained weights."""
        trained = [weight for weight in self._training.model.parameters() if weight.requires_grad]
        with self.trial():
            self.run(starts)
            return not trained or any(weight.grad is not None for weight in trained)

    def trace(self, starts: Sequence[Start]) -> Investigation:
        """Run the steps under `find_nan`."""
        with self.trial():
            return investigate(self._training.model, self._runner(starts))

    def trace_update(self, optimizer: torch.optim.Optimizer) -> Finding | None:
        """Run the optimizer's step under `find_nan`, on the present gradients."""
        weights = self._training.trained_weights()
        gradients = [weight.grad for weight in weights]

        def update() -> Any:
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient
            optimizer.step()
            return torch.zeros(())  # find_nan refuses a step that shows it nothing

        with self.trial():
            return investigate(self._training.model, update).finding

    def sample(self, start: Start) -> Magnitudes:
        """Run the step uncompiled, and return its magnitudes and those of the weights."""
        sample = Sample()
        sampling = sample.of_step(self._training.modules, start.batch, thorough=True)
        with self.trial(), eager, sampling:
            self.run([start])
        sample.add_weights(self._training)
        return sample.read()

    def _runner(self, starts: Sequence[Start]) -> Callable[[], Tensor]:
        # Copied here, so that `find_nan` meets the batch as the step did and does not see the copy.
        fresh = [start._replace(batch=copied(start.batch)) for start in starts]
        device = self._training.device

        def run() -> Tensor:
            losses = [loss_in(start.run(device)) for start in fresh]
            return torch.stack([loss.to(device, torch.float32) for loss in losses]).sum()

        return run


def _set_gradient_aside(weight: Tensor, undo: contextlib.ExitStack) -> None:
    gradient = weight.grad
    undo.callback(setattr, weight, "grad", gradient)
    weight.grad = None
    # DDP and FSDP keep gradients as views of memory that the next backward pass writes to.
    if gradient is not None and not gradient.is_sparse:
        values = local_part(gradient)
        undo.callback(values.copy_, values.to("cpu", copy=True))
