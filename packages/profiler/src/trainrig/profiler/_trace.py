"""The one model of a trace, whichever format it came from. Every analysis reads only this."""

import enum
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from . import _labels
from ._intervals import Intervals, nearest, parents
from ._raw import Array, Raw, Track

# Metadata that the frameworks and this package add to an annotation.
_NOT_THE_USERS = frozenset({"_r", "cat", "declared", "External id", "Record function id", "Ev Idx"})


class Kind(enum.IntEnum):
    RUNTIME = 0  # the framework's own work on the host, and lines derived from others
    ANNOTATION = 1
    STEP = 2
    PYTHON = 3  # a call seen by a Python tracer
    CALL = 4  # the dispatch of a compiled function
    COMPILE = 5
    READ = 6  # the host fetches a value from the device
    WAIT = 7  # the host waits for the device, for all that the trace tells
    COMPUTE = 8
    COMMUNICATION = 9
    MEMORY = 10
    CONTROL = 11  # an op, such as a loop, whose work is that of the ops inside it


class Event(NamedTuple):
    """One span of a trace. Times are in microseconds, and `start_us` counts from its origin."""

    name: str
    start_us: float
    duration_us: float
    process: str
    thread: str
    metadata: dict[str, Any]


def _look_up(table: list[bool], codes: Array) -> Array:
    """Return `table[code]` for each code."""
    if sum(table) <= 4:  # comparing is several times faster than indexing
        mask = np.zeros(len(codes), bool)
        for code in itertools.compress(itertools.count(), table):
            mask |= codes == code
        return mask
    return np.array(table)[codes]


class Trace:
    """A loaded trace. `len(trace)` counts its events.

    `path` says where it came from, `origin_ns` is the Unix time from which its events count
    (if the file states one), and `warnings` lists what could not be read.
    """

    def __init__(self, raw: Raw, path: str) -> None:
        self.path = path
        self.origin_ns = raw.origin_ns
        self.warnings = raw.warnings
        self._raw = raw
        # The columns, sorted by track and time. `_classify` fills in the last three.
        order = raw.time_order()
        self._source_row = np.arange(len(raw.name), dtype=np.int32)[order]
        self._order = order if isinstance(order, slice) else self._source_row
        self._names = raw.names
        self._name, self._track = raw.name[order], raw.track[order]
        self._start = raw.start[order]
        self._end = self._start + raw.duration[order]
        self._parent = parents(self._track, self._start, self._end)
        self._kind = np.zeros(len(self), np.int8)
        self._device = np.full(len(self), -1, np.int16)
        self._devices: list[str] = []

    def __len__(self) -> int:
        return len(self._name)

    def __repr__(self) -> str:
        return f"<Trace of {len(self):,} events from {self.path}>"

    def events(self, name: str | None = None) -> Iterator[Event]:
        """Yield the events as they were recorded, in order of start; or only those of one name."""
        rows = np.arange(len(self)) if name is None else self._rows(f"{re.escape(name)}\\Z")
        for row in rows[np.argsort(self._start[rows], kind="stable")].tolist():
            process, thread, _ = self._raw.tracks[self._track[row]]
            duration = float(self._raw.duration[self._source_row[row]])
            metadata = self._metadata(row)
            if self._kind[row] in (Kind.ANNOTATION, Kind.STEP):
                metadata = {key: metadata[key] for key in metadata if key not in _NOT_THE_USERS}
            yield Event(
                self._text(row), float(self._start[row]), duration, process, thread, metadata
            )

    def _text(self, row: int) -> str:
        return self._names[int(self._name[row])]

    def _metadata(self, row: int) -> dict[str, Any]:
        metadata = self._raw.metadata(int(self._source_row[row]))
        ours = (
            self._kind[row] in (Kind.ANNOTATION, Kind.STEP) or self._text(row) == _labels.RECOMPILE
        )
        if not (ours and self._raw.escaped):
            return metadata
        return {
            _labels.unescape(key): _labels.unescape(value) if isinstance(value, str) else value
            for key, value in metadata.items()
        }

    def _named(self, pattern: str) -> Array:
        """Return a mask of the events whose name starts with a match of the pattern."""
        match = re.compile(pattern).match
        return _look_up([bool(match(name)) for name in self._names], self._name)

    def _on_tracks(self, test: Callable[[Track], object]) -> Array:
        """Return a mask of the events whose track passes the test."""
        passes = np.array([bool(test(track)) for track in self._raw.tracks], bool)
        edges = np.searchsorted(self._track, np.arange(len(passes) + 1, dtype=np.int32))
        return np.repeat(passes, np.diff(edges))

    def _rows(self, pattern: str) -> Array:
        return np.flatnonzero(self._named(pattern))

    def _of(self, *kinds: Kind) -> Array:
        """Return a mask of the events of these kinds."""
        mask: Array = functools.reduce(np.logical_or, (self._kind == kind.value for kind in kinds))
        return mask

    def _attribute(self, key: str, rows: Array | None = None) -> tuple[Array, list[Any]]:
        """Return each event's code for a piece of metadata, and the values. Code -1 is None."""
        count = len(self) if rows is None else len(rows)
        if (attribute := self._raw.attributes.get(key)) is None:
            return np.full(count, -1, np.int32), [None]
        # Where the values are few, so are the bytes that this pass over all events touches.
        codes = np.full(len(self), -1, np.min_scalar_type(-1 - len(attribute.values)))
        codes[attribute.rows] = attribute.codes
        codes = codes[self._order] if rows is None else codes.take(self._source_row.take(rows))
        return codes.astype(np.int32), [*attribute.values, None]

    def _has(self, key: str, *values: object) -> Array:
        """Return a mask of the events with this metadata, or with one of these values for it."""
        mask = np.zeros(len(self), bool)
        if (attribute := self._raw.attributes.get(key)) is None:
            return mask
        wanted = [value in values for value in attribute.values]
        mask[attribute.rows] = _look_up(wanted, attribute.codes) if values else True
        return mask[self._order]

    def _inside(self, chosen: Array, asked: Array | None = None) -> Array:
        """Return the row of the innermost chosen event around each one, or -1.

        Given a mask of the events `asked` about, the answers for the others mean nothing.
        """
        if not chosen.any() or (asked is not None and not asked.any()):
            return np.full(len(self), -1, np.int32)
        return nearest(self._parent, chosen, asked)

    def _outermost(self, chosen: Array) -> Array:
        """Return the rows, in order of start, of the chosen events that no other one encloses."""
        rows = np.flatnonzero(chosen & (self._inside(chosen, chosen) < 0))
        return rows[np.argsort(self._start[rows], kind="stable")]

    def _cover(self, chosen: Array) -> Intervals:
        return Intervals.union(self._start[chosen], self._end[chosen])

    @functools.cached_property
    def _busy(self) -> Intervals:
        """The time in which any device runs an op."""
        return self._cover(self._device >= 0)
