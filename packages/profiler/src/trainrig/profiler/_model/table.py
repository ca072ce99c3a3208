"""`EventTable`: a trace's events as sorted columns, and the queries that the analyses share."""

import enum
import functools
import itertools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import _labels
from . import nesting
from .columns import HOST, Array, Columns, Track
from .intervals import Intervals

# Up to this many wanted codes, comparing with each is several times faster than indexing a table.
_FEW_CODES = 4
# A larger count of bytes or FLOPs is damage.
_LARGEST_NUMBER = 1e30


class Kind(enum.IntEnum):
    """What an event is. The last four are the kinds of op."""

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


class Coded(NamedTuple):
    """One piece of metadata for some events. `values` ends in None, which code -1 picks."""

    codes: Array
    values: list[Any]

    def at(self, index: int) -> Any:
        """Return the value for one of the events."""
        return self.values[self.codes[index]]


def _look_up(wanted: list[bool], codes: Array) -> Array:
    """Return `wanted[code]` for each code."""
    if sum(wanted) > _FEW_CODES:
        return np.array(wanted)[codes]
    mask = np.zeros(len(codes), bool)
    for code in itertools.compress(itertools.count(), wanted):
        mask |= codes == code
    return mask


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < _LARGEST_NUMBER


def first_with(codes: Array, candidates: Array, *, wanted: Array) -> Array:
    """Return, for each wanted code, the first candidate row that has it, or -1."""
    row_by_code = np.full(int(codes.max()) + 2, -1)  # the extra entry answers for code -1
    # Of several writes to one entry the last holds, hence the reversal.
    candidates = candidates[codes[candidates] >= 0][::-1]
    row_by_code[codes[candidates]] = candidates
    rows: Array = row_by_code[wanted]
    return rows


