"""Rewrite torch's Kineto JSON as an XSpace."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from . import _chrome, _labels, _schema
from ._planes import ENVIRONMENT, HOST, START_TIME, PlaneWriter

_BOOKKEEPING = ("Ev Idx", "External id", "Record function id")


def from_kineto(data: bytes, recompiles: Iterable[tuple[int, dict[str, Any]]]) -> bytes:
    """Return a serialised XSpace, with a note for each (Unix time in ns, metadata) recompile."""
    raw = _chrome.read(_chrome.decode(data))
    space = _schema.Space(warnings=[warning.encode() for warning in raw.losses])
    environment = PlaneWriter(space, ENVIRONMENT)
    rank = {} if raw.rank is None else {"rank": raw.rank}
    environment.add_stats(environment.plane.stats, {START_TIME: raw.origin_ns, **rank})
    writers = {HOST: PlaneWriter(space, HOST)}
    lines: dict[int, Any] = {}
    for row in np.arange(len(raw.name))[raw.time_order()].tolist():
        track, metadata = raw.tracks[raw.track[row]], raw.metadata(row)
        if not isinstance(track.id, int):
            continue  # the profiler's own frame around the trace
        plane = track.process if track.process.startswith("/device:") else HOST
        if plane not in writers:
            writers[plane] = PlaneWriter(space, plane)
            writers[plane].plane.id = len(writers) - 1
        writer = writers[plane]
        if (line := lines.get(raw.track[row])) is None:
            line = writer.plane.lines.add(id=track.id, name=track.thread.encode("utf-8", "replace"))
            lines[raw.track[row]] = line
        for key in _BOOKKEEPING:
            metadata.pop(key, None)
        offset_ps, duration_ps = (round(x[row] * 1000) * 1000 for x in (raw.start, raw.duration))
        line.events.append(writer.event(raw.names[raw.name[row]], offset_ps, duration_ps, metadata))
    host = writers[HOST]
    notes = [
        host.event(_labels.RECOMPILE, (unix_ns - raw.origin_ns) * 1000, 0, metadata)
        for unix_ns, metadata in recompiles
    ]
    if notes:
        host.plane.lines.add(id=0, name=b"Dynamo", events=notes)
    result: bytes = space.SerializeToString()
    return result
