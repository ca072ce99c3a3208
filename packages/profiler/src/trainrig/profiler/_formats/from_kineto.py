"""Rewrite torch's Kineto JSON as an XSpace, to be merged with JAX's and TensorFlow's.

The program waits for this, and decoding every event would take several times as long as torch took
to write it. But a loop repeats the same few *kinds* of event, which differ only in their times and
a few counters. So those numbers are cut out of the text, `chrome` reads one example of each kind,
and NumPy encodes the events. What the patterns here do not match stays in the text, and `chrome`
reads that too: a new layout is slower, and loses nothing.
"""

import itertools
import re
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .. import _labels
from .._model.columns import HOST, Array, Codes, Columns, Track
from . import chrome, json_stream, schema
from .merge import new_event_type
from .planes import ENVIRONMENT, START_TIME, PlaneWriter

# Kineto puts these on every event, and nothing reads them.
_BOOKKEEPING = ("Ev Idx", "External id", "Record function id")
# Arguments whose whole number differs from one event of a kind to the next.
_COUNTERS = (
    *("correlation", "Python id", "Python parent id"),
    *("Addr", "Bytes", "Total Allocated", "Total Reserved"),
)
# The argument that tells which kind an example stands for.
_KIND = "trainrig kind"

# The groups are the head, the start, the duration, the sequence number, and the other arguments of
# an event on the host or else of one on a device. An annotation and its metadata are left to
# `chrome`, which pairs them by their times. `(?:x|)` matches sooner than `(?:x)?`.
_EVENT = re.compile(
    rb'\{\n    ("ph": "[Xi]",\s++"cat": "(?!user_annotation).*+\n    (?:"s": "t",\n    |)'
    rb'"name": "(?!' + re.escape(_labels.METADATA.encode()) + rb").*+\n.*+\n.*+\n)"
    rb'    "ts": ([0-9]++\.[0-9]{3})(?:,\n    "dur": |\n)([0-9]++\.[0-9]{3}|)\s++,\n'
    rb'    "args": \{\s++(?:"External id": [0-9]++,|)(?:"Record function id": [0-9]++, |)'
    rb'(?:"Sequence number": ([0-9]{1,18}),|)'
    rb'(?:(.*)"Ev Idx": [0-9]++\n    |([^}]*+))\}\n  \},\s*+'
)
_FLOW_ARROW = re.compile(rb'\{\n    "ph": "[sf]"[^}]*+\},')
_START_OF_EVENTS = b'"traceEvents": ['
_START_OF_EVENT = b'{\n    "ph": '
_PIECE_BYTES = 1 << 18
_SEPARATOR = b"\0"  # Kineto writes C strings, so its text holds none

# The tags of the fields that are encoded here: see `schema`.
_TYPE_TAG, _OFFSET_TAG, _DURATION_TAG, _STAT_TAG, _STAT_INTEGER_TAG = 0x08, 0x10, 0x18, 0x22, 0x20


class Extra(NamedTuple):
    """An event on the host that torch's profiler did not see."""

    line_id: int
    line: str
    name: str
    metadata: dict[str, Any]
    unix_ns: int
    duration_ns: int


class _Counter(NamedTuple):
    """One argument: the event `rows[i]` has `values[i]`."""

    rows: Array
    values: Array


class _Repeated(NamedTuple):
    """The events that were cut out of the text. Each array has an entry for each."""

    kind: Array
    start_ns: Array
    duration_ns: Array
    counters: dict[str, _Counter]


