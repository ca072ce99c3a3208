"""What both readers produce: events in columns, not yet sorted or interpreted."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
H = TypeVar("H", bound=Hashable)

# The metadata that the analyses need for every event. The rest is decoded on request.
ATTRIBUTES = frozenset(
    {
        *("cat", "correlation", "stream", "Sequence number"),  # Kineto
        *("hlo_op", "hlo_module", "program_id", "hlo_category", "name", "source"),  # XLA
        *("tf_op", "level 0", "tf_function_call"),  # TensorFlow
        *("step_num", "declared"),
    }
)


class Codes(dict[H, int], Generic[H]):
    """Numbers each new key as it is looked up; `list(codes)` gives the keys in that order."""

    def __missing__(self, key: H) -> int:
        self[key] = code = len(self)
        return code


class Track(NamedTuple):
    """A thread, a stream or a derived line."""

    process: str
    thread: str
    id: object


@dataclass
class Attribute:
    """One kind of metadata: `rows[i]` has the value `values[codes[i]]`."""

    rows: Array
    codes: Array
    values: list[Any]


@dataclass
class Raw:
    names: list[str]
    tracks: list[Track]
    name: Array
    track: Array
    start: Array  # microseconds since `origin_ns`
    duration: Array
    attributes: dict[str, Attribute]
    metadata: Callable[[int], dict[str, Any]]
    origin_ns: int = 0
    rank: int | None = None
    escaped: bool = True  # whether annotations still carry their percent-escapes
    programs: dict[str, bytes] = field(default_factory=dict)  # HLO by "module(program id)"
    losses: list[str] = field(default_factory=list)  # evidence that events were dropped
    warnings: list[str] = field(default_factory=list)

    def time_order(self) -> Array | slice:
        """Index the rows by track and then start, with an event before those inside it."""
        track, start, duration = self.track, self.start, self.duration
        # XLA writes them in that order, so few rows start no later than the one before.
        at = np.flatnonzero(start[1:] <= start[:-1])
        at = at[track[at] == track[at + 1]]
        tied = (start[at] == start[at + 1]) & (duration[at] >= duration[at + 1])
        if tied.all() and (track[1:] >= track[:-1]).all():
            return slice(None)
        return np.lexsort((-self.duration, self.start, self.track))
