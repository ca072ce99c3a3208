"""Join the XSpaces of several frameworks into one, on one clock and with one line per thread."""

import re
import socket
from typing import Any

from .. import _labels
from .._files import MAX_BYTES, TraceError
from .._model.columns import HOST
from . import schema
from .planes import ENVIRONMENT, START_TIME, PlaneReader, PlaneWriter, start_time_ns
from .schema import text

_THREAD_MARK = re.compile(re.escape(_labels.THREAD) + r" (\d+)")
_PS_PER_NS = 1000


def merge(serialised: list[bytes], annotations: set[str]) -> bytes:
    """Return one XSpace. Events named in `annotations` are declared to be the user's own."""
    if sum(map(len, serialised)) > MAX_BYTES:
        raise TraceError("the trace is past protobuf's limit of 2 GB; record fewer steps")
    spaces = list(map(schema.Space.FromString, serialised))
    origin_ns = min(map(start_time_ns, spaces))
    for space in spaces:
        _count_from(space, origin_ns)
        for plane in space.planes:
            if text(plane.name) == HOST and len(spaces) > 1:
                _use_thread_ids(PlaneReader(plane))

    merged, *others = spaces
    for space in others:
        _absorb_space(merged, space)
    _set_start_time(merged, origin_ns)

    host = PlaneWriter(merged, HOST)
    for name in sorted(annotations):
        host.add_stats(host.event_type(name).stats, {"declared": 1})
    merged.hostnames[:] = merged.hostnames[:1] or [socket.gethostname().encode()]
    data: bytes = merged.SerializeToString()
    return data


def _count_from(space: Any, origin_ns: int) -> None:
    """Make the lines' timestamps count from this Unix time, and not from the space's own start."""
    shift_ns = start_time_ns(space) - origin_ns
    for plane in space.planes:
        for line in plane.lines:
            line.timestamp_ns += shift_ns


def _set_start_time(space: Any, origin_ns: int) -> None:
    environment = PlaneWriter(space, ENVIRONMENT)
    for stat in environment.plane.stats:
        if stat.metadata_id == environment.stat_id(START_TIME):
            stat.ClearField("int")
            stat.uint = origin_ns  # the field in which XLA keeps it


def _use_thread_ids(reader: PlaneReader) -> None:
    """Give each line with a thread mark the id of that thread, and take the mark out.

    Each framework numbers threads in its own way, so a recording leaves the same mark in them all.
    """
    thread_by_type = {}
    for type_id, event_type in reader.event_types.items():
        if found := _THREAD_MARK.fullmatch(text(event_type.name)):
            thread_by_type[type_id] = int(found[1])
    for line in reader.plane.lines:
        for index in reversed(range(len(line.events))):
            type_id = schema.Event.FromString(line.events[index]).metadata_id
            if type_id in thread_by_type:
                line.id = thread_by_type[type_id]
                del line.events[index]


def _absorb_space(merged: Any, space: Any) -> None:
    merged.errors.extend(space.errors)
    merged.warnings.extend(space.warnings)
    for plane in space.planes:
        if text(plane.name) != ENVIRONMENT:
            _absorb_plane(PlaneWriter(merged, text(plane.name)), PlaneReader(plane))


def _absorb_plane(writer: PlaneWriter, reader: PlaneReader) -> None:
    """Copy a plane into another. Ids differ between the two, so everything goes by its name."""
    names = {}
    for type_id, event_type in reader.event_types.items():
        names[type_id] = text(event_type.name)
        copy = writer.event_type(names[type_id])
        if event_type.display_name:
            copy.display_name = event_type.display_name
        if not copy.stats:
            writer.add_stats(copy.stats, reader.stats(event_type.stats))
    if not writer.plane.stats:
        writer.plane.id = reader.plane.id
        writer.add_stats(writer.plane.stats, reader.stats(reader.plane.stats))

    lines = {line.id: line for line in writer.plane.lines}
    for source in reader.plane.lines:
        line = lines.get(source.id) or writer.plane.lines.add(id=source.id, name=source.name)
        had_events = len(line.events) > 0
        if not had_events or source.timestamp_ns < line.timestamp_ns:
            _move_start(line, source.timestamp_ns)

        shift_ps = (source.timestamp_ns - line.timestamp_ns) * _PS_PER_NS
        for event in map(schema.Event.FromString, source.events):
            name, stats = names.get(event.metadata_id, ""), reader.stats(event.stats)
            offset_ps = event.offset_ps + shift_ps
            line.events.append(writer.event(name, offset_ps, event.duration_ps, stats))
        if had_events:
            line.events[:] = sorted(line.events, key=_outer_first)
            line.ClearField("duration_ps")


def _move_start(line: Any, timestamp_ns: int) -> None:
    """Change the time that a line's offsets count from, and leave its events where they are."""
    shift_ps = (line.timestamp_ns - timestamp_ns) * _PS_PER_NS
    line.timestamp_ns = timestamp_ns
    for index, data in enumerate(line.events):
        event = schema.Event.FromString(data)
        event.offset_ps += shift_ps
        line.events[index] = event.SerializeToString()


def _outer_first(data: bytes) -> tuple[int, int]:
    event = schema.Event.FromString(data)
    return event.offset_ps, -event.duration_ps
