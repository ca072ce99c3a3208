"""Read Chrome trace JSON, as torch's Kineto and XLA write it, into columns.

An event's phase, "ph", says what it is: "X" is a whole span, "i" an instant, "B" and "E" the two
ends of a span on one thread, "b" and "e" those of one that may cross threads, and "M" gives a name
to a process or a thread.
"""

import array
import collections
import re
from typing import Any, NamedTuple

import numpy as np

from .. import _labels
from .._files import TraceError
from .._model.columns import ATTRIBUTES, Attribute, Codes, Columns, Track
from .json_stream import Stream

# The top-level key of a file that `export` wrote, and its value.
EXPORT_KEY = "trainrigExport"
EXPORT_VERSION = 1

_XLA_EVENT_CAP = 1_000_000
_DEVICE_CATEGORIES = {"kernel", "gpu_memcpy", "gpu_memset", "Kernel", "Memcpy", "Memset"}
_IGNORED_PHASES = set("CstfnNODPRSTpFVvc()=")  # counters, flow arrows, samples and objects
_LOSS = re.compile("exceed|drop|stopped early", re.I)
_METADATA_CHILD = _labels.METADATA + "#"
# A larger time is damage, and would overflow once it was turned into nanoseconds.
_LONGEST_US = 1e18
_LATEST_US = 1e19


class _MetadataChild(NamedTuple):
    """The event in which an annotation left its metadata, as the first child of a torch span."""

    track: int
    start: float
    label: str


class _JsonContents(NamedTuple):
    """The text, with each event's offset in it and the metadata that its child gave it."""

    stream: Stream
    offsets: "array.array[int]"
    from_children: dict[int, dict[str, Any]]

    def metadata(self, index: int) -> dict[str, Any]:
        event, _ = self.stream.event_at(self.offsets[index])
        metadata = _args(event)
        if "cat" in event:
            metadata["cat"] = event["cat"]
        return metadata | self.from_children.get(index, {})

    def serialize(self) -> bytes:
        return self.stream.text.encode()


def _args(event: dict[str, Any]) -> dict[str, Any]:
    args = event.get("args")
    return args if isinstance(args, dict) else {}


class _Collector:
    """Gathers events into compact arrays, since an object for each would not fit in memory."""

    def __init__(self) -> None:
        self.entries = 0  # all that the list holds, spans or not
        self.unreadable = 0

        self._names: Codes[str] = Codes()
        self._tracks: Codes[tuple[Any, Any]] = Codes()  # by (pid, tid)
        self._name, self._track = array.array("i"), array.array("i")
        self._start, self._duration = array.array("d"), array.array("d")
        self._offset = array.array("q")
        # For each attribute: its distinct values, and row, code, row, code, ... of its events.
        self._values: dict[str, Codes[Any]] = collections.defaultdict(Codes)
        self._rows_and_codes: dict[str, array.array[int]] = collections.defaultdict(
            lambda: array.array("i")
        )

        self._process_names: dict[Any, str] = {}
        self._thread_names: dict[tuple[Any, Any], str] = {}
        self._gpu_numbers: dict[Any, Any] = {}  # by the pid that Kineto gives each GPU
        # For each thread or id, a stack of the (offset, event) that have begun and not yet ended.
        self._begun: dict[tuple[Any, ...], list[tuple[int, Any]]] = collections.defaultdict(list)
        self._metadata_children: list[_MetadataChild] = []

    @property
    def spans(self) -> int:
        """The number of events that have been kept."""
        return len(self._name)

    @property
    def unfinished(self) -> int:
        """The number of spans that have begun and not ended."""
        return sum(map(len, self._begun.values()))

    def add(self, offset: int, event: Any) -> None:
        """Take one entry of the list, which may be any JSON value."""
        self.entries += 1
        try:
            phase = event.get("ph")
            if phase == "X":
                self._add_span(offset, event, float(event.get("dur", 0)))
            elif phase in ("i", "I"):
                self._add_span(offset, event, 0.0)
            elif phase in ("B", "b", "E", "e"):
                self._add_begin_or_end(offset, event, phase)
            elif phase == "M":
                self._add_track_name(event)
            elif event and phase not in _IGNORED_PHASES:  # XLA ends its list with {}
                self.unreadable += 1
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
            self.unreadable += 1

    def _add_begin_or_end(self, offset: int, event: Any, phase: str) -> None:
        paired_by = ("pid", "tid") if phase.isupper() else ("cat", "id", "name")
        stack = self._begun[tuple(map(event.get, paired_by))]
        if phase in "Bb":
            stack.append((offset, event))
        elif stack:
            begin_offset, begin = stack.pop()
            self._add_span(begin_offset, begin, float(event["ts"]) - float(begin["ts"]))

    def _add_track_name(self, event: Any) -> None:
        pid, tid = event.get("pid"), event.get("tid")
        if event.get("name") == "process_name":
            self._process_names[pid] = str(event["args"]["name"])
        elif event.get("name") == "thread_name":
            self._thread_names[pid, tid] = str(event["args"]["name"]).strip()

    def _add_span(self, offset: int, event: Any, duration: float) -> None:
        name, start, pid = str(event.get("name", "")), float(event["ts"]), event.get("pid")
        if not (0 <= duration < _LONGEST_US and abs(start) < _LATEST_US):
            raise ValueError
        track = self._tracks[pid, event.get("tid")]
        if name.startswith(_METADATA_CHILD):
            self._metadata_children.append(_MetadataChild(track, start, name))
            return

        args, category = _args(event), event.get("cat")
        if isinstance(category, str):
            args["cat"] = category
            if category in _DEVICE_CATEGORIES:
                self._gpu_numbers.setdefault(pid, args.get("device", pid))
        self._add_attributes(len(self._name), args)
        self._name.append(self._names[name])
        self._track.append(track)
        self._start.append(start)
        self._duration.append(duration)
        self._offset.append(offset)

    def _add_attributes(self, row: int, args: dict[str, Any]) -> None:
        for key in ATTRIBUTES.intersection(args):
            value = args[key]
            if isinstance(value, str | int | float):
                self._rows_and_codes[key].extend((row, self._values[key][value]))

    def _metadata_from_children(self) -> dict[int, dict[str, Any]]:
        """Give the metadata in each child to the torch annotation that last began on its thread."""
        if not self._metadata_children or "user_annotation" not in self._values["cat"]:
            return {}
        rows, categories = np.array(self._rows_and_codes["cat"]).reshape(-1, 2).T
        rows = rows[categories == self._values["cat"]["user_annotation"]]
        rows = rows[np.argsort(np.array(self._start)[rows], kind="stable")]
        tracks, starts = np.array(self._track)[rows], np.array(self._start)[rows]

        annotations_by_track = {}
        metadata = {}
        for child in self._metadata_children:
            if child.track not in annotations_by_track:
                on_track = tracks == child.track
                annotations_by_track[child.track] = rows[on_track], starts[on_track]
            track_rows, track_starts = annotations_by_track[child.track]
            begun = np.searchsorted(track_starts, child.start, "right")
            if begun:
                row = int(track_rows[begun - 1])
                metadata[row] = _labels.parse_suffix(child.label)
                self._add_attributes(row, metadata[row])
        return metadata

    def _describe_track(self, pid: Any, tid: Any) -> Track:
        process = self._process_names.get(pid, str(pid))
        # Kineto calls a GPU "python". Give it, and its streams, the names that XLA would.
        if pid in self._gpu_numbers and "/device:" not in process:
            number = str(self._gpu_numbers[pid]).removesuffix(".0")
            return Track(f"/device:GPU:{number}", f"Stream #{tid}", tid)
        return Track(process, self._thread_names.get((pid, tid), str(tid)), tid)

    def to_columns(self, stream: Stream) -> Columns:
        """Return what the stream has given, with times counted from the first event."""
        from_children = self._metadata_from_children()
        attributes = {}
        for key, pairs in self._rows_and_codes.items():
            rows, codes = np.array(pairs[::2]), np.array(pairs[1::2])
            attributes[key] = Attribute(rows, codes, list(self._values[key]))
        start = np.array(self._start)
        first_us = int(start.min()) if len(start) else 0
        return Columns(
            names=list(self._names),
            tracks=[self._describe_track(pid, tid) for pid, tid in self._tracks],
            name=np.array(self._name, np.int32),
            track=np.array(self._track, np.int32),
            start=np.round(start - first_us, 6),  # to the picosecond, like an XSpace
            duration=np.array(self._duration),
            attributes=attributes,
            contents=_JsonContents(stream, self._offset, from_children),
            origin_ns=first_us * 1000 + _base_time_ns(stream.header),
            rank=_rank(stream.header),
            escaped=EXPORT_KEY not in stream.header,
        )


