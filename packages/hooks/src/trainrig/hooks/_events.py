"""The first non-finite tensors of a run, kept on the device in fixed memory.

An event is one int64: a tick in the high bits, so that events sort by time, and a code below it.
A code packs a module's number, the tensor's role for that module, and the kind of bad value.
"""

from array import array
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from . import _private
from ._values import floats, widened

OUTPUT, OUTPUT_GRAD, INPUT_GRAD, WEIGHT_GRAD = range(4)
INF, NAN, MINUS_INF = range(3)

_CODE_BITS = 21
_CODE_MASK = (1 << _CODE_BITS) - 1
MOST_MODULES = (1 << _CODE_BITS - 4) - 1
_TICK = 1 << _CODE_BITS
_STEP = _TICK << 18
_NEVER = (1 << 63) - 1
_KEPT = 16  # enough events to tell which module a bad gradient came from
_SLOTS = 2048
_MOST_MAIL = 16


def code_of(module: int, role: int) -> int:
    return (module + 1) << 4 | role << 2


class Event(NamedTuple):
    tick: int
    module: int
    role: int
    kind: int


def _decode(key: int) -> Event:
    code = key & _CODE_MASK
    return Event(key >> _CODE_BITS, (code >> 4) - 1, code >> 2 & 3, code & 3)


class _Pool:
    """Ready-made places for the results of reductions of one dtype on one device."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.buffer = torch.zeros(2, _SLOTS, dtype=dtype, device=device)
            self.slots = list(zip(*(row.unbind() for row in self.buffer), strict=True))
        self.keys = array("q")  # of the events
        self.rows = array("q")  # for each event, its slot; several may share one
        self.used = 0


class Mailbox:
    """Where compiled code, which cannot append to a list, leaves its first few codes."""

    def __init__(self, device: torch.device) -> None:
        _private.define_ops()
        with torch.inference_mode(False):
            self.forward = torch.zeros((), dtype=torch.int64, device=device)
            self.backward = self.forward.clone()

    def on_output(self, values: Tensor, code: Tensor) -> None:
        high = values.amax()
        first = ~high.isfinite() & (self.forward == 0)
        self.forward.data.copy_(torch.where(first, code + high.isnan(), self.forward))

    def on_gradient(self, tensor: Tensor, code: Tensor, role: int, *, always: bool) -> None:
        box = self.backward
        _private.allow_writes_in_backward(box)

        def hook(gradient: Tensor) -> None:
            bad = ~gradient.detach().abs().amax().isfinite() & (box < 1 << 2 * _CODE_BITS)
            if not always:  # nested modules share an output, and would fill all three places
                bad = bad & (box & 12 != OUTPUT_GRAD << 2)
            box.data.copy_(torch.where(bad, box * _TICK + code + (role << 2), box))

        tensor.register_hook(hook)


class EventLog:
    def __init__(self, device: torch.device) -> None:
        self.mailbox = Mailbox(device)
        self.device = device
        self._pools: dict[tuple[torch.dtype, torch.device], _Pool] = {}
        self._mail: list[tuple[int, Tensor]] = []
        self._now = 0
        self._clear()

    def _clear(self) -> None:
        self._bad = torch.full((_KEPT,), _NEVER, device=self.device)
        # Outputs with some -Inf. They may be masks, so they count only right before a bad event.
        self._doubtful = torch.zeros_like(self._bad)

    def next_step(self) -> None:
        """Jump to a tick that is the same on all ranks, however many modules each one ran."""
        self._now = min((self._now // _STEP + 1) * _STEP, _NEVER - 2 * _STEP)

    def record(self, tensor: Tensor, codes: list[int]) -> None:
        """Reduce `tensor` once, as an event for each of `codes`."""
        if (values := floats(tensor)) is None:
            return
        pool = self._pools.get((values.dtype, values.device))
        if pool is None:
            values = widened(values)
            key = values.dtype, values.device
            pool = self._pools[key] = self._pools.get(key) or _Pool(*key)
        if pool.used == _SLOTS:
            self._fold()
        slot = pool.used
        pool.used = slot + 1
        torch.aminmax(values, out=pool.slots[slot])
        now = self._now
        for code in codes:
            now += _TICK
            pool.keys.append(now + code)
            pool.rows.append(slot)
        self._now = now

    def reserve_mail(self) -> int:
        """Return a tick for mail that is to count as older than the events from now on."""
        self._now += 4 * _TICK
        return self._now - 3 * _TICK

    def collect_mail(self, tick: int | None = None) -> None:
        boxes = torch.stack([self.mailbox.forward, self.mailbox.backward])
        self._mail.append((self.reserve_mail() if tick is None else tick, boxes))
        if len(self._mail) == _MOST_MAIL:
            self._fold()

    def _tensor(self, numbers: Iterable[int]) -> Tensor:
        host = torch.frombuffer(array("q", numbers), dtype=torch.int64)
        return host.to(self.device, non_blocking=self.device.type == "cuda")

    def _fold(self) -> None:
        """Keep only the first bad events, without waiting for the device."""
        bad, doubtful = [self._bad], [self._doubtful]
        for pool in list(self._pools.values()):
            if pool.keys:
                keys = self._tensor(pool.keys)
                low, high = pool.buffer.to(self.device)[:, self._tensor(pool.rows)]
                negative, is_gradient = low.isneginf(), keys & 12 != 0
                is_bad = ~high.isfinite() | (negative & is_gradient)
                bad.append(torch.where(is_bad, keys + high.isnan(), _NEVER))
                # An additive mask holds nothing but 0 and -Inf.
                doubtful.append((keys + MINUS_INF) * (negative & ~is_bad & (high != 0)))
                pool.keys, pool.rows, pool.used = array("q"), array("q"), 0
        if self._mail:
            ticks, boxes = zip(*self._mail, strict=True)
            self._mail = []
            packed = torch.stack(boxes)[:, [0, 1, 1, 1]]
            codes = packed >> self._tensor([0, 2 * _CODE_BITS, _CODE_BITS, 0]) & _CODE_MASK
            keys = self._tensor([t + i * _TICK for t in ticks for i in range(4)]) + codes.flatten()
            bad.append(torch.where(codes.flatten() != 0, keys, _NEVER))
        self._bad = torch.cat(bad).topk(_KEPT, largest=False).values
        earlier = torch.cat(doubtful)
        self._doubtful = (earlier * (earlier < self._bad[0])).topk(_KEPT).values

    def take(self) -> Tensor:
        """Return the bad events and then the doubtful ones, and start afresh."""
        self.collect_mail()
        self._fold()
        keys = torch.cat([self._bad, self._doubtful])
        self.mailbox.forward.data.zero_()
        self.mailbox.backward.data.zero_()
        self._now = 0
        self._clear()
        return keys


def is_event(key: int) -> bool:
    return 0 < key < _NEVER


def in_order(keys: list[int]) -> list[Event]:
    """Decode what `take` returned, from the start of the unbroken run of non-finite tensors."""
    events = [_decode(key) for key in keys[:_KEPT] if is_event(key)]
    for event in map(_decode, filter(is_event, keys[_KEPT:])):
        if events and events[0].tick - event.tick == 1:
            events.insert(0, event)
    return events
