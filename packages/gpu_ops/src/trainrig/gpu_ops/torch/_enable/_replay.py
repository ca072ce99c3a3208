"""Has checkpointing recompute a dropout the way that its forward pass went.

Say a model runs inside `with enable():`, and `backward` after the block. Checkpointing then repeats
the dropout with the switch off. torch's dropout would draw another mask, and the gradient would be
wrong with no error.

Checkpointing first restores the CPU generator. So the generator's state at a call tells which
forward call it repeats. Where two calls with different settings share a state, only the later one
can be repeated, and the earlier one is refused.
"""

import collections
import ctypes
import threading
from typing import NamedTuple

import torch

from . import _private

# Enough for hundreds of forward passes to wait for their backward passes, in a few megabytes.
_MAX_CALLS = 2**15

# The device types whose tensors the switch takes. It is empty while the switch is off.
Devices = tuple[str, ...]


class _Moment(NamedTuple):
    """A thread, and the number of its next autograd node. Each thread numbers its own."""

    thread: int
    node: int

    def is_after_running_node(self) -> bool:
        return self.thread == threading.get_ident() and _private.running_node_number() < self.node


class _Record(NamedTuple):
    """The setting of the latest call at one state of the generator."""

    setting: Devices
    # After `manual_seed`, a state comes again. Calls at it before `since` may have had the
    # setting `earlier`.
    earlier: Devices = ()
    since: _Moment | None = None

    def may_be_of_another_call(self, device: str | None) -> bool:
        """Return whether the running node may be repeating a call that went the other way."""
        if self.since is None or (device in self.earlier) == (device in self.setting):
            return False
        return _private.running_node_number() >= 0 and self.since.is_after_running_node()


class ForwardCalls:
    """The setting of the switch at each recent call that may be recomputed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._records: collections.OrderedDict[int, _Record] = collections.OrderedDict()
        self._latest: Devices = ()
        self._beginning = _Moment(threading.get_ident(), 0)
        # Changes of the switch that no checkpointed function spans: the latest, and the last one
        # before anything was recorded.
        self._last_change = self._first_change = self._beginning

    def __bool__(self) -> bool:
        return bool(self._records)

    def begin(self) -> None:
        """Note that the switch has gone on. Until its first call, nothing was recorded."""
        if not self._records:
            self._beginning = _now()
            self._first_change = self._last_change

    def note_change(self) -> None:
        """Note that a handle has opened or closed."""
        if not (_may_be_recomputed() or _private.in_backward_pass()):
            self._last_change = _now()

    def setting_for_call(self, present: Devices, device: str | None) -> Devices:
        """Return the setting that a call is to follow, given the switch's present one.

        `device` is the type of the call's device, or None if no setting would make the call ours.
        """
        if _private.in_backward_pass():
            return self._setting_of_repeated_call(present, device)
        if _may_be_recomputed() and (present or self._records):
            self._latest = present
            self._remember(_generator_state(), present)
        return present

    def _setting_of_repeated_call(self, present: Devices, device: str | None) -> Devices:
        state = _generator_state()
        if (record := self._records.get(state)) is not None:
            if record.may_be_of_another_call(device):
                raise RuntimeError(
                    "two checkpointed forward passes began at one seed, one with enable() and one "
                    "without, so this backward pass cannot tell which mask to repeat; call "
                    "backward() on the first before you run the second, or use two seeds"
                )
            return record.setting
        # A function that turns the switch on by itself may have dropped before it first did so.
        began_inside_function = self._beginning != self._first_change
        if self._beginning.is_after_running_node() or (began_inside_function and not present):
            self._remember(state, ())  # a nested checkpoint repeats it again, from a newer node
            return ()
        # The generator was not restored, or another thread has drawn from it. The mask is lost, as
        # it would be in torch, but the checkpoint still needs the same operations.
        return self._latest

    def _remember(self, state: int, setting: Devices) -> None:
        with self._lock:
            record = self._records.pop(state, None)
            if record is None:
                record = _new_record(setting, earlier=(), since=self._first_change)
            elif record.setting != setting:
                record = _new_record(setting, earlier=record.setting, since=self._last_change)
            self._records[state] = record
            if len(self._records) > _MAX_CALLS:
                self._records.popitem(last=False)


def _new_record(setting: Devices, *, earlier: Devices, since: _Moment) -> _Record:
    if since.thread != threading.get_ident():  # its number says nothing about this thread's nodes
        return _Record(setting)
    return _Record(setting, earlier, since)


def _now() -> _Moment:
    return _Moment(threading.get_ident(), _private.next_node_number())


def _may_be_recomputed() -> bool:
    """Reentrant checkpointing turns gradients off, and the other kind hooks the saved tensors."""
    if torch.is_inference_mode_enabled():
        return False
    return not torch.is_grad_enabled() or _private.saved_tensors_are_hooked()


def _generator_state() -> int:
    state = torch.get_rng_state()
    # Read as memory, since an active dispatch mode would see any operation on the tensor.
    return hash(ctypes.string_at(state.data_ptr(), state.nbytes))