def from_kineto(data: bytes, extras: Iterable[Extra] = ()) -> bytes:
    """Return a serialised XSpace of Kineto's JSON and of some further events."""
    reduced, repeated = _cut_out_repeats(data)
    columns = chrome.read(json_stream.decode(reduced))
    space = schema.Space(warnings=list(map(schema.encode, columns.losses)))

    facts = {
        START_TIME: columns.origin_ns,
        "rank": columns.rank,
        "world_size": columns.world_size,
        "hardware": "; ".join(columns.hardware) or None,
    }
    environment = PlaneWriter(space, ENVIRONMENT)
    environment.add_stats(environment.plane.stats, _without_nulls(facts))

    lines = _Lines(space)
    for extra in extras:
        offset_ns = extra.unix_ns - columns.origin_ns
        track = Track(HOST, extra.line, extra.line_id)
        lines.add(track, extra.name, offset_ns, extra.duration_ns, extra.metadata)
    examples = _add_single_events(lines, columns)
    if examples:
        _add_repeated_events(lines, columns, examples, repeated)
    lines.write()
    result: bytes = space.SerializeToString()
    return result


def nothing_recorded() -> bytes:
    """Return a serialised XSpace that begins now, and has no events."""
    space = schema.Space()
    environment = PlaneWriter(space, ENVIRONMENT)
    environment.add_stats(environment.plane.stats, {START_TIME: time.time_ns()})
    result: bytes = space.SerializeToString()
    return result


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


# Reading


class _Matches:
    """What the pattern finds in the JSON. A *text* is an event's head and its arguments."""

    def __init__(self, data: bytes) -> None:
        self.texts: Codes[tuple[bytes, ...]] = Codes()
        self._between: list[bytes] = []
        columns = np.hstack(list(map(self._split, _pieces(data))))
        # These have an entry for each event. An event with no sequence number has -1.
        self.text, self.start_ns, self.duration_ns, self.sequence = columns
        self.rest = _FLOW_ARROW.sub(b"", b"".join(self._between))

    def _split(self, piece: bytes) -> Array:
        parts = _EVENT.split(piece)
        between, heads, starts, durations, sequence, *of_either = (parts[i::7] for i in range(7))
        self._between.append(b"".join(between))
        numbered = np.fromiter(map(bool, sequence), bool)
        numbers = np.full(len(heads), -1)
        numbers[numbered] = _integers(filter(None, sequence))
        text = _codes(self.texts, zip(heads, *of_either, strict=True))
        return np.array([text, _integers(starts), _integers(durations), numbers])


def _pieces(data: bytes) -> Iterator[bytes]:
    """Cut the JSON between events. A piece's matches stay in the cache, and reuse their memory."""
    start = 0
    while (end := data.find(_START_OF_EVENT, start + _PIECE_BYTES)) >= 0:
        yield data[start:end]
        start = end
    yield data[start:]


def _cut_out_repeats(data: bytes) -> tuple[bytes, _Repeated]:
    """Return the JSON with one example in place of each kind's events, and those events."""
    found = _Matches(data)
    # Most events have no counter, so only the texts that differ are searched for them.
    arguments, counters = _cut_out_counters(
        [host or device or b"" for _, host, device in found.texts]
    )
    for key, counter in counters.items():
        counters[key] = _of_events(counter, found.text)
    numbered = np.flatnonzero(found.sequence >= 0)
    counters["Sequence number"] = _Counter(numbered, found.sequence[numbered])
    kinds: Codes[tuple[bytes, ...]] = Codes()
    heads = [head for head, _, _ in found.texts]
    kind = _codes(kinds, zip(heads, arguments, strict=False))[found.text]

    # A kind's earliest event is its example, so that the trace keeps its origin.
    earliest_ns = np.full(len(kinds), np.iinfo(np.int64).max)
    np.minimum.at(earliest_ns, kind, found.start_ns)
    examples = []
    for ((head, text), code), ns in zip(kinds.items(), earliest_ns.tolist(), strict=True):
        text = (b'"%b": %d, %b' % (_KIND.encode(), code, text)).rstrip(b", \n")
        start = b"%d.%03d" % divmod(ns, 1000)
        examples.append(b'{%b"ts": %b, "args": {%b}},' % (head, start, text))

    reduced = found.rest.replace(_START_OF_EVENTS, _START_OF_EVENTS + b"\n".join(examples), 1)
    return reduced, _Repeated(kind, found.start_ns, found.duration_ns, counters)


