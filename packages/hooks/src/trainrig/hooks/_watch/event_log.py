"""Reduces tensors on their devices, and hands the bad ones to the history later, in bulk.

Recording a tensor costs one `aminmax`, which writes into a ready-made slot on the device. The host
notes only whose slot that is. When the slots run out, their results start on their way to the host.
They are looked at when the slots run out the next time, by which time they have long arrived.

A result on the CPU can be read at once. So a float32 tensor there takes a slot only if it is bad.
"""

import itertools
import operator
import threading
from array import array
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor, aminmax, float32, nn

from .._core import torch_private
from .._core.values import floats, widened
from .codes import decode
from .cuda_graphs import CapturedEvents, can_capture, is_capturing
from .events import MODEL_INPUT, OUTSIDE, TICK, Event, Moment, Subject, kind_of
from .history import History

_SLOTS_PER_POOL = 2048
_MOST_CELL_COPIES = 256

_traits = operator.attrgetter("__class__", "dtype", "is_cpu")
_ORDINARY_TRAITS = frozenset({(Tensor, float32, True), (nn.Parameter, float32, True)})

# When a tensor was reduced, and what it is to each module that it belongs to.
_Entry = tuple[Moment, int, list[Subject]]


class ResultPool:
    """Ready-made slots for the results of reductions of one dtype on one device."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        with torch.inference_mode(False):  # noqa: FBT003 (torch.compile refuses the keyword)
            # Each row is for a tensor's least and greatest value.
            self.buffer = torch.zeros(_SLOTS_PER_POOL, 2, dtype=dtype, device=device)
        self.slots: list[tuple[Tensor, Tensor]] = []  # views of the rows, made on demand
        self.entries: list[_Entry] = []  # one for each used slot

    def next_slot(self) -> tuple[Tensor, Tensor]:
        """Return the first unused slot. It counts as used once it has an entry."""
        used = len(self.entries)
        if used == len(self.slots):
            with torch.inference_mode(False):  # noqa: FBT003 (torch.compile refuses the keyword)
                lows, highs = self.buffer[used : 2 * used + 1].unbind(1)
                self.slots += zip(lows.unbind(), highs.unbind(), strict=True)
        return self.slots[used]


class _HostCopy:
    """A copy of a tensor on the host. From a CUDA device, making it does not wait."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
        self._arrival = None
        if tensor.is_cuda:
            self._arrival = torch.cuda.current_stream(tensor.device).record_event()

    def read(self) -> Tensor:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._copy


class _Batch(NamedTuple):
    """Results that have left the device."""

    entries: list[_Entry]
    extremes: list[_HostCopy]  # a row for each entry, pool after pool
    cell_times: list[tuple[Moment, int]]
    cells: _HostCopy | None  # a number for each of those times


