"""The part of a watch that is captured into a CUDA graph, whose replays run no Python.

A replay repeats the captured ops on the same memory, so a slot of the log would be overwritten by
every replay and by other tensors. Instead each captured tensor gets a cell of its own, which keeps
the number of the first forward pass in which it was bad. A counter on the device numbers them.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._core.values import floats, widened
from .compiled import keep_first
from .events import BUFFER, NAN, TICK, WEIGHT, Event, Moment, Subject

_CELLS_PER_DEVICE = 1 << 15
_CALL_SHIFT = 1  # a cell's lowest bit holds the kind of value

# A graph does not keep alive the memory that it writes to, and may be replayed after the watch
# has gone.
_memory_of_graphs: list[Tensor] = []


def can_capture() -> bool:
    """Tell whether this build of torch has CUDA graphs."""
    try:
        torch.cuda.is_current_stream_capturing()
    except RuntimeError:
        return False
    return True


def is_capturing() -> bool:
    """Tell whether this thread's ops are going into a CUDA graph."""
    try:
        return torch.cuda.is_current_stream_capturing()
    except RuntimeError:
        return False


class _DeviceCells:
    """The counter and the cells of one device."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):  # noqa: FBT003 (torch.compile refuses the keyword)
            self.counter = torch.zeros((), dtype=torch.int32, device=device)
            self.cells = torch.zeros(_CELLS_PER_DEVICE, dtype=torch.int32, device=device)
        self.entries: list[tuple[Moment, list[Subject]]] = []  # one for each used cell

    def record(self, values: Tensor, subjects: list[Subject], moment: Moment) -> None:
        used = len(self.entries)
        if used == _CELLS_PER_DEVICE:
            raise RuntimeError(
                f"watch has room for {used} tensors in CUDA graphs; watch fewer modules, or close "
                "the watch before you capture further graphs"
            )
        if not used:
            _memory_of_graphs.extend([self.counter, self.cells])
        if not used or moment.call != self.entries[-1][0].call:
            self.counter.add_(1 << _CALL_SHIFT)
        highest = values.amax() if subjects[0].may_be_mask else values.abs().amax()
        keep_first(self.cells[used], highest, self.counter + highest.isnan())
        self.entries.append((moment, subjects))

    def take(self, first_step: int, serials: Iterator[int]) -> Iterator[Event]:
        """Yield the events in their order, and empty the cells."""
        cells = self.cells[: len(self.entries)].tolist()
        self.cells.zero_()
        self.counter.fill_(1 << _CALL_SHIFT)  # a graph may hold a backward pass alone
        bad = sorted((cell >> _CALL_SHIFT, index) for index, cell in enumerate(cells) if cell)

        moments: dict[tuple[int, Moment], Moment] = {}
        for call, index in bad:
            captured, subjects = self.entries[index]
            if (call, captured) not in moments:
                step = first_step + call
                # The state that a forward pass begins with is the work of the step before.
                if subjects[0].role in (WEIGHT, BUFFER):
                    step -= 1
                # Negative numbers keep these calls apart from those that ran in Python.
                moments[call, captured] = Moment(next(serials), 0, step, -call, is_counted=False)
            for subject in subjects:
                yield Event(subject, cells[index] & NAN, moments[call, captured], index * TICK)


class CapturedEvents:
    """What the replays of CUDA graphs find, on all devices."""

    def __init__(self) -> None:
        self.exist = False  # whether any graph holds a part of the watch
        self._by_device: dict[torch.device, _DeviceCells] = {}

    def prepare(self, device: torch.device) -> None:
        """Make a device's cells. Made during a capture, they would be emptied by every replay."""
        if device not in self._by_device:
            self._by_device[device] = _DeviceCells(device)

    def record(self, tensor: Tensor, subjects: list[Subject], moment: Moment) -> None:
        """Add the ops that test `tensor` to the graph that is being captured."""
        values = floats(tensor)
        if values is None:
            return
        if values.device not in self._by_device:
            raise RuntimeError(
                f"watch has not seen {values.device} before this CUDA graph is captured; "
                "run a warm-up step under the watch first"
            )
        self.exist = True
        self._by_device[values.device].record(widened(values), subjects, moment)

    def take(self, first_step: int, serials: Iterator[int]) -> Iterator[Event]:
        """Yield the events since the last call. `serials` numbers their moments."""
        for cells in self._by_device.values():
            yield from cells.take(first_step, serials)