def _codes(codes: Codes[tuple[bytes, ...]], keys: Iterable[tuple[bytes, ...]]) -> Array:
    return np.fromiter(map(codes.__getitem__, keys), np.int64)


def _of_events(counter: _Counter, text_of_event: Array) -> _Counter:
    """Turn a counter of the distinct texts into one of the events that have them."""
    position = np.full(len(text_of_event), -1)
    position[counter.rows] = np.arange(len(counter.rows))
    rows = np.flatnonzero(position[text_of_event] >= 0)
    return _Counter(rows, counter.values[position[text_of_event[rows]]])


def _cut_out_counters(arguments: list[bytes]) -> tuple[list[bytes], dict[str, _Counter]]:
    """Return each text of arguments with null for its counters, and the counters' values."""
    text = _SEPARATOR.join(arguments)
    counters = {}
    for key in _COUNTERS:
        label = f'{key}": '.encode()
        if label not in text:
            continue
        parts = re.split(label + rb"(-?[0-9]{1,18})(?![0-9.])", text)
        text = (label + b"null").join(parts[::2])
        events_passed = map(bytes.count, parts[:-1:2], itertools.repeat(_SEPARATOR))
        rows = np.fromiter(events_passed, np.int64).cumsum()
        counters[key] = _Counter(rows, np.fromiter(map(int, parts[1::2]), np.int64))
    return text.split(_SEPARATOR), counters


def _integers(numbers: Iterable[bytes]) -> Array:
    """Read numbers without their points, so that "1.500" us are 1500 ns. An empty text is 0."""
    text = b" 0".join([b"0", *numbers]).replace(b".", b"")
    return np.fromstring(text, np.int64, sep=" ")[1:]


# Writing


class _Lines:
    """Gathers serialised events, and writes each track's as a line in order of time."""

    def __init__(self, space: Any) -> None:
        self._space = space
        self._writers = {HOST: PlaneWriter(space, HOST)}
        self._events: dict[Track, list[bytes]] = {}
        self._times: dict[Track, list[Array]] = {}  # rows of (offset, duration)

    def writer(self, track: Track) -> PlaneWriter:
        """Return the writer of the host's plane, or of the track's GPU's."""
        plane = track.process if track.process.startswith("/device:") else HOST
        if plane not in self._writers:
            self._writers[plane] = PlaneWriter(self._space, plane)
            self._writers[plane].plane.id = len(self._writers) - 1
        return self._writers[plane]

    def add(
        self, track: Track, name: str, offset_ns: int, duration_ns: int, metadata: dict[str, Any]
    ) -> None:
        """Add one event, with its metadata on the event itself."""
        event = self.writer(track).event(name, offset_ns * 1000, duration_ns * 1000, metadata)
        self.extend(track, [event], np.array([[offset_ns, duration_ns]]))

    def extend(self, track: Track, events: list[bytes], times: Array) -> None:
        """Add serialised events, given the offset and the duration of each."""
        self._events.setdefault(track, []).extend(events)
        self._times.setdefault(track, []).append(times)

    def write(self) -> None:
        """Make the lines."""
        for track, events in self._events.items():
            offset, duration = np.concatenate(self._times[track]).T
            line = self.writer(track).plane.lines.add(id=track.id, name=schema.encode(track.thread))
            line.events.extend(map(events.__getitem__, np.lexsort((-duration, offset)).tolist()))


class _Example(NamedTuple):
    row: int  # its index in the columns
    metadata: dict[str, Any]


def _add_single_events(lines: _Lines, columns: Columns) -> dict[int, _Example]:
    """Add the events that stand for themselves, and return the others by their kind."""
    examples = {}
    for index in range(len(columns.name)):
        track = columns.tracks[columns.track[index]]
        if not isinstance(track.id, int):
            continue  # the profiler's own frame around the trace
        metadata = _without_nulls(columns.contents.metadata(index))
        for key in _BOOKKEEPING:
            metadata.pop(key, None)
        if _KIND in metadata:
            kind = metadata.pop(_KIND)
            examples[kind] = _Example(index, metadata)
        else:
            times = _nanoseconds(columns.start[index]), _nanoseconds(columns.duration[index])
            lines.add(track, columns.names[columns.name[index]], *times, metadata)
    return examples


