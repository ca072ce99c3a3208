"""Write traces as the JSON that Perfetto and chrome://tracing open."""

import contextlib
import gzip
import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._files import replacing
from .._model.table import EventTable
from .chrome import EXPORT_KEY, EXPORT_VERSION
from .trace import Trace, labels, table_of

_Event = dict[str, Any]

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_EVENTS_PER_WRITE = 10_000
_GZIP_LEVEL = 3  # the default takes far longer, for little gain
_JAVASCRIPT_INTEGER_LIMIT = 2**53


def export(traces: list[Trace], path: Path) -> None:
    """Write every event, gzipped if the name ends in `.gz`."""
    losses = []
    for trace in traces:
        losses += table_of(trace).columns.losses
    other_keys = _encode({"baseTimeNanoseconds": _origin_ns(traces), "losses": losses})

    with contextlib.ExitStack() as stack:
        file: Any = stack.enter_context(replacing(path))
        if path.suffix == ".gz":
            file = stack.enter_context(gzip.GzipFile("", "wb", _GZIP_LEVEL, file))
        # The JSON is written in pieces, since all of it might not fit in memory.
        file.write(f'{{"{EXPORT_KEY}":{EXPORT_VERSION},"traceEvents":['.encode())
        lines, separator = map(_encode, events(traces)), "\n"
        while piece := ",\n".join(itertools.islice(lines, _EVENTS_PER_WRITE)):
            file.write((separator + piece).encode())
            separator = ",\n"
        file.write(f"\n],{other_keys.removeprefix('{')}\n".encode())


def _origin_ns(traces: list[Trace]) -> int:
    return min(trace.origin_ns for trace in traces)


def events(traces: list[Trace]) -> Iterator[_Event]:
    """Yield the traces' spans on one clock, each after the events that name its track."""
    origin_ns = _origin_ns(traces)
    pids: dict[str, int] = {}
    tids: dict[tuple[int, int, int], int] = {}  # by pid, the track's first row, and lane
    for label, trace in zip(labels(traces), traces, strict=True):
        table = table_of(trace)
        shift_us = (trace.origin_ns - origin_ns) / 1000
        for rows in _rows_of_each_track(table):
            track = table.track_of(rows.start)
            process = f"{label} {track.process}" if len(traces) > 1 else track.process
            if process not in pids:
                pids[process] = len(pids) + 1
                yield _naming("process_name", process, pid=pids[process])
            pid = pids[process]

            lanes = _Lanes()
            for row in rows:
                start_ns, end_ns = _ends_ns(table, row, shift_us)
                thread = pid, rows.start, lanes.place(start_ns, end_ns)
                if thread not in tids:
                    tids[thread] = len(tids) + 1
                    yield _naming("thread_name", track.thread, pid=pid, tid=tids[thread])
                yield _span(table, row, start_ns, end_ns, pid=pid, tid=tids[thread])


def _rows_of_each_track(table: EventTable) -> Iterator[range]:
    edges = np.flatnonzero(np.diff(table.track, prepend=-1, append=-1)).tolist()
    return itertools.starmap(range, itertools.pairwise(edges))


def _ends_ns(table: EventTable, row: int, shift_us: float) -> tuple[int, int]:
    """Return an event's start and end in whole nanoseconds.

    Perfetto rounds a start and a duration each on its own, which can make two spans that touch
    overlap. So both ends are rounded here.
    """
    start_us = float(table.start[row]) + shift_us
    end_us = start_us + table.recorded_duration(row)
    return round(start_us * 1000), round(end_us * 1000)


class _Lanes:
    """Splits a track into lanes, within each of which the spans nest.

    Perfetto drops a span that overlaps another without nesting, as asyncio's tasks do. Of spans
    from 0 to 10 and from 5 to 15, the second goes to a new lane.
    """

    def __init__(self) -> None:
        self._open_ends: list[list[int]] = []  # for each lane, a stack of its open spans' ends

    def place(self, start: int, end: int) -> int:
        """Return the first lane that a span fits in. Spans must come in order of start."""
        for lane, open_ends in enumerate(self._open_ends):
            while open_ends and open_ends[-1] <= start:
                open_ends.pop()
            if not open_ends or end <= open_ends[-1]:
                open_ends.append(end)
                return lane
        self._open_ends.append([end])
        return len(self._open_ends) - 1


def _naming(what: str, name: str, **ids: int) -> _Event:
    return {"ph": "M", "name": what, **ids, "args": {"name": name}}


def _span(table: EventTable, row: int, start_ns: int, end_ns: int, *, pid: int, tid: int) -> _Event:
    event: _Event = {"ph": "X", "name": table.name_of(row)}
    args = _plain(table.metadata(row))
    if isinstance(args.get("cat"), str):
        event["cat"] = args.pop("cat")
    event.update(pid=pid, tid=tid, ts=start_ns / 1000, dur=(end_ns - start_ns) / 1000, args=args)
    return event


def _plain(value: Any) -> Any:
    """Spell out what JSON, or JavaScript's numbers, cannot hold."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, int) and abs(value) >= _JAVASCRIPT_INTEGER_LIMIT:
        return str(value)
    if isinstance(value, bytes):
        return f"({len(value)} bytes)"
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value
