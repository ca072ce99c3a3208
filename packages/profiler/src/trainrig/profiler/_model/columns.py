"""What both readers produce: events in columns, not yet sorted or interpreted."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
H = TypeVar("H", bound=Hashable)

# XLA's name for the host, which is also the device's name where the CPU runs the ops.
HOST = "/host:CPU"
_ACCELERATOR = re.compile(r"/device:(?!CPU|CUSTOM)\S+.*")

# The metadata that the analyses need for every event. The rest is decoded on request.
ATTRIBUTES = frozenset(
    {
        *("cat", "correlation", "stream", "Sequence number", "Collective name"),  # Kineto
        *("Bytes", "Total Allocated", "Addr", "Device Type", "Device Id"),  # its allocations
        *("hlo_op", "hlo_module", "program_id", "hlo_category", "name", "source"),  # XLA
        *("correlation_id", "flops", "bytes_accessed"),  # XLA on accelerators
        *("allocation_bytes", "bytes_allocated", "addr"),  # its allocations
        *("allocator_name", "index_on_host"),
        *("tf_op", "level 0", "tf_function_call"),  # TensorFlow
        "step_num",
        "declared",  # `record` puts this on the names that it knows to be annotations
    }
)
# Those of them that are used as numbers. The others are names, or are only matched with each other.
NUMERIC_ATTRIBUTES = frozenset(
    {
        *("stream", "Bytes", "Total Allocated", "Device Type", "Device Id"),
        *("flops", "bytes_accessed", "allocation_bytes", "bytes_allocated"),
    }
)


class Codes(dict[H, int], Generic[H]):
    """Numbers each new key as it is looked up; `list(codes)` gives the keys in that order.

    >>> codes = Codes()
    >>> codes["dot"], codes["add"], codes["dot"], list(codes)
    (0, 1, 0, ['dot', 'add'])
    """

    def __missing__(self, key: H) -> int:
        self[key] = code = len(self)
        return code


def distinct(keys: Array) -> tuple[Array, Array]:
    """Return the different keys in order, and each key's index among them. None may be negative.

    >>> [array.tolist() for array in distinct(np.array([3, 0, 3, 2]))]
    [[0, 2, 3], [2, 0, 2, 1]]
    """
    if keys.max(initial=0) > len(keys):
        different = np.unique(keys)
        return different, np.searchsorted(different, keys)
    # Small keys can be counted, which is several times faster than sorting them.
    occurs = np.bincount(keys) > 0
    return np.flatnonzero(occurs), (np.cumsum(occurs) - 1)[keys]


class Track(NamedTuple):
    """A thread, a stream or a derived line."""

    process: str
    thread: str
    id: object

    @property
    def accelerator(self) -> str | None:
        """The name of the accelerator that it belongs to, or None on the host."""
        found = _ACCELERATOR.search(self.process)
        return found[0] if found else None

    @property
    def is_stream(self) -> bool:
        """Whether it is a GPU stream."""
        return self.thread.startswith("Stream #")


@dataclass
class Attribute:
    """One kind of metadata: the event `rows[i]` has the value `values[codes[i]]`."""

    rows: Array
    codes: Array
    values: list[Any]


class Contents(Protocol):
    """A trace file's contents, kept in memory for what the columns leave out."""

    def metadata(self, index: int) -> dict[str, Any]:
        """Decode all the metadata of the event at this index of the columns."""

    def serialize(self) -> bytes:
        """Return bytes that read as the same trace."""


@dataclass
class Columns:
    """A trace as its file has it. The four arrays have one entry for each event."""

    names: list[str]
    tracks: list[Track]
    name: Array  # codes into `names`
    track: Array  # codes into `tracks`
    start: Array  # microseconds since `origin_ns`
    duration: Array
    attributes: dict[str, Attribute]  # those of ATTRIBUTES that occur
    contents: Contents
    origin_ns: int = 0  # Unix time, if the file states one
    profiled_ns: tuple[int, ...] = ()  # when the profiler started and stopped, if the file says
    rank: int | None = None  # in a distributed job
    escaped: bool = True  # whether annotations still carry their percent-escapes
    programs: dict[str, bytes] = field(default_factory=dict)  # HLO by "module(program id)"
    losses: list[str] = field(default_factory=list)  # evidence that events were dropped
    warnings: list[str] = field(default_factory=list)
    world_size: int | None = None  # the number of ranks in its job
    # How long the program's threads waited for a core, as a share of the time that they ran.
    cpu_wait: float | None = None
    hardware: list[str] = field(default_factory=list)  # the devices' models, if the file names them

    def time_order(self) -> Array | slice:
        """Index the events by track and then start, with an event before those inside it."""
        if self._is_in_time_order():  # as XLA writes them; a slice then spares every copy
            return slice(None)
        return np.lexsort((-self.duration, self.start, self.track))

    def _is_in_time_order(self) -> bool:
        track, start, duration = self.track, self.start, self.duration
        # An event that starts no later than the one before it on its track is in order only if
        # both start together and the longer comes first.
        suspect = np.flatnonzero(start[1:] <= start[:-1])
        suspect = suspect[track[suspect] == track[suspect + 1]]
        together = start[suspect] == start[suspect + 1]
        longer_first = duration[suspect] >= duration[suspect + 1]
        return bool((together & longer_first).all() and (track[1:] >= track[:-1]).all())
