"""The first non-finite tensors of a run, kept on the device in fixed memory.

An event is one int64: a tick in the high bits, so that events sort by time, and a code below it.
A code packs a module's number, the tensor's role for that module, and the kind of bad value.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, aminmax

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
        self.slots: list[tuple[Tensor, Tensor]] = []  # views of the buffer's columns
        self.events: list[tuple[int, list[int]]] = []  # the tick and codes of each used slot

    def next_slot(self) -> tuple[Tensor, Tensor]:
        if (used := len(self.events)) == len(self.slots):
            with torch.inference_mode(False):
                self.slots.append((self.buffer[0, used], self.buffer[1, used]))
        return self.slots[used]


class Mailbox:
    """Where compiled code, which cannot append to a list, leaves its first few codes."""

    def __init__(self, device: torch.device) -> None:
        _private.define_ops()
        with torch.inference_mode(False):
            self.forward = torch.zeros((), dtype=torch.int64, device=device)
            self.backward = self.forward.clone()

    # Every op below is traced once per tensor, so their number sets the time to compile.

    def on_output(self, values: Tensor, code: Tensor) -> None:
        box, high = self.forward, values.amax()
        keep = (high.abs() < math.inf) | (box != 0)
        box.data.copy_(torch.where(keep, box, code + high.isnan()))

    def on_gradient(self, tensor: Tensor, code: Tensor, role: int, *, always: bool) -> None:
        box = self.backward
        _private.allow_writes_in_backward(box)

        def hook(gradient: Tensor) -> None:
            keep = (gradient.abs().amax() < math.inf) | (box >= 1 << 2 * _CODE_BITS)
            if not always:  # nested modules share an output, and would fill all three places
                keep = keep | (box & 12 == OUTPUT_GRAD << 2)
            box.data.copy_(torch.where(keep, box, code.add(box, alpha=_TICK) + (role << 2)))

        tensor.register_hook(hook)


class EventLog:
    def __init__(self, device: torch.device) -> None:
        self.mailbox = Mailbox(device)
        self._device = device
        self._pools: dict[tuple[bool, torch.dtype, int], _Pool] = {}
        self._mail: list[tuple[int, Tensor]] = []
        self._now = 0
        # The first bad events, and the last outputs with some -Inf before them. Those may be
        # masks, so they count only if a bad event follows at once.
        self._kept: tuple[Tensor, Tensor] | None = None

    def next_step(self) -> None:
        """Jump to a tick that is the same on all ranks, however many modules each one ran."""
        self._now = min((self._now // _STEP + 1) * _STEP, _NEVER - 2 * _STEP)

    def record(self, tensor: Tensor, codes: list[int], gradient: bool) -> None:
        """Reduce `tensor` once, as an event for each of `codes`. This is the hot path."""
        pool = self._pools.get((gradient, tensor.dtype, tensor.get_device()))
        if pool and type(tensor) is Tensor and (used := len(pool.events)) < len(pool.slots):
            self._now = now = self._now + _TICK
            pool.events.append((now, codes))  # first, as other threads may run during the op
            try:
                aminmax(tensor.detach() if tensor.requires_grad else tensor, out=pool.slots[used])
                return
            except (RuntimeError, IndexError):  # sparse, nested or empty: slower to ask than try
                pool.events.pop()
                self._now -= _TICK
        if (values := floats(tensor)) is not None:
            values = widened(values)
            key = gradient, values.dtype, values.get_device()
            pool = self._pools[key] = self._pools.get(key) or _Pool(values.dtype, values.device)
            if len(pool.events) == _SLOTS:
                self._fold()
            aminmax(values, out=pool.next_slot())
            self._now += _TICK
            pool.events.append((self._now, codes))

    def reserve_mail(self) -> int:
        """Return a tick for mail that is to count as older than the events from now on."""
        self._now += 4 * _TICK
        return self._now - 3 * _TICK

    def collect_mail(self, tick: int | None = None) -> None:
        boxes = torch.stack([self.mailbox.forward, self.mailbox.backward])
        self._mail.append((self.reserve_mail() if tick is None else tick, boxes))
        if len(self._mail) == _MOST_MAIL:
            self._fold()

    def _tensor(self, numbers: Any) -> Tensor:
        host = torch.tensor(numbers, device="cpu")
        return host.to(self._device, non_blocking=self._device.type == "cuda")

    def _fold(self) -> tuple[Tensor, Tensor]:
        """Keep only the first bad events, without waiting for the device."""
        kept = self._kept or (self._tensor([_NEVER] * _KEPT), self._tensor([0] * _KEPT))
        bad, doubtful = [kept[0]], [kept[1]]
        for (gradient, *_), pool in list(self._pools.items()):
            if events := list(enumerate(pool.events)):
                keys = self._tensor([tick + c for _, (tick, codes) in events for c in codes])
                slots = self._tensor([slot for slot, (_, codes) in events for _ in codes])
                low, high = pool.buffer.to(self._device).index_select(1, slots)
                negative = low.isneginf()
                is_bad = ~high.isfinite() | (negative & gradient)
                bad.append(torch.where(is_bad, keys + high.isnan(), _NEVER))
                # An additive mask holds nothing but 0 and -Inf.
                doubtful.append((keys + MINUS_INF) * (negative & ~is_bad & (high != 0)))
                pool.events = []
        if self._mail:
            ticks, boxes = zip(*self._mail, strict=True)
            self._mail = []
            first, packed = torch.stack(boxes).unbind(1)
            unpacked = [packed >> _CODE_BITS * i & _CODE_MASK for i in (2, 1, 0)]
            mail = torch.stack([first, *unpacked], 1)
            keys = self._tensor([[tick + i * _TICK for i in range(4)] for tick in ticks]) + mail
            bad.append(torch.where(mail != 0, keys, _NEVER).flatten())
        earliest, before = torch.cat(bad).topk(_KEPT, largest=False).values, torch.cat(doubtful)
        self._kept = earliest, (before * (before < earliest[0])).topk(_KEPT).values
        return self._kept

    def any_bad(self) -> Tensor:
        """Return a scalar on the device that is 0 if all is well."""
        signs = [self.mailbox.forward, self.mailbox.backward]
        if self._kept:
            signs.append(_NEVER - self._kept[0][0])
        for (gradient, *_), pool in self._pools.items():
            if pool.events:
                used = pool.buffer[0 if gradient else 1 :, : len(pool.events)]
                signs.append((used * 0).count_nonzero().to(self._device))  # 0 * Inf is NaN
        return torch.stack(signs).max()

    def first_events(self) -> list[Event]:
        """Return the events from the start of the first unbroken run of non-finite tensors."""
        self.collect_mail()
        bad, doubtful = (keys.tolist() for keys in self._fold())
        events = [_decode(key) for key in bad if key != _NEVER]
        # Of the events on one tensor, those of the innermost module that returned it come first.
        events.sort(key=lambda event: (event.tick, event.role, -event.module))
        for event in map(_decode, filter(None, doubtful)):
            if events and events[0].tick - event.tick == 1:
                events.insert(0, event)
        return events

    def clear(self) -> None:
        self.mailbox.forward.data.zero_()
        self.mailbox.backward.data.zero_()
        self._now, self._kept, self._mail = 0, None, []
        for pool in self._pools.values():
            pool.events = []
