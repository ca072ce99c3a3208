"""Join the XSpaces of several frameworks into one, on one clock and with one line per thread."""

import math
import re
import socket
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from .. import _labels
from .._files import MAX_BYTES, TraceError
from .._model.columns import HOST
from . import schema
from .planes import ENVIRONMENT, START_TIME, PlaneReader, PlaneWriter, find_plane, start_time_ns
from .schema import text
from .xplane_events import Chunk

_THREAD_MARK = re.compile(re.escape(_labels.THREAD) + r" (\d+)")
_PS_PER_NS = 1000


def merge(
    serialised: list[bytes],
    annotations: set[str],
    *,
    notes: Iterable[str] = (),
    facts: Mapping[str, object] | None = None,
    without_last: str | None = None,
) -> bytes:
    """Return one XSpace. Events named in `annotations` are declared to be the user's own.

    `notes` become its warnings, and `facts` the stats of the whole run. `without_last` names an
    annotation whose latest span is left out.
    """
    if sum(map(len, serialised)) > MAX_BYTES:
        raise TraceError("the trace is past protobuf's limit of 2 GB; record fewer steps")
    # The others are copied into the first one event by event, so that should be the largest.
    spaces = list(map(schema.Space.FromString, sorted(serialised, key=len, reverse=True)))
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
    facts = dict(facts or {})
    if any(text(plane.name).startswith("/device:") and plane.lines for plane in merged.planes):
        facts.pop("hardware", None)  # the devices' planes say what did the work
    _add_facts(merged, facts)

    host = PlaneWriter(merged, HOST)
    reader = PlaneReader(host.plane)
    for event_type in reader.event_types.values():
        if text(event_type.name) in annotations:
            host.add_stats(event_type.stats, {"declared": 1})
    if without_last is not None:
        _remove_last(reader, without_last)
    merged.warnings.extend(map(schema.encode, notes))
    merged.hostnames[:] = merged.hostnames[:1] or [socket.gethostname().encode()]
    data: bytes = merged.SerializeToString()
    return data


def new_event_type(writer: PlaneWriter, name: str) -> Any:
    """Add an event type, even if the plane has one of that name: their stats may differ."""
    event_type = writer.event_type(f"\0{len(writer.plane.event_metadata)}")
    event_type.name = schema.encode(name)
    return event_type


def _add_facts(space: Any, facts: Mapping[str, object]) -> None:
    """Add to the facts about the whole run. What a framework has stated holds."""
    environment = PlaneWriter(space, ENVIRONMENT)
    stats = environment.plane.stats
    stated = PlaneReader(environment.plane).stats(stats)
    environment.add_stats(stats, {key: facts[key] for key in facts if key not in stated})


def _columns(line: Any) -> Chunk:
    return Chunk(line.events[:], stat_zero_exists=False)


def _events_of_types(plane: Any, type_ids: list[int]) -> Iterator[tuple[Any, int, int]]:
    """Yield the line, the index and the type of each such event. Each line's come last first."""
    for line in plane.lines:
        if type_ids and line.events:
            types = _columns(line).type_id
            for index in np.flatnonzero(np.isin(types, type_ids))[::-1].tolist():
                yield line, index, int(types[index])


def _remove_last(reader: PlaneReader, name: str) -> None:
    type_ids = [key for key, kind in reader.event_types.items() if text(kind.name) == name]
    latest_ps, latest = -math.inf, None
    for line, index, _ in _events_of_types(reader.plane, type_ids):
        event = schema.Event.FromString(line.events[index])
        start_ps = line.timestamp_ns * _PS_PER_NS + event.offset_ps
        if start_ps > latest_ps:
            latest_ps, latest = start_ps, (line, index)
    if latest is not None:
        line, index = latest
        del line.events[index]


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
    for line, index, type_id in _events_of_types(reader.plane, list(thread_by_type)):
        line.id = thread_by_type[type_id]
        del line.events[index]


def _absorb_space(merged: Any, space: Any) -> None:
    merged.errors.extend(space.errors)
    merged.warnings.extend(space.warnings)
    for plane in space.planes:
        name, reader = text(plane.name), PlaneReader(plane)
        if name == ENVIRONMENT:
            _add_facts(merged, reader.stats(plane.stats))
        elif find_plane(merged, name) is None:
            merged.planes.append(plane)
        else:
            _absorb_plane(PlaneWriter(merged, name), reader)


def _absorb_plane(writer: PlaneWriter, reader: PlaneReader) -> None:
    """Copy a plane into another, with that one's ids for event types and for the names of stats."""
    type_ids = {}
    for type_id, event_type in reader.event_types.items():
        copy = new_event_type(writer, text(event_type.name))
        if event_type.display_name:
            copy.display_name = event_type.display_name
        writer.add_stats(copy.stats, reader.stats(event_type.stats))
        type_ids[type_id] = copy.id
    if not writer.plane.stats:
        writer.add_stats(writer.plane.stats, reader.stats(reader.plane.stats))

    lines = {line.id: line for line in writer.plane.lines}
    for source in reader.plane.lines:
        line = lines.get(source.id) or writer.plane.lines.add(id=source.id, name=source.name)
        had_events = len(line.events) > 0
        if not had_events:
            line.timestamp_ns = source.timestamp_ns

        shift_ps = (source.timestamp_ns - line.timestamp_ns) * _PS_PER_NS
        for event in map(schema.Event.FromString, source.events):
            stats = reader.stats(event.stats)
            del event.stats[:]
            writer.add_stats(event.stats, stats)
            event.metadata_id = type_ids.get(event.metadata_id, 0)
            event.offset_ps += shift_ps
            line.events.append(event.SerializeToString())
        if had_events:
            _sort(line)


def _sort(line: Any) -> None:
    """Put a line's events in order of start, each before those inside it."""
    columns, events = _columns(line), line.events[:]
    order = np.lexsort((-columns.duration_ps, columns.offset_ps))
    line.events[:] = list(map(events.__getitem__, order.tolist()))
    line.ClearField("duration_ps")
    if (earliest_ps := int(columns.offset_ps.min())) < 0:
        _move_start(line, line.timestamp_ns + earliest_ps // _PS_PER_NS)


def _move_start(line: Any, timestamp_ns: int) -> None:
    """Change the time that a line's offsets count from, and leave its events where they are."""
    shift_ps = (line.timestamp_ns - timestamp_ns) * _PS_PER_NS
    line.timestamp_ns = timestamp_ns
    for index, data in enumerate(line.events):
        event = schema.Event.FromString(data)
        event.offset_ps += shift_ps
        line.events[index] = event.SerializeToString()
