"""Join the XSpaces of several frameworks into one, on one clock and with one line per thread."""

import re
import socket
from typing import Any

from . import _labels, _schema
from ._files import MAX_BYTES, TraceError
from ._planes import (
    ENVIRONMENT,
    HOST,
    START_TIME,
    PlaneReader,
    PlaneWriter,
    start_time_ns,
)
from ._schema import text

_THREAD_MARK = re.compile(re.escape(_labels.THREAD) + r" (\d+)")


def merge(serialised: list[bytes], annotations: set[str]) -> bytes:
    """Return one XSpace. Events named in `annotations` are marked as the user's own."""
    if sum(map(len, serialised)) > MAX_BYTES:
        raise TraceError("the trace is past protobuf's limit of 2 GB; record fewer steps")
    spaces = [_schema.Space.FromString(data) for data in serialised]
    starts = [start_time_ns(space) for space in spaces]
    origin = min(starts)
    for space, start in zip(spaces, starts, strict=True):
        for plane in space.planes:
            for line in plane.lines:
                line.timestamp_ns += start - origin
            if text(plane.name) == HOST and len(spaces) > 1:
                _use_thread_ids(PlaneReader(plane))
    merged, *others = spaces
    for space in others:
        merged.errors.extend(space.errors)
        merged.warnings.extend(space.warnings)
        for plane in space.planes:
            if text(plane.name) != ENVIRONMENT:
                _absorb(PlaneWriter(merged, text(plane.name)), PlaneReader(plane))
    environment = PlaneWriter(merged, ENVIRONMENT)
    for stat in environment.plane.stats:
        if stat.metadata_id == environment.stat_id(START_TIME):
            stat.ClearField("int")
            stat.uint = origin
    host = PlaneWriter(merged, HOST)
    for name in sorted(annotations):
        host.add_stats(host.event_type(name).stats, {"declared": 1})
    merged.hostnames[:] = merged.hostnames[:1] or [socket.gethostname().encode()]
    data: bytes = merged.SerializeToString()
    return data


def _use_thread_ids(reader: PlaneReader) -> None:
    """Give each line with a thread mark the id of that thread, and take the mark out."""
    marks = {
        key: int(found[1])
        for key, kind in reader.event_types.items()
        if (found := _THREAD_MARK.fullmatch(text(kind.name)))
    }
    for line in reader.plane.lines:
        types = [_schema.Event.FromString(event).metadata_id for event in line.events]
        for index in reversed([i for i, key in enumerate(types) if key in marks]):
            line.id = marks[types[index]]
            del line.events[index]


def _absorb(writer: PlaneWriter, reader: PlaneReader) -> None:
    names = {key: text(kind.name) for key, kind in reader.event_types.items()}
    for key, kind in reader.event_types.items():
        copy = writer.event_type(names[key])
        if kind.display_name:
            copy.display_name = kind.display_name
        if not copy.stats:
            writer.add_stats(copy.stats, reader.stats(kind.stats))
    if not writer.plane.stats:
        writer.plane.id = reader.plane.id
        writer.add_stats(writer.plane.stats, reader.stats(reader.plane.stats))
    lines = {line.id: line for line in writer.plane.lines}
    for source in reader.plane.lines:
        line = lines.get(source.id) or writer.plane.lines.add(id=source.id, name=source.name)
        shared = len(line.events) > 0
        _rebase(
            line, min(line.timestamp_ns, source.timestamp_ns) if shared else source.timestamp_ns
        )
        shift_ps = (source.timestamp_ns - line.timestamp_ns) * 1000
        for event in map(_schema.Event.FromString, source.events):
            name, stats = names.get(event.metadata_id, ""), reader.stats(event.stats)
            line.events.append(
                writer.event(name, event.offset_ps + shift_ps, event.duration_ps, stats)
            )
        if shared:
            line.events[:] = sorted(line.events, key=_outer_first)
            line.ClearField("duration_ps")


def _rebase(line: Any, timestamp_ns: int) -> None:
    shift_ps = (line.timestamp_ns - timestamp_ns) * 1000
    line.timestamp_ns = timestamp_ns
    for index, data in enumerate(line.events if shift_ps else ()):
        event = _schema.Event.FromString(data)
        event.offset_ps += shift_ps
        line.events[index] = event.SerializeToString()


def _outer_first(data: bytes) -> tuple[int, int]:
    event = _schema.Event.FromString(data)
    return event.offset_ps, -event.duration_ps
