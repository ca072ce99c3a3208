"""Read an XSpace, the `.xplane.pb` of JAX and TensorFlow, into columns."""

import bisect
import collections
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from . import _schema
from ._chunk import Chunk
from ._files import TraceError
from ._planes import ENVIRONMENT, HOST, PROGRAMS, PlaneReader, start_time_ns
from ._raw import ATTRIBUTES, Array, Attribute, Codes, Raw, Track
from ._schema import text

_CHUNK = 1 << 13
_LOSS = re.compile(r"drop|overflow|truncat|exceed|too many", re.I)
# On the host, these are the same for all events of one name and program.
_PER_PROGRAM = ("hlo_op", "hlo_module")


class _Reader:
    def __init__(self, total: int) -> None:
        self.names: Codes[str] = Codes()
        self.tracks: list[Track] = []
        self.count = 0
        self.name, self.track = np.zeros(total, np.int32), np.zeros(total, np.int32)
        self.start, self.duration = np.zeros(total), np.zeros(total)
        self.values: dict[str, Codes[Any]] = collections.defaultdict(Codes)
        self.found: dict[str, list[tuple[Array, Array]]] = collections.defaultdict(list)
        self.first_rows: list[int] = []
        self.lines: list[tuple[PlaneReader, Any]] = []

    def add_plane(self, plane: PlaneReader, origin_ns: int) -> None:
        keys = np.array(sorted(plane.event_types), np.int64)
        types = [plane.event_types[key] for key in keys.tolist()]
        # The last entry of each table stands for an event whose type the plane does not declare.
        names = np.array([*(self.names[text(t.name)] for t in types), self.names[""]], np.int32)
        shared: dict[str, Array] = collections.defaultdict(lambda: np.full(len(names), -1))
        for index, kind in enumerate(types):
            for stat in kind.stats:
                if (key := plane.stat_names.get(stat.metadata_id, "")) in ATTRIBUTES:
                    shared[key][index] = self.values[key][plane.value(stat)]
        wanted = [(key, stat_id) for stat_id, key in plane.stat_names.items() if key in ATTRIBUTES]
        wanted.sort(key=lambda item: item[0] in _PER_PROGRAM)
        taken = plane.event_types.keys() | plane.stat_names.keys()
        mark = next(number for number in itertools.count(127, 10) if number not in taken)
        decode = functools.cache(lambda stat: plane.value(_schema.Stat.FromString(stat)))
        for line in plane.plane.lines:
            self.tracks.append(Track(plane.name, text(line.name or line.display_name), line.id))
            self.first_rows.append(self.count)
            self.lines.append((plane, line))
            for first in range(0, len(line.events), _CHUNK):
                chunk = Chunk(line.events[first : first + _CHUNK], mark, 0 in plane.stat_names)
                kinds = np.searchsorted(keys, chunk.type_id)
                kinds[np.append(keys, mark)[kinds] != chunk.type_id] = len(keys)
                for key, table in shared.items():
                    rows = np.flatnonzero(table[kinds] >= 0)
                    self._note(key, rows, table[kinds[rows]])
                self._add_stats(chunk, wanted, decode, kinds if plane.name == HOST else None)
                span = slice(self.count, self.count + len(kinds))
                self.name[span], self.track[span] = names[kinds], len(self.tracks) - 1
                self.start[span] = chunk.offset_ps / 1e6 + (line.timestamp_ns - origin_ns) / 1e3
                self.duration[span] = np.maximum(chunk.duration_ps, 0) / 1e6
                self.count = span.stop

    def _note(self, key: str, rows: Array, codes: Array) -> None:
        self.found[key].append(((rows + self.count).astype(np.int32), codes.astype(np.int32)))

    def _add_stats(
        self,
        chunk: Chunk,
        wanted: list[tuple[str, int]],
        decode: Callable[[bytes], Any],
        kinds: Array | None,
    ) -> None:
        program = np.full(len(chunk.type_id), -1)
        for key, stat_id in wanted:
            if not len(where := np.flatnonzero(chunk.stat_ids == stat_id)):
                continue
            rows, spread = chunk.event_of_stat[where], np.arange(len(where))
            if kinds is not None and key in _PER_PROGRAM and (program[rows] >= 0).all():
                group = kinds[rows] << 32 | program[rows]
                _, firsts, spread = np.unique(group, return_index=True, return_inverse=True)
                where = where[firsts]
            codes, distinct = chunk.stats(where)
            codes = np.array([self.values[key][decode(stat)] for stat in distinct])[codes[spread]]
            self._note(key, rows, codes)
            if key == "program_id":
                program[rows] = codes

    def attributes(self) -> Iterator[tuple[str, Attribute]]:
        for key, parts in self.found.items():
            rows, codes = (np.concatenate(part) for part in zip(*parts, strict=True))
            yield key, Attribute(rows, codes, list(self.values[key]))


def read(space: Any) -> Raw:
    """Raises protobuf's DecodeError for a damaged event."""
    if not any(plane.name for plane in space.planes):
        raise TraceError("it is not a trace: it holds no XSpace planes and is not JSON")
    planes = [PlaneReader(plane) for plane in space.planes]
    first_ns = min(
        (ln.timestamp_ns for p in space.planes for ln in p.lines if ln.events), default=0
    )
    reader = _Reader(sum(len(line.events) for plane in space.planes for line in plane.lines))
    for plane in planes:
        reader.add_plane(plane, first_ns)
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
        name=reader.name,
        track=reader.track,
        start=reader.start,
        duration=reader.duration,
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
