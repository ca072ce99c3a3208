"""The first non-finite tensors of a run, kept on the device in fixed memory.

Recording a tensor costs one `aminmax`, which writes into a ready-made slot on the device. The host
notes only whose slot that is. When the slots run out, the log *compacts*: a few ops on the device
turn the slots into keys, and keep those of the first bad events. Nothing waits for the device until
`any_bad` is read.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, aminmax

from .._core.values import floats, widened
from .codes import CODE_BITS, CODE_MASK, MINUS_INF, STEP, TICK, Event, decode
from .compiled import BACKWARD_CODES, CompiledReport

_NEVER = (1 << 63) - 1  # the key of no event, which sorts last
# The clock stops here if a run goes 2**24 steps without a check, so that keys still fit an int64.
_LATEST_STEP_START = _NEVER - 2 * STEP
_KEPT_EVENTS = 16  # enough to tell which module a bad gradient came from
_SLOTS_PER_POOL = 2048
_MOST_REPORT_COPIES = 16


class ResultPool:
    """Ready-made slots for the results of reductions of one dtype on one device."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        with torch.inference_mode(False):  # noqa: FBT003 (torch.compile refuses the keyword)
            # The first row is for least values, and the second for greatest.
            self.buffer = torch.zeros(2, _SLOTS_PER_POOL, dtype=dtype, device=device)
        # Views of the buffer's columns, made on demand.
        self.slots: list[tuple[Tensor, Tensor]] = []
        self.events: list[tuple[int, list[int]]] = []  # the time and codes of each used slot

    def next_slot(self) -> tuple[Tensor, Tensor]:
        """Return the first unused slot. It counts as used once it has an entry in `events`."""
        used = len(self.events)
        if used == len(self.slots):
            with torch.inference_mode(False):  # noqa: FBT003 (torch.compile refuses the keyword)
                self.slots.append((self.buffer[0, used], self.buffer[1, used]))
        return self.slots[used]


class Events(NamedTuple):
    """What the log held."""

    bad: list[Event]  # the first few, earliest first
    # The last outputs before those with some -Inf among finite values, latest first. They may be
    # masks, so they count only if they led to a bad event.
    doubtful: list[Event]


