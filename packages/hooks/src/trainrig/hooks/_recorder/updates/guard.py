"""Guards the optimizer's step with a copy of the weights, when that is worth its cost.

A copy before every update would cost more than all the rest of the recorder. With finite gradients
and the settings of the last update, a sound optimizer cannot ruin float32 weights. So a copy is
made only for the updates that are in doubt, and for the snapshots that the user asked for.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._core.nested import map_tensors, tensors
from ..training import Training, local_part, weights_of
from .settings import Settings

# The most host memory that a copy may take without the user having asked for snapshots.
LARGEST_UNREQUESTED_COPY = 2 * 2**30


class Snapshot:
    """An optimizer's weights and state, and the model's buffers, in host memory."""

    def __init__(self, training: Training, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._state = {weight: _rebuilt(state) for weight, state in optimizer.state.items()}
        self._copies = [
            (tensor, local_part(tensor).to("cpu", copy=True))
            for tensor in _changing_tensors(training, optimizer)
        ]

    def largest_weight(self) -> float:
        """Return the largest magnitude in this rank's part of the weights."""
        weights = [saved for tensor, saved in self._copies if tensor.requires_grad]
        return max((float(saved.abs().max()) for saved in weights if saved.numel()), default=0.0)

    def restore(self) -> None:
        """Put the values back into the tensors that they came from."""
        for tensor, saved in self._copies:
            target = local_part(tensor)
            if target.shape == saved.shape:  # a cache may have grown in place
                with torch.inference_mode(target.is_inference()):
                    target.copy_(saved)
        self._optimizer.state.clear()
        for weight, state in self._state.items():
            self._optimizer.state[weight] = _rebuilt(state)


def _rebuilt(state: Any) -> Any:
    """Return new containers around the same tensors' memory."""
    return copy.copy(map_tensors(Tensor.detach, state))


def _changing_tensors(training: Training, optimizer: Optimizer) -> list[Tensor]:
    found = [weight for weight in weights_of(optimizer) if weight.requires_grad]
    found += tensors(list(optimizer.state.values()))
    for _, buffer in training.named_buffers():
        if buffer.is_floating_point() and buffer.is_contiguous():
            found.append(buffer)
    return found


class UpdateGuard:
    """Follows one optimizer. `is_checking` tells whether the running update is to be checked."""

    def __init__(
        self, training: Training, optimizer: Optimizer, snapshot_every: int | None
    ) -> None:
        self.optimizer = optimizer
        self.is_checking = False
        # From just before the running update, and from before the last one that was due and sound.
        self.before_update: Snapshot | None = None
        self.snapshot: Snapshot | None = None
        self.snapshot_step = 0
        # The latest update's step and copy. Its weights were finite, but may prove far too large.
        self.last_update: tuple[int, Snapshot] | None = None
        self.settings = Settings(optimizer)
        self._training = training
        self._snapshot_every = snapshot_every
        self._sound_updates = 0
        self._in_doubt = True

    def before(self) -> None:
        """Decide on the update that is about to run."""
        self.last_update = None
        self.settings.read()
        if self._in_doubt or self.settings.jumps or self._snapshot_is_due() or self._is_float16():
            self.check_next()

    def check_next(self) -> None:
        """Have the coming update checked, and copy what it will change unless that is too much."""
        if self.is_checking:
            return
        self.is_checking = True
        changing = _changing_tensors(self._training, self.optimizer)
        size = sum(local_part(tensor).nbytes for tensor in changing)
        if self._snapshot_is_due() or size <= LARGEST_UNREQUESTED_COPY:
            self.before_update = Snapshot(self._training, self.optimizer)

    def after(self, step: int, *, sound: bool) -> None:
        """End the update that followed `step`. One that was left out is not sound."""
        if sound:
            if self.before_update:
                self.last_update = step, self.before_update
            if self._snapshot_is_due():
                self.snapshot, self.snapshot_step = self.before_update, step
            self._sound_updates += 1
            self._in_doubt = False
        else:
            self.settings.reject()
            self._in_doubt = self._in_doubt or self.is_checking
        self.is_checking = False
        self.before_update = None

    def _snapshot_is_due(self) -> bool:
        return self._snapshot_every is not None and self._sound_updates % self._snapshot_every == 0

    def _is_float16(self) -> bool:
        """In float16, an adaptive optimizer's squares overflow and underflow on any step."""
        return any(
            "eps" in group and any(weight.dtype is torch.float16 for weight in group["params"])
            for group in self.optimizer.param_groups
        )
