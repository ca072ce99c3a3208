"""Read an XSpace, the `.xplane.pb` of JAX and TensorFlow, into columns."""

import bisect
import collections
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from . import _schema
from ._files import TraceError
from ._planes import ENVIRONMENT, PROGRAMS, PlaneReader, start_time_ns
from ._raw import ATTRIBUTES, Array, Attribute, Codes, Raw, Track
from ._schema import text

_CHUNK = 1 << 15
_MARK = -(2**62) - 12345
# A field that is zero is left out of the file, so each event is followed by this one, which
# marks in every column where the event ended.
_DIVIDER = _schema.Event(
    metadata_id=_MARK, offset_ps=_MARK, duration_ps=_MARK, stats=[{"metadata_id": _MARK}]
).SerializeToString()
_LOSS = re.compile(r"drop|overflow|truncat|exceed|too many", re.I)


def _array(repeated: Any) -> Array:
    if hasattr(repeated, "__array__"):  # protobuf 7 copies without making Python integers
        return np.asarray(repeated, np.int64)
    return np.fromiter(repeated, np.int64, len(repeated))


def _column(repeated: Any) -> Array:
    values = _array(repeated)
    before = np.concatenate([[_MARK], values])[np.flatnonzero(values == _MARK)]
    return np.where(before == _MARK, 0, before)


class _Reader:
    def __init__(self) -> None:
        self.names: Codes[str] = Codes()
        self.tracks: list[Track] = []
        self.count = 0
        self.wanted: list[tuple[int, str]] = []
        self.columns = [(np.zeros(0, np.int32), np.zeros(0, np.int32), np.zeros(0), np.zeros(0))]
        self.values: dict[str, Codes[Any]] = collections.defaultdict(Codes)
        self.found: dict[str, list[tuple[Array, Array]]] = collections.defaultdict(list)
        self.first_rows: list[int] = []
        self.lines: list[tuple[PlaneReader, Any]] = []

    def add_plane(self, plane: PlaneReader, origin_ns: int) -> None:
        self.wanted = [item for item in plane.stat_names.items() if item[1] in ATTRIBUTES]
        keys = np.array(sorted(plane.event_types), np.int64)
        types = [plane.event_types[key] for key in keys.tolist()]
        # The last entry of each table stands for an event whose type the plane does not declare.
        names = np.array([*(self.names[text(t.name)] for t in types), self.names[""]], np.int32)
        shared: dict[str, Array] = collections.defaultdict(lambda: np.full(len(names), -1))
        for index, kind in enumerate(types):
            for stat in kind.stats:
                if (key := plane.stat_names.get(stat.metadata_id, "")) in ATTRIBUTES:
                    shared[key][index] = self.values[key][plane.value(stat)]
        for line in plane.plane.lines:
            self.tracks.append(Track(plane.name, text(line.name or line.display_name), line.id))
            self.first_rows.append(self.count)
            self.lines.append((plane, line))
            for first in range(0, len(line.events), _CHUNK):
                data = _DIVIDER.join([*line.events[first : first + _CHUNK], b""])
                events = _schema.EventColumns.FromString(data)
                ids = _column(events.metadata_id)
                kinds = np.searchsorted(keys, ids)
                kinds[np.append(keys, _MARK)[kinds] != ids] = len(keys)
                for key, table in shared.items():
                    rows = np.flatnonzero(table[kinds] >= 0)
                    self.found[key].append((rows + self.count, table[kinds[rows]]))
                self._add_stats(plane, data, events.stats)
                start = _column(events.offset_ps) / 1e6 + (line.timestamp_ns - origin_ns) / 1e3
                track = np.full(len(ids), len(self.tracks) - 1, np.int32)
                self.columns.append((names[kinds], track, start, _column(events.duration_ps) / 1e6))
                self.count += len(ids)

    def _add_stats(self, plane: PlaneReader, data: bytes, stats: Any) -> None:
        ids = _array(_schema.StatColumns.FromString(data).stats.metadata_id)
        if len(ids) != len(stats):  # some stat has the id 0, which is left out
            ids = np.array([_schema.Stat.FromString(stat).metadata_id for stat in stats])
        ends = np.flatnonzero(ids == _MARK)
        for stat_id, key in self.wanted:
            if len(where := np.flatnonzero(ids == stat_id)):
                distinct: Codes[bytes] = Codes()
                picked = map(distinct.__getitem__, map(stats.__getitem__, where.tolist()))
                codes = np.fromiter(picked, np.int32, len(where))
                values = (plane.value(_schema.Stat.FromString(stat)) for stat in distinct)
                table = np.array([self.values[key][value] for value in values], np.int32)
                self.found[key].append((np.searchsorted(ends, where) + self.count, table[codes]))

    def attributes(self) -> Iterator[tuple[str, Attribute]]:
        for key, parts in self.found.items():
            rows, codes = (np.concatenate(p, dtype=np.int32) for p in zip(*parts, strict=True))
            yield key, Attribute(rows, codes, list(self.values[key]))


def read(data: bytes) -> Raw:
    """Raises protobuf's DecodeError for what is not an XSpace."""
    space = _schema.Space.FromString(data)
    if not any(plane.name for plane in space.planes):
        raise TraceError("it is not a trace: it holds no XSpace planes and is not JSON")
    planes = [PlaneReader(plane) for plane in space.planes]
    first_ns = min(
        (ln.timestamp_ns for p in space.planes for ln in p.lines if ln.events), default=0
    )
    reader = _Reader()
    for plane in planes:
        reader.add_plane(plane, first_ns)
    name, track, start, duration = map(np.concatenate, zip(*reader.columns, strict=True))
    first_rows, lines = reader.first_rows, reader.lines

    def metadata(row: int) -> dict[str, Any]:
        index = bisect.bisect_right(first_rows, row) - 1
        plane, line = lines[index]
        event = _schema.Event.FromString(line.events[row - first_rows[index]])
        kind = plane.event_types.get(event.metadata_id)
        return plane.stats([*(kind.stats if kind else ()), *event.stats])

    raw = Raw(
        names=list(reader.names),
        tracks=reader.tracks,
        name=name,
        track=track,
        start=start,
        duration=duration,
        attributes=dict(reader.attributes()),
        metadata=metadata,
        origin_ns=start_time_ns(space) + first_ns,
    )
    for message in map(text, [*space.errors, *space.warnings]):
        (raw.losses if _LOSS.search(message) else raw.warnings).append(message)
    for plane in planes:
        stats = plane.stats(plane.plane.stats)
        if dropped := stats.get("dropped_traces"):
            raw.losses.append(f"{plane.name} dropped {dropped} events")
        if plane.name == ENVIRONMENT and isinstance(stats.get("rank"), int):
            raw.rank = stats["rank"]
        for kind in plane.event_types.values() if plane.name == PROGRAMS else ():
            if isinstance(hlo := plane.stats(kind.stats).get("Hlo Proto"), bytes):
                raw.programs[text(kind.name)] = hlo
    if "Trace Buffers Dropped" in reader.names:
        raw.losses.append("the device dropped trace buffers")
    return raw
