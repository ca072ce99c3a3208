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
from .._model import categories
from .._model.columns import ATTRIBUTES, NUMERIC_ATTRIBUTES, Attribute, Codes, Columns
from .._model.coverage import share_text
from .chrome_tracks import Tracks, device_categories, unknown_categories
from .json_stream import Stream

# The top-level key of a file that `export` wrote, and its value.
EXPORT_KEY = "trainrigExport"
EXPORT_VERSION = 1

_XLA_EVENT_CAP = 1_000_000
# Counters, flow arrows, objects and clock marks take no time, so nothing is lost with them.
_IGNORED_PHASES = set("CstfnNODRVvc()=")
_MOST_CATEGORIES_NAMED = 3
# An annotation's own metadata of this name, escaped so that it is not taken for its category.
_ESCAPED_CAT = "%63at"
_LOSS = re.compile("exceed|drop|stopped early", re.I)
_METADATA_CHILD = _labels.METADATA + "#"
# A larger time is damage, and would overflow once it was turned into nanoseconds.
_LONGEST_US = 1e18
_LATEST_US = 1e19


class _MetadataChild(NamedTuple):
    """The event in which an annotation left its metadata, as the first child of a torch span."""

    group: int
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
        self.never_begun = 0

        self._names: Codes[str] = Codes()
        self._tracks = Tracks()
        self._name, self._group = array.array("i"), array.array("i")
        self._start, self._duration = array.array("d"), array.array("d")
        self._offset = array.array("q")
        # For each attribute: its distinct values, and row, code, row, code, ... of its events.
        self._values: dict[str, Codes[Any]] = collections.defaultdict(Codes)
        self._rows_and_codes: dict[str, array.array[int]] = collections.defaultdict(
            lambda: array.array("i")
        )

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
                self._tracks.add_name(event)
            elif event and phase not in _IGNORED_PHASES:  # XLA ends its list with {}
                self.unreadable += 1
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
            self.unreadable += 1

    def _add_begin_or_end(self, offset: int, event: Any, phase: str) -> None:
        thread = event.get("pid"), event.get("tid")
        stack = self._begun[thread if phase.isupper() else _async_key(event)]
        if phase in "Bb":
            stack.append((offset, event))
        elif stack:
            begin_offset, begin = stack.pop()
            self._add_span(begin_offset, begin, float(event["ts"]) - float(begin["ts"]))
        else:
            self.never_begun += 1

    def _add_span(self, offset: int, event: Any, duration: float) -> None:
        name, start = str(event.get("name", "")), float(event["ts"])
        if not (0 <= duration < _LONGEST_US and abs(start) < _LATEST_US):
            raise ValueError
        args, category = _args(event), event.get("cat")
        if isinstance(category, str):
            args["cat"] = category
        else:
            category = None
        key = event.get("pid"), event.get("tid"), category
        group = self._tracks.groups.get(key)
        if group is None:
            group = self._tracks.add_group(key, args)
        if name.startswith(_METADATA_CHILD):
            self._metadata_children.append(_MetadataChild(group, start, name))
            return

        self._add_attributes(len(self._name), args)
        self._name.append(self._names[name])
        self._group.append(group)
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
        if not self._metadata_children:
            return {}
        keys = list(self._tracks.groups)
        groups, starts = np.array(self._group), np.array(self._start)
        rows = np.lexsort((starts, groups))
        first_rows = np.searchsorted(groups[rows], np.arange(len(keys) + 1))
        starts = starts[rows]

        metadata = {}
        for child in self._metadata_children:
            pid, tid, _ = keys[child.group]
            group = self._tracks.groups.get((pid, tid, "user_annotation"))
            if group is None:
                continue
            low, high = first_rows[group : group + 2]
            begun = np.searchsorted(starts[low:high], child.start, "right")
            if begun:
                row = int(rows[low + begun - 1])
                metadata[row] = _labels.parse_suffix(child.label)
                if "cat" in metadata[row]:
                    metadata[row][_ESCAPED_CAT] = metadata[row].pop("cat")
                self._add_attributes(row, metadata[row])
        return metadata

    def to_columns(self, stream: Stream) -> Columns:
        """Return what the stream has given, with times counted from the first event."""
        from_children = self._metadata_from_children()
        attributes = {}
        for key, pairs in self._rows_and_codes.items():
            rows, codes = np.array(pairs[::2]), np.array(pairs[1::2])
            values = list(self._values[key])
            if key in NUMERIC_ATTRIBUTES:  # some writers put every argument in quotes
                values = list(map(_labels.as_number, values))
            attributes[key] = Attribute(rows, codes, values)
        tracks, track_by_group = self._tracks.resolve(device_categories(attributes, self.spans))
        start = np.array(self._start)
        first_us = int(start.min()) if len(start) else 0
        return Columns(
            names=list(self._names),
            tracks=tracks,
            name=np.array(self._name, np.int32),
            track=track_by_group[np.array(self._group, np.int32)],
            start=np.round(start - first_us, 6),  # to the picosecond, like an XSpace
            duration=np.array(self._duration),
            attributes=attributes,
            contents=_JsonContents(stream, self._offset, from_children),
            origin_ns=first_us * 1000 + _base_time_ns(stream.header),
            rank=_distributed_info(stream.header, "rank"),
            world_size=_distributed_info(stream.header, "world_size"),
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
    if _labels.as_number(stream.header.get(EXPORT_KEY, EXPORT_VERSION)) != EXPORT_VERSION:
        raise TraceError("a newer trainrig-profiler exported it; upgrade this one to read it")

    columns = collector.to_columns(stream)
    _add_hardware(columns, stream.header)
    _note_losses(columns, collector, stream.header)
    _note_unread(columns, collector, stream)
    _note_unknown_categories(columns)
    return columns


def _async_key(event: Any) -> tuple[Any, ...]:
    """Return what the two ends of a span share. A local "id2" holds within one process only."""
    scope = event.get("cat"), event.get("scope"), event.get("name")
    match event:
        case {"id2": {"local": local}}:
            return *scope, event.get("pid"), local
        case {"id2": {"global": shared}}:
            return *scope, shared
        case _:
            return *scope, event.get("id")


def _base_time_ns(header: dict[str, Any]) -> int:
    """Return the Unix time from which Kineto's timestamps count, or 0."""
    base = str(header.get("baseTimeNanoseconds", 0))
    return int(base) if base.isdecimal() else 0


def _distributed_info(header: dict[str, Any], key: str) -> int | None:
    info = header.get("distributedInfo")
    value = _labels.as_number(info.get(key)) if isinstance(info, dict) else None
    return value if isinstance(value, int) else None


def _add_hardware(columns: Columns, header: dict[str, Any]) -> None:
    """Kineto lists the machine's accelerators, whether or not the program used one."""
    listed = header.get("deviceProperties")
    if not isinstance(listed, list):
        return
    names = {str(entry["name"]) for entry in listed if isinstance(entry, dict) and "name" in entry}
    seen = columns.attributes["cat"].values if "cat" in columns.attributes else []
    was_traced = any(map(categories.is_runtime_call, seen))
    if was_traced or any(track.accelerator for track in columns.tracks):
        columns.hardware = sorted(names)
    elif names:
        columns.warnings.append(
            f"the machine has an accelerator ({min(names)}) that left no events; if the model ran "
            "there, these times are only those of launching, so record the device's activity too"
        )


def _note_losses(columns: Columns, collector: _Collector, header: dict[str, Any]) -> None:
    """Record each sign that the profiler dropped events."""
    if _stops_at_xlas_cap(collector, header):
        columns.losses.append(
            "it has 1,000,000 events, where XLA's trace.json.gz stops without a mark"
        )
    # The first two keys are Kineto's, and the last is that of an export.
    for key in ("WARNING", "ERROR", "losses"):
        messages = header.get(key, [])
        if not isinstance(messages, list):
            messages = [messages]
        for message in map(str, messages):
            if key == "losses" or _LOSS.search(message):
                columns.losses.append(message)
            else:
                columns.warnings.append(message)
    if collector.unfinished:
        columns.losses.append(f"{collector.unfinished} spans begin and never end")


def _note_unread(columns: Columns, collector: _Collector, stream: Stream) -> None:
    """Say what part of the file gave no events."""
    for count, what in (
        (collector.unreadable, "events with no valid phase or time"),
        (collector.never_begun, "ends of spans that never begin"),
    ):
        if count:
            share = share_text(count, collector.entries)
            columns.warnings.append(f"{count} {what} were left out, {share} of all entries")
    if stream.unclosed:
        columns.warnings.append("the event list has no closing bracket, so its end may be missing")
    length = len(stream.text)
    if stream.trailing:
        columns.warnings.append(
            f"{share_text(stream.trailing, length)} of the file follows the end of its JSON, and "
            "was not read; keep each trace in a file of its own"
        )
    # A crash or a failed copy leaves these. Between two quotes, they would pass for a long name.
    if "\0" in stream.text:
        share = share_text(stream.text.count("\0"), length)
        columns.warnings.append(
            f"{share} of the file is zero bytes, so the events there are lost; copy it again"
        )


def _note_unknown_categories(columns: Columns) -> None:
    unknown = unknown_categories(columns.attributes)
    if not unknown:
        return
    of_devices = device_categories(columns.attributes, len(columns.name))
    for names, reading in (
        ([name for name in unknown if name in of_devices], "a device's work, by their launches"),
        ([name for name in unknown if name not in of_devices], "the host's"),
    ):
        if count := sum(unknown[name] for name in names):
            listed = ", ".join(f"`{name}`" for name in names[:_MOST_CATEGORIES_NAMED])
            columns.warnings.append(
                f"{count:,} events ({share_text(count, len(columns.name))}) are of a category that "
                f"is not known ({listed}), and were read as {reading}"
            )


def _stops_at_xlas_cap(collector: _Collector, header: dict[str, Any]) -> bool:
    if EXPORT_KEY in header or "schemaVersion" in header:  # neither we nor Kineto have a cap
        return False
    # Either count may be the capped one, and XLA's closing {} can add one.
    return any(abs(count - _XLA_EVENT_CAP) <= 1 for count in (collector.spans, collector.entries))