class EventLog:
    """Records events, each at a time later than the last, and finds the first bad ones."""

    def __init__(self, report: CompiledReport) -> None:
        self.report = report
        self._device = report.forward.device
        self._now = 0
        # By whether -Inf is always bad, dtype, and device index.
        self._pools: dict[tuple[bool, torch.dtype, int], ResultPool] = {}
        # Copies of the compiled report, each after the times for its forward and backward events.
        self._report_copies: list[tuple[tuple[int, int], Tensor]] = []
        self._next_report_time = 0  # if it has been reserved
        # The keys of the bad and of the doubtful events that earlier compactions kept.
        self._kept: tuple[Tensor, Tensor] | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        renamed_since_0_1_0 = {
            "mailbox": "report",
            "_mail": "_report_copies",
            "mail_tick": "_next_report_time",
        }
        for name, value in state.items():
            setattr(self, renamed_since_0_1_0.get(name, name), value)

    # Recording

    def record(self, tensor: Tensor, codes: list[int], *, strict: bool) -> None:
        """Reduce `tensor` once, as an event for each of `codes`. This is the hot path.

        Unless `strict`, a -Inf among finite values may be a mask.
        """
        pool = self._pools.get((strict, tensor.dtype, tensor.get_device()))
        if pool and type(tensor) is Tensor:
            used = len(pool.events)
            if used < len(pool.slots):
                self._now = now = self._now + TICK
                pool.events.append((now, codes))  # first, as other threads may run during the op
                try:
                    aminmax(tensor.data if tensor.requires_grad else tensor, out=pool.slots[used])
                    return
                except (RuntimeError, IndexError):
                    # It is sparse, nested or empty. Asking first would slow all other tensors.
                    pool.events.pop()
                    self._now -= TICK
        self._record_any_tensor(tensor, codes, strict=strict)

    def _record_any_tensor(self, tensor: Tensor, codes: list[int], *, strict: bool) -> None:
        """Record a tensor that is not plain, or for which no slot is ready."""
        values = floats(tensor)
        if values is None:
            return
        values = widened(values)
        key = strict, values.dtype, values.get_device()
        if key not in self._pools:
            self._pools[key] = ResultPool(values.dtype, values.device)
        pool = self._pools[key]
        if len(pool.events) == _SLOTS_PER_POOL:
            self._compact()
        aminmax(values, out=pool.next_slot())
        pool.events.append((self.reserve_time(), codes))

    def next_step(self) -> None:
        """Jump to a time that is the same on all ranks, however many modules each one ran."""
        next_start = (self._now // STEP + 1) * STEP
        self._now = min(next_start, _LATEST_STEP_START)

    def reserve_time(self) -> int:
        """Return a time that is later than all events so far, and earlier than all to come."""
        self._now += TICK
        return self._now

    def backdate_next_report(self) -> None:
        """Have the next compiled report count as made now, unless it has an earlier time."""
        if not self._next_report_time:
            self._next_report_time = self.reserve_time()

    def collect_report(self, forward_time: int = 0) -> None:
        """Take what compiled code has reported as events, its forward one at `forward_time`."""
        time = self._next_report_time or self.reserve_time()
        self._next_report_time = 0
        copy = torch.stack([self.report.forward, self.report.backward])
        self._report_copies.append(((forward_time or time, time), copy))
        if len(self._report_copies) == _MOST_REPORT_COPIES:
            self._compact()

    # Compacting

    def _compact(self) -> tuple[Tensor, Tensor]:
        """Keep only the keys of `Events`, and free all slots, without waiting for the device.

        Choosing by a mask would wait. So other events become `_NEVER` among the bad keys and 0
        among the doubtful ones, and `topk` leaves them out.
        """
        if self._kept is None:
            bad = [self._on_device([_NEVER] * _KEPT_EVENTS)]
            doubtful = [self._on_device([0] * _KEPT_EVENTS)]
        else:
            bad, doubtful = [self._kept[0]], [self._kept[1]]

        for (strict, _, _), pool in list(self._pools.items()):
            if pool.events:
                bad_keys, doubtful_keys = self._drain_pool(pool, strict=strict)
                bad.append(bad_keys)
                doubtful.append(doubtful_keys)
        if self._report_copies:
            bad.append(self._drain_report_copies())

        first_bad = torch.cat(bad).topk(_KEPT_EVENTS, largest=False).values
        all_doubtful = torch.cat(doubtful)
        earlier_doubtful = all_doubtful * (all_doubtful < first_bad[0])
        self._kept = first_bad, earlier_doubtful.topk(_KEPT_EVENTS).values
        return self._kept

    def _drain_pool(self, pool: ResultPool, *, strict: bool) -> tuple[Tensor, Tensor]:
        """Empty a pool. Return a bad key and a doubtful key for each of its events."""
        host_keys, host_slots = [], []
        for slot, (time, codes) in enumerate(list(pool.events)):
            for code in codes:
                host_keys.append(time + code)
                host_slots.append(slot)
        keys, slots = self._on_device(host_keys), self._on_device(host_slots)
        low, high = pool.buffer.to(self._device).index_select(1, slots)
        pool.events = []

        has_minus_inf = low.isneginf()
        is_bad = ~high.isfinite() | (has_minus_inf & strict)
        # An additive mask holds nothing but 0 and -Inf, and is above suspicion.
        is_doubtful = has_minus_inf & ~is_bad & (high != 0)

        # A key's lowest bits hold the kind of value, and `isnan` gives just the kinds INF and NAN.
        kinds = high.isnan()
        # The events that do not qualify get the keys that `_compact` leaves out: `_NEVER` and 0.
        bad_keys = torch.where(is_bad, keys + kinds, _NEVER)
        doubtful_keys = (keys + MINUS_INF) * is_doubtful
        return bad_keys, doubtful_keys

    def _drain_report_copies(self) -> Tensor:
        """Empty the copies of the compiled report. Return a bad key for each code in them."""
        report_copies, self._report_copies = self._report_copies, []
        times, copies = [], []
        for (forward_time, backward_time), copy in report_copies:
            times.append([forward_time] + [backward_time] * BACKWARD_CODES)
            copies.append(copy)

        forward_codes, packed = torch.stack(copies).unbind(1)
        columns = [forward_codes]
        for place in range(BACKWARD_CODES):
            columns.append((packed >> (CODE_BITS * place)) & CODE_MASK)
        codes = torch.stack(columns, 1)
        return torch.where(codes != 0, self._on_device(times) + codes, _NEVER).flatten()

    def _on_device(self, numbers: Any) -> Tensor:
        host = torch.tensor(numbers, device="cpu")
        return host.to(self._device, non_blocking=self._device.type == "cuda")

    # Reading

    def any_bad(self) -> Tensor:
        """Return a scalar on the device that is 0 if all is well. It takes few ops."""
        signs = [self.report.forward, self.report.backward]
        if self._kept:
            bad_keys, _ = self._kept
            signs.append(_NEVER - bad_keys[0])
        for (strict, _, _), pool in self._pools.items():
            if pool.events:
                first_row = 0 if strict else 1  # only a strict pool's least values count
                used = pool.buffer[first_row:, : len(pool.events)]
                signs.append((used * 0).count_nonzero().to(self._device))  # 0 * Inf is NaN
        return torch.stack(signs).max()

    def take_events(self) -> Events:
        """Read the events from the device, and start afresh."""
        self.collect_report()
        self.report.reset()
        bad_keys, doubtful_keys = self._compact()
        bad = [decode(key) for key in bad_keys.tolist() if key != _NEVER]
        doubtful = [decode(key) for key in doubtful_keys.tolist() if key]
        self.clear()
        # Of the events on one tensor, those of the innermost module that returned it come first.
        bad.sort(key=lambda event: (event.tick, event.role, -event.module))
        return Events(bad, doubtful)

    def clear(self) -> None:
        """Forget all events. The compiled report must be empty, as it is if none was bad."""
        self._now = 0
        self._next_report_time = 0
        self._kept = None
        self._report_copies = []
        for pool in self._pools.values():
            pool.events = []