def _nanoseconds(us: float) -> int:
    """Kineto measures whole nanoseconds, so any further digits are rounding error."""
    return round(us * 1000)


def _add_repeated_events(
    lines: _Lines, columns: Columns, examples: dict[int, _Example], repeated: _Repeated
) -> None:
    """Give each kind an event type that holds its metadata, and add the events."""
    type_ids = np.zeros(repeated.kind.max() + 1, np.int64)
    tracks = np.full(len(type_ids), -1)
    for kind, (index, metadata) in examples.items():
        tracks[kind] = columns.track[index]
        writer = lines.writer(columns.tracks[tracks[kind]])
        event_type = new_event_type(writer, columns.names[columns.name[index]])
        writer.add_stats(event_type.stats, metadata)
        type_ids[kind] = event_type.id

    # Any example tells how far the columns' times are from the text's. It is whole microseconds.
    kind, (index, _) = next(iter(examples.items()))
    shift_ns = repeated.start_ns[repeated.kind == kind].min() - _nanoseconds(columns.start[index])
    times = np.column_stack([repeated.start_ns - round(int(shift_ns), -3), repeated.duration_ns])

    track_of_event = tracks[repeated.kind]
    for code in np.unique(tracks[tracks >= 0]).tolist():
        track, chosen = columns.tracks[code], track_of_event == code
        fields = [
            _field(_TYPE_TAG, type_ids[repeated.kind[chosen]]),
            _field(_OFFSET_TAG, times[chosen, 0] * 1000),
            _field(_DURATION_TAG, times[chosen, 1] * 1000),
        ]
        for key, counter in repeated.counters.items():
            if chosen[counter.rows].any():
                fields.append(_stat(lines.writer(track).stat_id(key), counter, chosen))
        lines.extend(track, _join(fields), times[chosen])


class _Bytes(NamedTuple):
    """Some bytes for each event: those of its row of `values` that are `used`."""

    values: Array
    used: Array


def _field(tag: int, numbers: Array) -> _Bytes:
    """Encode an integer field for each number: the tag, and then seven bits to a byte."""
    rest = numbers.astype(np.uint64)
    width = max(-(-int(rest.max()).bit_length() // 7), 1)
    values, used = np.empty((len(rest), 1 + width), np.uint8), np.ones((len(rest), 1 + width), bool)
    values[:, 0] = tag
    for column in range(1, 1 + width):
        low = rest.astype(np.uint8) & 0x7F
        rest >>= np.uint64(7)
        goes_on = rest > 0
        values[:, column] = low | goes_on.view(np.uint8) << 7
        used[:, column + 1 : column + 2] = goes_on[:, None]
    return _Bytes(values, used)


def _stat(stat_id: int, counter: _Counter, chosen: Array) -> _Bytes:
    """Encode a counter as a stat, for those of the chosen events that have it."""
    numbers, present = np.zeros(len(chosen), np.int64), np.zeros(len(chosen), bool)
    numbers[counter.rows], present[counter.rows] = counter.values, True
    numbers, present = numbers[chosen], present[chosen]

    body = [_field(_TYPE_TAG, np.full(len(numbers), stat_id)), _field(_STAT_INTEGER_TAG, numbers)]
    length = body[0].used.sum(axis=1) + body[1].used.sum(axis=1)
    values, used = map(np.hstack, zip(_field(_STAT_TAG, length), *body, strict=True))
    return _Bytes(values, used & present[:, None])


def _join(fields: list[_Bytes]) -> list[bytes]:
    """Return each event's fields as one serialised message."""
    values, used = map(np.hstack, zip(*fields, strict=True))
    data = values[used].tobytes()
    ends = used.sum(axis=1).cumsum().tolist()
    return list(map(data.__getitem__, map(slice, [0, *ends], ends)))
