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
        track, start = np.diff(self.track), np.diff(self.start)
        tied = (start == 0) & (np.diff(self.duration) <= 0)
        if ((track > 0) | ((track == 0) & ((start > 0) | tied))).all():  # as XLA writes them
            return slice(None)
        return np.lexsort((-self.duration, self.start, self.track))
