"""`Trace` and `Event`: what users see of a loaded trace."""

import re
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._model.table import EventTable
from .parse import parse

# Metadata that the frameworks and this package add to an annotation.
_NOT_THE_USERS = ("_r", "cat", "declared", "External id", "Record function id", "Ev Idx")


class Event(NamedTuple):
    """One span of a trace.

    Attributes:
        name: The name of the op, call or annotation.
        start_us: Its start, in microseconds since the trace's `origin_ns`.
        duration_us: Its length, in microseconds.
        process: The host or device that it ran on, such as "/host:CPU".
        thread: The name of its thread or stream.
        metadata: What the annotation was given, or what the framework recorded with the event.
    """

    name: str
    start_us: float
    duration_us: float
    process: str
    thread: str
    metadata: dict[str, Any]


class Trace:
    """A trace, from `load` or from a `Recording`. `len(trace)` counts its events.

    A pickle of it holds the whole trace, unpacked, and needs no file.

    Attributes:
        path: Where it came from.
        origin_ns: The time from which its events count, in nanoseconds. It is Unix time if the
            file states one.
        warnings: Sentences about what could not be read, and what the recording did not see.
    """

    def __init__(self, table: EventTable, path: str) -> None:
        self.path = path
        self.origin_ns = table.columns.origin_ns
        self.warnings = table.columns.warnings
        _tables[self] = table

    def __len__(self) -> int:
        return len(table_of(self))

    def __repr__(self) -> str:
        return f"<Trace of {len(self):,} events from {self.path}>"

    def events(self, name: str | None = None) -> Iterator[Event]:
        """Yield the events as they were recorded, in order of start; or only those of one name."""
        table = table_of(self)
        rows = np.arange(len(table)) if name is None else table.rows_named(rf"{re.escape(name)}\Z")
        for row in table.by_start(rows).tolist():
            yield _event(table, row)

    # A pickle holds the file and not the table, whose columns a later release is free to change.

    def __getstate__(self) -> dict[str, Any]:
        return {"attributes": vars(self), "file": table_of(self).columns.contents.serialize()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_raw" in state:
            state = _upgraded(state)
        vars(self).update(state["attributes"])
        _tables[self] = parse(state["file"], self.path)


def _upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """Convert what cloudpickle stored of a trace in release 0.1.0, whose JSON is in a closure."""
    metadata = state["_raw"].metadata
    closure = dict(zip(metadata.__code__.co_freevars, metadata.__closure__, strict=True))
    attributes = {name: state[name] for name in ("path", "origin_ns", "warnings")}
    return {"attributes": attributes, "file": closure["stream"].cell_contents.text.encode()}


# The table that each trace wraps. It is kept here, and not in an attribute, so that the rest of
# the package can reach it while it stays out of the public class.
_tables: weakref.WeakKeyDictionary[Trace, EventTable] = weakref.WeakKeyDictionary()


def table_of(trace: Trace) -> EventTable:
    """Return the columns and queries behind a trace."""
    return _tables[trace]


def parse_trace(data: bytes, path: str) -> Trace:
    """Return the trace in some bytes. `path` is only what to call it."""
    return Trace(parse(data, path), path)


def _event(table: EventTable, row: int) -> Event:
    metadata = table.metadata(row, _NOT_THE_USERS if table.is_annotation_or_step(row) else ())
    track = table.track_of(row)
    return Event(
        name=table.name_of(row),
        start_us=float(table.start[row]),
        duration_us=table.recorded_duration(row),
        process=track.process,
        thread=track.thread,
        metadata=metadata,
    )


def labels(traces: list[Trace]) -> list[str]:
    """Name each trace by the first of its rank, file name and path that tells them all apart."""
    ranks = [table_of(trace).columns.rank for trace in traces]
    if None not in ranks and len(set(ranks)) == len(traces):
        return [f"rank {rank}" for rank in ranks]
    paths = [trace.path for trace in traces]
    file_names = [Path(path).name for path in paths]
    for names in (file_names, paths):
        if all(names) and len(set(names)) == len(traces):
            return names
    return [f"{path} ({index})" for index, path in enumerate(paths)]