def read(text: str) -> Columns:
    """Return the events in a trace's JSON, or raise TraceError."""
    stream, collector = Stream(text), _Collector()
    for offset, event in stream:
        collector.add(offset, event)

    has_event_list = collector.entries or "traceEvents" in stream.header
    if not collector.spans and (collector.unreadable or not has_event_list):
        raise TraceError("it is JSON, but not a trace: it has no trace events")
    if stream.header.get(EXPORT_KEY, EXPORT_VERSION) != EXPORT_VERSION:
        raise TraceError("a newer trainrig-profiler exported it; upgrade this one to read it")

    columns = collector.to_columns(stream)
    _note_damage(columns, collector, stream)
    return columns


def _base_time_ns(header: dict[str, Any]) -> int:
    """Return the Unix time from which Kineto's timestamps count, or 0."""
    base = str(header.get("baseTimeNanoseconds", 0))
    return int(base) if base.isdecimal() else 0


def _rank(header: dict[str, Any]) -> int | None:
    match header:
        case {"distributedInfo": {"rank": int(rank)}}:
            return rank
        case _:
            return None


def _note_damage(columns: Columns, collector: _Collector, stream: Stream) -> None:
    """Record each sign that events are missing as a loss, and lesser doubts as warnings."""
    if _stops_at_xlas_cap(collector, stream.header):
        columns.losses.append(
            "it has 1,000,000 events, where XLA's trace.json.gz stops without a mark"
        )
    # The first two keys are Kineto's, and the last is that of an export.
    for key in ("WARNING", "ERROR", "losses"):
        messages = stream.header.get(key, [])
        if not isinstance(messages, list):
            messages = [messages]
        for message in map(str, messages):
            if key == "losses" or _LOSS.search(message):
                columns.losses.append(message)
            else:
                columns.warnings.append(message)
    if collector.unfinished:
        columns.losses.append(f"{collector.unfinished} spans begin and never end")
    if collector.unreadable:
        columns.warnings.append(
            f"{collector.unreadable} events with no valid phase or time were left out"
        )
    if stream.unclosed:
        columns.warnings.append("the event list has no closing bracket, so its end may be missing")


def _stops_at_xlas_cap(collector: _Collector, header: dict[str, Any]) -> bool:
    if EXPORT_KEY in header or "schemaVersion" in header:  # neither we nor Kineto have a cap
        return False
    # Either count may be the capped one, and XLA's closing {} can add one.
    return any(abs(count - _XLA_EVENT_CAP) <= 1 for count in (collector.spans, collector.entries))
