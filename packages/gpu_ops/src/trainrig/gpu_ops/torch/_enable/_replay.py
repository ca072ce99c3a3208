"""Has checkpointing recompute a dropout the way that its forward pass went.

Say a model runs inside `with enable():`, and `backward` after the block. Checkpointing then repeats
the dropout with the switch off. torch's dropout would draw another mask, and the gradient would be
wrong with no error.

Checkpointing first restores the CPU generator. So the generator's state at a call tells which
forward call it repeats.
"""

import collections
import ctypes
import threading

import torch

from . import _private

# Enough for hundreds of forward passes to wait for their backward passes, in a few megabytes.
_MAX_CALLS = 2**15

# The device types whose tensors the switch takes. It is empty while the switch is off.
Devices = tuple[str, ...]


class ForwardCalls:
    """The setting of the switch at each recent call that may be recomputed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._settings: collections.OrderedDict[int, Devices] = collections.OrderedDict()
        self._latest: Devices = ()

    def __bool__(self) -> bool:
        return bool(self._settings)

    def setting_for_call(self, present: Devices) -> Devices:
        """Return the setting that a call is to follow, given the switch's present one."""
        if _private.in_backward_pass():
            # The state is unknown if the generator was not restored, or another thread has drawn.
            return self._settings.get(_generator_state(), self._latest)
        if _may_be_recomputed() and (present or self._settings):
            self._remember(present)
        return present

    def _remember(self, setting: Devices) -> None:
        state = _generator_state()
        with self._lock:
            self._latest = self._settings[state] = setting
            self._settings.move_to_end(state)
            if len(self._settings) > _MAX_CALLS:
                self._settings.popitem(last=False)


def _may_be_recomputed() -> bool:
    """Reentrant checkpointing turns gradients off, and the other kind hooks the saved tensors."""
    if torch.is_inference_mode_enabled():
        return False
    return not torch.is_grad_enabled() or _private.saved_tensors_are_hooked()


def _generator_state() -> int:
    state = torch.get_rng_state()
    # Read as memory, since an active dispatch mode would see any operation on the tensor.
    return hash(ctypes.string_at(state.data_ptr(), state.nbytes))
