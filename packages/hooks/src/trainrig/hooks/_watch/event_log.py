"""The first non-finite tensors of a run, kept on the device in fixed memory."""

from typing import Any

import torch
from torch import Tensor, aminmax

from .._core.values import floats, widened
from .codes import CODE_BITS, CODE_MASK, MINUS_INF, STEP, TICK, Event, decode
from .compiled import PLACES, Mailbox

_NEVER = (1 << 63) - 1
_KEPT = 16  # enough events to tell which module a bad gradient came from
_SLOTS = 2048
_MOST_MAIL = 16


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


class EventLog:
    def __init__(self, mailbox: Mailbox) -> None:
        self.mailbox = mailbox
        self._device = mailbox.forward.device
        self._pools: dict[tuple[bool, torch.dtype, int], _Pool] = {}
        self._mail: list[tuple[tuple[int, int], Tensor]] = []
        self._now = 0
        self.mail_tick = 0  # if set, when the next mail counts as having come
        # The first bad events, and the last outputs with some -Inf before them. Those may be
        # masks, so they count only if they lead to a bad event.
        self._kept: tuple[Tensor, Tensor] | None = None

    def next_step(self) -> None:
        """Jump to a tick that is the same on all ranks, however many modules each one ran."""
        self._now = min((self._now // STEP + 1) * STEP, _NEVER - 2 * STEP)

    def record(self, tensor: Tensor, codes: list[int], strict: bool) -> None:
        """Reduce `tensor` once, as an event for each of `codes`. This is the hot path.

        Unless `strict`, a -Inf among finite values may be a mask.
        """
        pool = self._pools.get((strict, tensor.dtype, tensor.get_device()))
        if pool and type(tensor) is Tensor and (used := len(pool.events)) < len(pool.slots):
            self._now = now = self._now + TICK
            pool.events.append((now, codes))  # first, as other threads may run during the op
            try:
                aminmax(tensor.data if tensor.requires_grad else tensor, out=pool.slots[used])
                return
            except (RuntimeError, IndexError):  # sparse, nested or empty: slower to ask than try
                pool.events.pop()
                self._now -= TICK
        if (values := floats(tensor)) is not None:
            values = widened(values)
            key = strict, values.dtype, values.get_device()
            pool = self._pools[key] = self._pools.get(key) or _Pool(values.dtype, values.device)
            if len(pool.events) == _SLOTS:
                self._fold()
            aminmax(values, out=pool.next_slot())
            self._now += TICK
            pool.events.append((self._now, codes))

    def reserve_tick(self) -> int:
        """Return a tick for mail that is to count as older than the events from now on."""
        self._now += TICK
        return self._now

    def collect_mail(self, forward_tick: int = 0) -> None:
        """Take what compiled code has left in the two boxes, as events."""
        tick, self.mail_tick = self.mail_tick or self.reserve_tick(), 0
        ticks = forward_tick or tick, tick
        self._mail.append((ticks, torch.stack([self.mailbox.forward, self.mailbox.backward])))
        if len(self._mail) == _MOST_MAIL:
            self._fold()

    def _tensor(self, numbers: Any) -> Tensor:
        host = torch.tensor(numbers, device="cpu")
        return host.to(self._device, non_blocking=self._device.type == "cuda")

    def _fold(self) -> tuple[Tensor, Tensor]:
        """Keep only the first bad events, without waiting for the device."""
        kept = self._kept or (self._tensor([_NEVER] * _KEPT), self._tensor([0] * _KEPT))
        bad, doubtful = [kept[0]], [kept[1]]
        for (strict, *_), pool in list(self._pools.items()):
            if events := list(enumerate(pool.events)):
                keys = self._tensor([tick + c for _, (tick, codes) in events for c in codes])
                slots = self._tensor([slot for slot, (_, codes) in events for _ in codes])
                low, high = pool.buffer.to(self._device).index_select(1, slots)
                negative = low.isneginf()
                is_bad = ~high.isfinite() | (negative & strict)
                bad.append(torch.where(is_bad, keys + high.isnan(), _NEVER))
                # An additive mask holds nothing but 0 and -Inf.
                doubtful.append((keys + MINUS_INF) * (negative & ~is_bad & (high != 0)))
                pool.events = []
        if self._mail:
            ticks, boxes = zip(*self._mail, strict=True)
            self._mail = []
            first, packed = torch.stack(boxes).unbind(1)
            unpacked = [packed >> CODE_BITS * i & CODE_MASK for i in range(PLACES)]
            mail = torch.stack([first, *unpacked], 1)
            keys = (
                self._tensor([[forward, *[backward] * PLACES] for forward, backward in ticks])
                + mail
            )
            bad.append(torch.where(mail != 0, keys, _NEVER).flatten())
        earliest, before = torch.cat(bad).topk(_KEPT, largest=False).values, torch.cat(doubtful)
        self._kept = earliest, (before * (before < earliest[0])).topk(_KEPT).values
        return self._kept

    def any_bad(self) -> Tensor:
        """Return a scalar on the device that is 0 if all is well."""
        signs = [self.mailbox.forward, self.mailbox.backward]
        if self._kept:
            signs.append(_NEVER - self._kept[0][0])
        for (strict, *_), pool in self._pools.items():
            if pool.events:
                used = pool.buffer[0 if strict else 1 :, : len(pool.events)]
                signs.append((used * 0).count_nonzero().to(self._device))  # 0 * Inf is NaN
        return torch.stack(signs).max()

    def take_events(self) -> tuple[list[Event], list[Event]]:
        """Return the first bad events, and the outputs with some -Inf before them, latest first."""
        self.collect_mail()
        self.mailbox.forward.data.zero_()
        self.mailbox.backward.data.zero_()
        bad, doubtful = (keys.tolist() for keys in self._fold())
        self.clear()
        events = [decode(key) for key in bad if key != _NEVER]
        # Of the events on one tensor, those of the innermost module that returned it come first.
        events.sort(key=lambda event: (event.tick, event.role, -event.module))
        return events, [decode(key) for key in doubtful if key]

    def clear(self) -> None:
        """Forget the events of a time in which none was bad, so that the boxes are empty."""
        self._now, self.mail_tick, self._kept, self._mail = 0, 0, None, []
        for pool in self._pools.values():
            pool.events = []