class EventTable:
    """Events sorted by track and then by start, with each before those inside it.

    These arrays have one entry for each row:

    - `name`, `track`: codes into `names` and `tracks`.
    - `start`, `end`: microseconds since the origin.
    - `parent`: the row of the innermost event around it on its track, or -1.
    - `kind`: its `Kind`.
    - `device`: for an op, a code into `devices`; otherwise -1.

    `classify.interpret` fills in the last two. `columns` is what the reader gave, in the file's
    order, with the facts about the whole trace: its rank, programs, losses and warnings.

    Queries return masks, so that they combine: `table.of_kind(Kind.READ) & ~table.named("aten::")`.
    """

    def __init__(self, columns: Columns) -> None:
        self.columns = columns
        self.names = columns.names
        self.tracks = columns.tracks
        self.devices: list[str] = []
        # By device, the collectives that a TPU runs in the background. They are not ops.
        self.background_collectives: dict[int, Array] = {}

        order = columns.time_order()
        # For each row, its index in `columns`. `_order` is the same, or a slice if that will do.
        self._index_in_file = np.arange(len(columns.name), dtype=np.int32)[order]
        self._order = order if isinstance(order, slice) else self._index_in_file

        self.name = columns.name[order]
        self.track = columns.track[order]
        self.start = columns.start[order]
        self.end = self.start + columns.duration[order]
        self.parent = nesting.parents(self.track, self.start, self.end)
        self.kind = np.zeros(len(self), np.int8)
        self.device = np.full(len(self), -1, np.int16)

    def __len__(self) -> int:
        return len(self.name)

    @property
    def on_cpu(self) -> bool:
        """Whether the ops ran on the host, for want of an accelerator."""
        return self.devices == [HOST]

    # One event

    def name_of(self, row: int) -> str:
        """Return an event's name as text."""
        return self.names[int(self.name[row])]

    def track_of(self, row: int) -> Track:
        """Return the thread or stream that an event is on."""
        return self.tracks[int(self.track[row])]

    def recorded_duration(self, row: int) -> float:
        """Return the duration in the file, which for an event in two halves is the first half's."""
        return float(self.columns.duration[self._index_in_file[row]])

    def is_annotation_or_step(self, row: int) -> bool:
        """Whether the program put this event in the trace."""
        return self.kind[row] in (Kind.ANNOTATION, Kind.STEP)

    def metadata(self, row: int, without: tuple[str, ...] = ()) -> dict[str, Any]:
        """Decode all of an event's metadata. For many events, `attribute` is far faster.

        `without` lists keys as the file spells them, so a user's key that was escaped stays.
        """
        metadata = self.columns.contents.metadata(int(self._index_in_file[row]))
        for key in without:
            metadata.pop(key, None)
        is_ours = self.is_annotation_or_step(row) or self.name_of(row) == _labels.RECOMPILE
        if not (is_ours and self.columns.escaped):
            return metadata
        unescaped = {}
        for key, value in metadata.items():
            if isinstance(value, str):
                value = _labels.unescape(value)
            unescaped[_labels.unescape(key)] = value
        return unescaped

    # Masks

    def is_op(self) -> Array:
        """Return a mask of the devices' ops."""
        return self.device >= 0

    def of_kind(self, *kinds: Kind) -> Array:
        """Return a mask of the events of these kinds."""
        mask: Array = self.kind == kinds[0].value
        for kind in kinds[1:]:
            mask |= self.kind == kind.value
        return mask

    def named(self, pattern: str) -> Array:
        """Return a mask of the events whose name starts with a match of the pattern."""
        return self.where_name(re.compile(pattern).match)

    def where_name(self, test: Callable[[str], object]) -> Array:
        """Return a mask of the events whose name passes a test, which runs once for each name."""
        return _look_up(list(map(bool, map(test, self.names))), self.name)

    def where_value(self, key: str, test: Callable[[Any], object]) -> Array:
        """Return a mask of the events with this attribute, if its value passes a test."""
        mask = np.zeros(len(self), bool)
        attribute = self.columns.attributes.get(key)
        if attribute is None:
            return mask
        wanted = list(map(bool, map(test, attribute.values)))
        if not any(wanted):
            return mask
        mask[attribute.rows] = all(wanted) or _look_up(wanted, attribute.codes)
        return mask[self._order]

    def where_track(self, test: Callable[[Track], object]) -> Array:
        """Return a mask of the events whose track passes a test."""
        return self._on_tracks(np.array(list(map(bool, map(test, self.tracks))), bool))

    def on_tracks_of(self, rows: Array) -> Array:
        """Return a mask of the events that share a track with any of these."""
        return self._on_tracks(np.bincount(self.track[rows], minlength=len(self.tracks)) > 0)

    def _on_tracks(self, chosen: Array) -> Array:
        first_rows = np.searchsorted(self.track, np.arange(len(chosen) + 1, dtype=np.int32))
        return np.repeat(chosen, np.diff(first_rows))

    def has(self, key: str, *values: object) -> Array:
        """Return a mask of the events with this attribute, or with one of these values for it."""
        return self.where_value(key, lambda value: not values or value in values)

    def inside(self, chosen: Array, among: Array | None = None) -> Array:
        """Return a mask of the events that lie within a chosen one. See `enclosing` for `among`."""
        if not chosen.any():
            return np.zeros(len(self), bool)
        return self.enclosing(chosen, among) >= 0

    # Rows

    def rows_named(self, pattern: str) -> Array:
        """Return the rows that `named` picks."""
        return np.flatnonzero(self.named(pattern))

    def ops_by_device(self) -> list[Array]:
        """Return the rows of each device's ops."""
        if len(self.devices) == 1:
            return [self.op_rows]
        rows = self.op_rows[np.argsort(self.device[self.op_rows], kind="stable")]
        ends = np.cumsum(np.bincount(self.device[rows]))
        return np.split(rows, ends)[:-1]

    @functools.cached_property
    def op_rows(self) -> Array:
        """The rows of all the devices' ops."""
        return np.flatnonzero(self.is_op())

    def communicating(self, device: int, ops: Array) -> Intervals:
        """Return the time in which a device, whose ops are given, runs a collective."""
        rows = ops[self.kind[ops] == Kind.COMMUNICATION]
        return self.cover(np.append(rows, self.background_collectives.get(device, rows[:0])))

    def launches(self, ops: Array) -> Array:
        """Return for each of an accelerator's ops the host's call that launched it, or -1."""
        if self.on_cpu or self.links is None:
            return np.full(len(ops), -1, np.int32)
        launches: Array = self._launch_by_row[ops]
        return launches

    @functools.cached_property
    def links(self) -> Array | None:
        """For each event, a code that a launch shares with its ops, or -1; if any has one."""
        for key in ("correlation", "correlation_id"):  # Kineto's and XLA's
            if key in self.columns.attributes:
                return self.attribute(key).codes
        return None

    @functools.cached_property
    def _launch_by_row(self) -> Array:
        assert self.links is not None
        calls = np.flatnonzero(self.where_track(lambda track: not track.accelerator))
        return first_with(self.links, calls, wanted=self.links).astype(np.int32)

    def by_start(self, rows: Array) -> Array:
        """Return the rows in order of start, across tracks."""
        return rows[np.argsort(self.start[rows], kind="stable")]

    def enclosing(self, chosen: Array, among: Array | None = None) -> Array:
        """Return for each event the row of the innermost chosen event around it, or -1.

        Given a mask `among`, only those events are worked out, which is faster, and the answers
        for the others mean nothing.
        """
        if not chosen.any() or (among is not None and not among.any()):
            return np.full(len(self), -1, np.int32)
        return nesting.nearest(self.parent, chosen, among)

    def outermost(self, chosen: Array) -> Array:
        """Return the rows, in order of start, of the chosen events that no other one encloses."""
        return self.by_start(np.flatnonzero(chosen & ~self.inside(chosen, among=chosen)))

    # Values and times

    def attribute(self, key: str, rows: Array | None = None) -> Coded:
        """Return one of `columns.ATTRIBUTES` for the given rows, or for all."""
        attribute = self.columns.attributes.get(key)
        if attribute is None:
            count = len(self if rows is None else rows)
            return Coded(np.full(count, -1, np.int32), [None])
        # The smallest type that holds the codes, since this touches an entry for every event.
        codes = np.full(len(self), -1, np.min_scalar_type(-1 - len(attribute.values)))
        codes[attribute.rows] = attribute.codes
        if rows is None:
            codes = codes[self._order]
        elif isinstance(self._order, slice):  # the rows are in the file's order
            codes = codes.take(rows)
        else:
            codes = codes.take(self._order.take(rows))
        return Coded(codes.astype(np.int32), [*attribute.values, None])

    def numbers(self, key: str, rows: Array) -> Array:
        """Return an attribute's values for the given rows, with NaN where it is no number."""
        codes, values = self.attribute(key, rows)
        numbers = [value if _is_number(value) else np.nan for value in values]
        return np.array(numbers, float).take(codes)

    def duration(self, chosen: Array) -> Array:
        """Return the durations of some events, given as rows or as a mask."""
        duration: Array = self.end[chosen] - self.start[chosen]
        return duration

    def cover(self, chosen: Array) -> Intervals:
        """Return the time in which any of some events runs, given as rows or as a mask."""
        return Intervals.union(self.start[chosen], self.end[chosen])

    @functools.cached_property
    def busy(self) -> Intervals:
        """The time in which any device runs an op."""
        return self.cover(self.op_rows)