class EventLog:
    """Records tensors, from any thread, and keeps the bad ones in `history`."""

    def __init__(self, history: History, device: torch.device) -> None:
        self.history = history
        self.lock = threading.RLock()
        self.captured = CapturedEvents()
        self.captured.prepare(device)
        self._may_capture = False
        self._now = 0
        self._serials = itertools.count()
        self._pools: dict[tuple[torch.dtype, int], ResultPool] = {}  # by dtype and device index
        self._cpu_extremes = array("f", [0, 0])  # which Python reads far more quickly than a tensor
        with torch.inference_mode(mode=False):
            self._cpu_slot = torch.frombuffer(self._cpu_extremes, dtype=float32).unbind()
        self._cell_times: list[tuple[Moment, int]] = []
        self._cell_copies: list[Tensor] = []
        self._in_transit: _Batch | None = None

    def begin_moment(self, step: int, call: int, *, is_counted: bool = True) -> Moment:
        """Return a moment that is later than all so far."""
        self._may_capture = can_capture()
        return Moment(next(self._serials), self._now, step, call, is_counted)

    # Recording

    def record(self, tensor: Tensor, subjects: list[Subject], moment: Moment) -> None:
        """Reduce `tensor` once, for all of `subjects`. This is hot, and so calls no helper."""
        with self.lock:
            if self._may_capture and is_capturing():
                self.captured.record(tensor, subjects, moment)
                return
            if type(tensor) is not Tensor:
                self._record_any_tensor(tensor, subjects, moment)
                return

            values = tensor.data if tensor.requires_grad else tensor
            try:
                if values.dtype is float32 and values.is_cpu:
                    aminmax(values, out=self._cpu_slot)
                    if self._cpu_extremes[1] - self._cpu_extremes[0] < inf:  # which NaN fails too
                        self._now += TICK
                        return
                pool = self._pools[values.dtype, values.get_device()]
                aminmax(values, out=pool.slots[len(pool.entries)])
            except (RuntimeError, LookupError):
                # No slot is ready, or the tensor is sparse, nested or empty. Asking first would
                # slow all other tensors.
                self._record_any_tensor(tensor, subjects, moment)
                return
            self._now += TICK
            pool.entries.append((moment, self._now, subjects))

    def needs_no_record(self, tensors: list[Tensor]) -> bool:
        """Tell if all are float32 on the CPU and clearly finite, in half the time of recording."""
        if self._may_capture and is_capturing():
            return False
        if not (tensors and _ORDINARY_TRAITS.issuperset(map(_traits, tensors))):
            return False
        with self.lock, torch.no_grad():
            try:
                # FSDP frees the memory of weights between their uses.
                if not all(tensor.untyped_storage().nbytes() for tensor in tensors):
                    return False
                norms = torch.stack(list(torch_private.norm_of_each(tensors)))
            except RuntimeError:  # one is sparse or nested
                return False
            # A norm may also overflow for finite values, which only costs time.
            aminmax(norms, out=self._cpu_slot)
            return self._cpu_extremes[1] < inf

    def _record_any_tensor(self, tensor: Tensor, subjects: list[Subject], moment: Moment) -> None:
        """Record the floats of any kind of tensor, and make the pool and the slot for them."""
        values = floats(tensor)
        if values is None:
            return
        values = widened(values)
        key = values.dtype, values.get_device()
        if key not in self._pools:
            self._pools[key] = ResultPool(values.dtype, values.device)
            self.captured.prepare(values.device)
        pool = self._pools[key]
        if len(pool.entries) == _SLOTS_PER_POOL:
            self._send()
        aminmax(values, out=pool.next_slot())
        self._now += TICK
        pool.entries.append((moment, self._now, subjects))

    def collect(self, cell: Tensor, moment: Moment) -> None:
        """Take what compiled code has written in a cell of its report, and empty the cell."""
        with self.lock:
            if self._may_capture and is_capturing():
                return  # replays fill the cell, and it keeps its first value until the next check
            self._cell_times.append((moment, self._now + 1))
            self._cell_copies.append(cell.clone())
            cell.data.zero_()  # through `data`, since the version tells that compiled code ran
            if len(self._cell_copies) == _MOST_CELL_COPIES:
                self._send()

    def collect_replays(self, step: int) -> None:
        """Take what replays of CUDA graphs have found, after all else. This waits for them."""
        with self.lock:
            if self.captured.exist:
                self.flush()
                for event in self.captured.take(step, self._serials):
                    self.history.add(event)

    # Reading

    def flush(self) -> None:
        """Wait for the devices, and bring the history up to date."""
        with self.lock:
            self._send()
            self._receive()

    def _send(self) -> None:
        """Start all results on their way to the host, which frees their slots."""
        self._receive()
        entries, extremes = [], []
        for pool in self._pools.values():
            if pool.entries:
                extremes.append(_HostCopy(pool.buffer[: len(pool.entries)]))
                entries += pool.entries
                pool.entries = []
        cells = _HostCopy(torch.stack(self._cell_copies)) if self._cell_copies else None
        self._in_transit = _Batch(entries, extremes, self._cell_times, cells)
        self._cell_times, self._cell_copies = [], []

    def _receive(self) -> None:
        batch, self._in_transit = self._in_transit, None
        if batch is None:
            return
        events = _reported_events(batch) + _reduced_events(batch)
        for event in sorted(events, key=lambda event: event.order):
            self.history.add(event)


def _reduced_events(batch: _Batch) -> list[Event]:
    if not batch.entries:
        return []
    extremes = torch.cat([copy.read().double() for copy in batch.extremes])
    is_bad = ~extremes.isfinite().all(1)
    if not is_bad.any():
        return []
    events = []
    rows = is_bad.nonzero().flatten()
    for row, (low, high) in zip(rows.tolist(), extremes[rows].tolist(), strict=True):
        moment, time, subjects = batch.entries[row]
        for subject in subjects:
            kind = kind_of(low, high, subject)
            if kind is not None:
                events.append(Event(subject, kind, moment, time))
    return events


def _reported_events(batch: _Batch) -> list[Event]:
    if batch.cells is None:
        return []
    events = []
    for (moment, time), packed in zip(batch.cell_times, batch.cells.read().tolist(), strict=True):
        for subject, kind in decode(packed):
            # Compiled code never sees the loss, so a code for the outside stands for an input.
            if subject.module == OUTSIDE:
                subject = Subject(OUTSIDE, MODEL_INPUT)
            events.append(Event(subject, kind, moment, time))
    return events
