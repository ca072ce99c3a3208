"""Rewrite torch's Kineto JSON as an XSpace, to be merged with JAX's and TensorFlow's."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from .. import _labels
from .._model.columns import HOST, Columns, Track
from . import chrome, json_stream, schema
from .planes import ENVIRONMENT, START_TIME, PlaneWriter

# Kineto puts these on every event, and nothing reads them.
_BOOKKEEPING = ("Ev Idx", "External id", "Record function id")


def from_kineto(data: bytes, recompiles: Iterable[tuple[int, dict[str, Any]]]) -> bytes:
    """Return a serialised XSpace, with a note for each (Unix time in ns, metadata) recompile."""
    columns = chrome.read(json_stream.decode(data))
    space = schema.Space(warnings=list(map(schema.encode, columns.losses)))

    facts = {START_TIME: columns.origin_ns}
    if columns.rank is not None:
        facts["rank"] = columns.rank
    environment = PlaneWriter(space, ENVIRONMENT)
    environment.add_stats(environment.plane.stats, facts)

    host = PlaneWriter(space, HOST)
    _add_events(space, host, columns)

    notes = []
    for unix_ns, metadata in recompiles:
        offset_ps = (unix_ns - columns.origin_ns) * 1000
        notes.append(host.event(_labels.RECOMPILE, offset_ps, 0, metadata))
    if notes:
        host.plane.lines.add(id=0, name=schema.encode(_labels.DYNAMO_LINE), events=notes)
    result: bytes = space.SerializeToString()
    return result


def _add_events(space: Any, host: PlaneWriter, columns: Columns) -> None:
    """Write each track as a line, on the host's plane or on its GPU's."""
    writers = {HOST: host}
    lines: dict[int, Any] = {}  # by track
    for index in np.arange(len(columns.name))[columns.time_order()].tolist():
        code = columns.track[index]
        track = columns.tracks[code]
        if not isinstance(track.id, int):
            continue  # the profiler's own frame around the trace

        plane = _plane_of(track)
        if plane not in writers:
            writers[plane] = PlaneWriter(space, plane)
            writers[plane].plane.id = len(writers) - 1
        writer = writers[plane]
        if code not in lines:
            lines[code] = writer.plane.lines.add(id=track.id, name=schema.encode(track.thread))

        metadata = columns.contents.metadata(index)
        for key in _BOOKKEEPING:
            metadata.pop(key, None)
        name = columns.names[columns.name[index]]
        offset_ps = _picoseconds(columns.start[index])
        duration_ps = _picoseconds(columns.duration[index])
        lines[code].events.append(writer.event(name, offset_ps, duration_ps, metadata))


def _plane_of(track: Track) -> str:
    return track.process if track.process.startswith("/device:") else HOST


def _picoseconds(us: float) -> int:
    """Kineto measures whole nanoseconds, so any further digits are rounding error."""
    return round(us * 1000) * 1000
