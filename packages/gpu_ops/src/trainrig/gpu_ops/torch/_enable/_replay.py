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
        # The thread on which the record began, and the number of its next autograd node then.
        self._beginning = (threading.get_ident(), 0)

    def __bool__(self) -> bool:
        return bool(self._settings)

    def begin(self) -> None:
        """Note that the switch goes on. Until its first call, nothing was recorded."""
        if not self._settings:
            self._beginning = (threading.get_ident(), _private.next_node_number())

    def setting_for_call(self, present: Devices) -> Devices:
        """Return the setting that a call is to follow, given the switch's present one."""
        if _private.in_backward_pass():
            return self._setting_of_repeated_call()
        if _may_be_recomputed() and (present or self._settings):
            self._latest = present
            self._remember(_generator_state(), present)
        return present

    def _setting_of_repeated_call(self) -> Devices:
        state = _generator_state()
        if (setting := self._settings.get(state)) is not None:
            return setting
        thread, first_node = self._beginning
        if thread == threading.get_ident() and _private.running_node_number() < first_node:
            self._remember(state, ())  # a nested checkpoint repeats it again, from a newer node
            return ()
        # The generator was not restored, or another thread has drawn from it. The mask is lost, as
        # it would be in torch, but the checkpoint still needs the same operations.
        return self._latest

    def _remember(self, state: int, setting: Devices) -> None:
        with self._lock:
            self._settings[state] = setting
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
