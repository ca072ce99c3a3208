"""Read an XSpace, the `.xplane.pb` of JAX and TensorFlow, into columns."""

import bisect
import collections
import functools
import itertools
import re
from collections.abc import Iterator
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


class _Columns:
    """The events of all planes, which are filled in chunk by chunk."""

    def __init__(self, total: int) -> None:
        self.names: Codes[str] = Codes()
        self.name, self.track = np.empty(total, np.int32), np.empty(total, np.int32)
        self.start, self.duration = np.empty(total), np.empty(total)
        self.count = 0
        self.values: dict[str, Codes[Any]] = collections.defaultdict(Codes)
        self._found: dict[str, list[tuple[Array, Array]]] = collections.defaultdict(list)

    def note(self, key: str, rows: Array, codes: Array) -> None:
        """Give an attribute to some rows of the chunk that comes next."""
        self._found[key].append((rows.astype(np.int32) + self.count, codes.astype(np.int32)))

    def add(self, chunk: Chunk, names: Array, track: int, base_us: float) -> None:
        span = slice(self.count, self.count + len(names))
        self.name[span], self.track[span] = names, track
        self.start[span] = chunk.offset_ps / 1e6 + base_us
        self.duration[span] = np.maximum(chunk.duration_ps, 0) / 1e6
        self.count = span.stop

    def attributes(self) -> Iterator[tuple[str, Attribute]]:
        for key in list(self._found):
            rows, codes = map(np.concatenate, zip(*self._found.pop(key), strict=True))
            yield key, Attribute(rows, codes, list(self.values[key]))


class _PlaneDecoder:
    """Adds a plane's events to the columns.

    Its tables have an entry for each event type, and a last one for types that are not declared.
    """

    def __init__(self, plane: PlaneReader, columns: _Columns) -> None:
        self._plane, self._columns = plane, columns
        ids = sorted(plane.event_types)
        types = [plane.event_types[key] for key in ids]
        self._type_ids = np.array([*ids, 0], np.int64)
        names = [*(text(kind.name) for kind in types), ""]
        self._names = np.array([columns.names[name] for name in names], np.int32)
        self._of_type: dict[str, Array] = collections.defaultdict(lambda: np.full(len(names), -1))
        for index, kind in enumerate(types):
            for stat in kind.stats:
                if (key := plane.stat_names.get(stat.metadata_id, "")) in ATTRIBUTES:
                    self._of_type[key][index] = columns.values[key][plane.value(stat)]
        # For each of `_PER_PROGRAM`: the pairs of type and program so far, sorted, and their codes.
        self._seen = dict.fromkeys(_PER_PROGRAM, (np.array([2**63 - 1]), np.array([-1])))
        wanted = [(key, stat_id) for stat_id, key in plane.stat_names.items() if key in ATTRIBUTES]
        self._wanted = sorted(wanted, key=lambda item: item[0] in _PER_PROGRAM)
        self._value = functools.cache(lambda stat: plane.value(_schema.Stat.FromString(stat)))

    def add_line(self, events: Any, track: int, base_us: float) -> None:
        for first in range(0, len(events), _CHUNK):
            chunk = Chunk(events[first : first + _CHUNK], 0 in self._plane.stat_names)
            types = self._types(chunk.type_id)
            for key, table in self._of_type.items():
                rows = np.flatnonzero(table.take(types) >= 0)
                self._columns.note(key, rows, table[types[rows]])
            self._add_stats(chunk, types)
            self._columns.add(chunk, self._names.take(types), track, base_us)

    def _types(self, ids: Array) -> Array:
        """Return each id's index into the tables."""
        known, undeclared = self._type_ids, len(self._type_ids) - 1
        types: Array = (ids - known[0]).clip(0, undeclared)  # right if the ids have no gaps
        if (known.take(types) != ids).any() or types.max() == undeclared:
            types = np.searchsorted(known[:-1], ids)
            types[known[types] != ids] = undeclared
        return types

    def _add_stats(self, chunk: Chunk, types: Array) -> None:
        program = np.full(len(types), -1, np.int32)
        for key, stat_id in self._wanted:
            if not len(where := np.flatnonzero(chunk.stat_ids == stat_id)):
                continue
            rows = chunk.event_of_stat.take(where)
            if key in _PER_PROGRAM and self._plane.name == HOST:
                codes = self._reused_codes(key, chunk, where, types.take(rows), program.take(rows))
            else:
                codes = self._codes(key, chunk, where)
            self._columns.note(key, rows, codes)
            if key == "program_id":
                program[rows] = codes

    def _codes(self, key: str, chunk: Chunk, where: Array) -> Array:
        codes, distinct = chunk.stats(where)
        values = self._columns.values[key]
        found: Array = np.array([values[self._value(stat)] for stat in distinct]).take(codes)
        return found

    def _reused_codes(
        self, key: str, chunk: Chunk, where: Array, types: Array, programs: Array
    ) -> Array:
        """Like `_codes`, but decode only one event of each type and program."""
        if programs.min() < 0:
            return self._codes(key, chunk, where)
        pairs, (seen, codes) = types << 32 | programs, self._seen[key]
        index = np.searchsorted(seen, pairs)
        if len(new := np.flatnonzero(seen.take(index) != pairs)):
            fresh, firsts = np.unique(pairs[new], return_index=True)
            new = new[firsts]
            codes = np.insert(codes, index[new], self._codes(key, chunk, where[new]))
            seen = np.insert(seen, index[new], fresh)
            self._seen[key], index = (seen, codes), np.searchsorted(seen, pairs)
        found: Array = codes.take(index)
        return found


def read(space: Any) -> Raw:
    """Raises protobuf's DecodeError for a damaged event."""
    if not any(plane.name for plane in space.planes):
        raise TraceError("it is not a trace: it holds no XSpace planes and is not JSON")
    planes = [PlaneReader(plane) for plane in space.planes]
    first_ns = min(
        (ln.timestamp_ns for p in space.planes for ln in p.lines if ln.events), default=0
    )
    lines = [(plane, line) for plane in planes for line in plane.plane.lines]
    first_rows = [0, *itertools.accumulate(len(line.events) for _, line in lines)]
    columns = _Columns(first_rows[-1])
    decoders = {plane: _PlaneDecoder(plane, columns) for plane in planes}
    for track, (plane, line) in enumerate(lines):
        decoders[plane].add_line(line.events, track, (line.timestamp_ns - first_ns) / 1e3)

    def metadata(row: int) -> dict[str, Any]:
        index = bisect.bisect_right(first_rows, row) - 1
        plane, line = lines[index]
        event = _schema.Event.FromString(line.events[row - first_rows[index]])
        kind = plane.event_types.get(event.metadata_id)
        return plane.stats([*(kind.stats if kind else ()), *event.stats])

    raw = Raw(
        names=list(columns.names),
        tracks=[Track(p.name, text(line.name or line.display_name), line.id) for p, line in lines],
        name=columns.name,
        track=columns.track,
        start=columns.start,
        duration=columns.duration,
        attributes=dict(columns.attributes()),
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
    if "Trace Buffers Dropped" in columns.names:
        raw.losses.append("the device dropped trace buffers")
    return raw
