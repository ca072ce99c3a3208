"""Read an XSpace, the `.xplane.pb` of JAX and TensorFlow, into columns."""

import bisect
import collections
import functools
import re
from typing import Any, NamedTuple

import numpy as np

from .. import _labels
from .._files import TraceError
from .._model.columns import ATTRIBUTES, HOST, Array, Attribute, Codes, Columns, Track
from . import schema
from .planes import ENVIRONMENT, PROGRAMS, START_TIME, STOP_TIME, PlaneReader, start_time_ns
from .schema import text
from .xplane_events import Chunk

# Events are decoded this many at a time. Fewer spend longer in Python, and more in page faults.
_CHUNK = 1 << 14
_LOSS = re.compile(r"drop|overflow|truncat|exceed|too many", re.I)
# On the host, these are the same for all events of one name and program.
_PER_PROGRAM = ("hlo_op", "hlo_module")


class _Line(NamedTuple):
    plane: PlaneReader
    message: Any


class _SpaceContents:
    """An XSpace, with its events numbered through all its lines in order."""

    def __init__(self, space: Any) -> None:
        self._space = space
        self.planes = list(map(PlaneReader, space.planes))
        self.lines: list[_Line] = []
        self.event_count = 0
        self._first_indices: list[int] = []
        for plane in self.planes:
            for line in plane.plane.lines:
                self.lines.append(_Line(plane, line))
                self._first_indices.append(self.event_count)
                self.event_count += len(line.events)

    def metadata(self, index: int) -> dict[str, Any]:
        number = bisect.bisect_right(self._first_indices, index) - 1
        plane, line = self.lines[number]
        event = schema.Event.FromString(line.events[index - self._first_indices[number]])
        event_type = plane.event_types.get(event.metadata_id)
        shared = event_type.stats if event_type else ()
        return plane.stats([*shared, *event.stats])

    def serialize(self) -> bytes:
        data: bytes = self._space.SerializeToString()
        return data


class _Collector:
    """The events of all planes, which are filled in chunk by chunk."""

    def __init__(self, total: int) -> None:
        self.names: Codes[str] = Codes()
        self.name, self.track = np.empty(total, np.int32), np.empty(total, np.int32)
        self.start, self.duration = np.empty(total), np.empty(total)
        self.values: dict[str, Codes[Any]] = collections.defaultdict(Codes)  # of each attribute
        self._rows_and_codes: dict[str, list[tuple[Array, Array]]] = collections.defaultdict(list)
        self._filled = 0

    def add_attribute(self, key: str, rows: Array, codes: Array) -> None:
        """Give an attribute to some rows of the chunk that comes next."""
        rows = rows.astype(np.int32) + self._filled
        self._rows_and_codes[key].append((rows, codes.astype(np.int32)))

    def add_chunk(self, chunk: Chunk, names: Array, track: int, line_start_us: float) -> None:
        """Append a chunk's events, given the code of each one's name."""
        rows = slice(self._filled, self._filled + len(names))
        self.name[rows] = names
        self.track[rows] = track
        self.start[rows] = chunk.offset_ps / 1e6 + line_start_us
        self.duration[rows] = np.maximum(chunk.duration_ps, 0) / 1e6
        self._filled = rows.stop

    def take_attributes(self) -> dict[str, Attribute]:
        """Join each attribute's pieces, letting them go one attribute at a time."""
        attributes = {}
        for key in list(self._rows_and_codes):
            rows, codes = map(np.concatenate, zip(*self._rows_and_codes.pop(key), strict=True))
            attributes[key] = Attribute(rows, codes, list(self.values[key]))
        return attributes


class _KnownPairs(NamedTuple):
    """An attribute's code for each pair of event type and program so far, sorted by pair."""

    pairs: Array
    codes: Array


# The last pair is larger than any real one, so that a search always lands on an entry.
_NO_PAIRS = _KnownPairs(np.array([2**63 - 1]), np.array([-1]))


class _PlaneDecoder:
    """Adds a plane's events to the collector.

    Below, an event's *type* is an index into tables that have an entry for each of the plane's
    event types in order of id, and a last one for ids that the plane does not declare.
    """

    def __init__(self, plane: PlaneReader, collector: _Collector) -> None:
        self._plane = plane
        self._collector = collector
        ids = sorted(plane.event_types)
        self._type_ids = np.array([*ids, 0], np.int64)
        self._name_by_type = np.empty(len(ids) + 1, np.int32)
        # For each attribute that is on the event types, as a TPU's are: its code by type, or -1.
        self._shared: dict[str, Array] = collections.defaultdict(lambda: np.full(len(ids) + 1, -1))
        for index, type_id in enumerate(ids):
            self._add_type(index, plane.event_types[type_id])
        self._name_by_type[-1] = collector.names[""]

        wanted = [(key, stat_id) for stat_id, key in plane.stat_names.items() if key in ATTRIBUTES]
        # Those that depend on the program come last, when "program_id" has been decoded.
        self._wanted_stats = sorted(wanted, key=lambda stat: stat[0] in _PER_PROGRAM)
        self._known = dict.fromkeys(_PER_PROGRAM, _NO_PAIRS)
        self._value_of = functools.cache(lambda stat: plane.value(schema.Stat.FromString(stat)))

    def _add_type(self, index: int, event_type: Any) -> None:
        self._name_by_type[index] = self._collector.names[text(event_type.name)]
        for stat in event_type.stats:
            key = self._plane.stat_names.get(stat.metadata_id, "")
            if key in ATTRIBUTES:
                self._shared[key][index] = self._collector.values[key][self._plane.value(stat)]

    def add_line(self, events: Any, track: int, line_start_us: float) -> None:
        """Decode a line's serialised events."""
        stat_zero_exists = 0 in self._plane.stat_names
        for first in range(0, len(events), _CHUNK):
            chunk = Chunk(events[first : first + _CHUNK], stat_zero_exists=stat_zero_exists)
            types = self._types(chunk.type_id)
            for key, code_by_type in self._shared.items():
                rows = np.flatnonzero(code_by_type.take(types) >= 0)
                self._collector.add_attribute(key, rows, code_by_type[types[rows]])
            self._add_stats(chunk, types)
            self._collector.add_chunk(chunk, self._name_by_type.take(types), track, line_start_us)

    def _types(self, ids: Array) -> Array:
        """Return the type for each id of an event type.

        Say that the plane declares the ids 4, 5 and 9. Those are types 0, 1 and 2, and type 3
        stands for all other ids. So the ids [5, 9, 7] give [1, 2, 3].
        """
        known, undeclared = self._type_ids, len(self._type_ids) - 1
        # Ids seldom have gaps, and then subtracting the first one does the work of a search.
        types: Array = (ids - known[0]).clip(0, undeclared)
        needs_search = (known.take(types) != ids).any() or types.max() == undeclared
        if needs_search:
            types = np.searchsorted(known[:-1], ids)
            types[known[types] != ids] = undeclared
        return types

    def _add_stats(self, chunk: Chunk, types: Array) -> None:
        """Decode the attributes that are on the events themselves."""
        program = np.full(len(types), -1, np.int32)
        for key, stat_id in self._wanted_stats:
            where = np.flatnonzero(chunk.stat_ids == stat_id)
            if not len(where):
                continue
            rows = chunk.event_of_stat.take(where)
            if key in _PER_PROGRAM and self._plane.name == HOST:
                codes = self._reused_codes(key, chunk, where, types.take(rows), program.take(rows))
            else:
                codes = self._codes(key, chunk, where)
            self._collector.add_attribute(key, rows, codes)
            if key == "program_id":
                program[rows] = codes

    def _codes(self, key: str, chunk: Chunk, where: Array) -> Array:
        """Return the attribute's code for the stats at these indices of `chunk.stat_ids`."""
        distinct = chunk.stats(where)
        values = self._collector.values[key]
        code_by_stat = np.array([values[self._value_of(stat)] for stat in distinct.stats])
        codes: Array = code_by_stat.take(distinct.codes)
        return codes

    def _reused_codes(
        self, key: str, chunk: Chunk, where: Array, types: Array, programs: Array
    ) -> Array:
        """Like `_codes`, but decode only one event of each type and program.

        Say that "dot.3" runs a million times in program 7. Its "hlo_module" is "jit_step" each
        time. So it is decoded for the first of them, and the rest look up the pair ("dot.3", 7),
        in this chunk and in later ones. A "dot.3" in program 8 is another pair.
        """
        if programs.min() < 0:  # an event with no program could belong to any module
            return self._codes(key, chunk, where)
        pairs = types << 32 | programs  # as one integer each, which NumPy can sort and search
        known = self._known[key]
        index = np.searchsorted(known.pairs, pairs)
        unknown = np.flatnonzero(known.pairs.take(index) != pairs)
        if len(unknown):
            new_pairs, first_of_each = np.unique(pairs[unknown], return_index=True)
            examples = unknown[first_of_each]
            new_codes = self._codes(key, chunk, where[examples])
            # Inserting each where the search for it ended keeps the pairs sorted.
            known = self._known[key] = _KnownPairs(
                np.insert(known.pairs, index[examples], new_pairs),
                np.insert(known.codes, index[examples], new_codes),
            )
            index = np.searchsorted(known.pairs, pairs)
        codes: Array = known.codes.take(index)
        return codes


def read(space: Any) -> Columns:
    """Return the events of a parsed XSpace. Raises protobuf's DecodeError for a damaged one."""
    if not any(plane.name for plane in space.planes):
        raise TraceError("it is not a trace: it holds no XSpace planes and is not JSON")
    contents = _SpaceContents(space)
    first_ns = min((line.timestamp_ns for _, line in contents.lines if line.events), default=0)

    collector = _Collector(contents.event_count)
    decoders = {plane: _PlaneDecoder(plane, collector) for plane in contents.planes}
    tracks: list[Track] = []
    for plane, line in contents.lines:
        line_start_us = (line.timestamp_ns - first_ns) / 1e3
        decoders[plane].add_line(line.events, len(tracks), line_start_us)
        tracks.append(Track(plane.name, text(line.name or line.display_name), line.id))

    columns = Columns(
        names=list(collector.names),
        tracks=tracks,
        name=collector.name,
        track=collector.track,
        start=collector.start,
        duration=collector.duration,
        attributes=collector.take_attributes(),
        contents=contents,
        origin_ns=start_time_ns(space) + first_ns,
    )
    for message in map(text, [*space.errors, *space.warnings]):
        # A recording's own notes can hold any name, such as that of a thread called "dropout".
        if _LOSS.search(message) and not message.startswith((_labels.LACKS, _labels.STEPS_ARE)):
            columns.losses.append(message)
        else:
            columns.warnings.append(message)
    for plane in contents.planes:
        _add_facts(columns, plane)
    if "Trace Buffers Dropped" in collector.names:
        columns.losses.append("the device dropped trace buffers")
    return columns


def _hardware(plane: PlaneReader, stats: dict[str, Any]) -> list[str]:
    """Return the models that a plane names. For most GPUs, XLA gives only some properties."""
    if plane.name == ENVIRONMENT:
        return [name for name in str(stats.get("hardware", "")).split("; ") if name]
    if name := stats.get("device_type_string") or stats.get("gpu_device_name"):
        return [str(name)]
    if "compute_cap_major" not in stats:
        return []
    capability = f"{stats['compute_cap_major']}.{stats.get('compute_cap_minor', 0)}"
    return [f"GPU of compute capability {capability} with {stats.get('core_count')} cores"]


def _add_facts(columns: Columns, plane: PlaneReader) -> None:
    """Take from a plane what it says about the whole trace: losses, the job, and the programs."""
    stats = plane.stats(plane.plane.stats)
    if dropped := stats.get("dropped_traces"):
        columns.losses.append(f"{plane.name} dropped {dropped} events")
    if plane.name == ENVIRONMENT:
        if isinstance(stats.get("rank"), int):
            columns.rank = stats["rank"]
        if isinstance(stats.get("world_size"), int):
            columns.world_size = stats["world_size"]
        times = stats.get(START_TIME), stats.get(STOP_TIME)
        columns.profiled_ns = tuple(time for time in times if isinstance(time, int) and time)
        if isinstance(stats.get("cpu_wait"), float):
            columns.cpu_wait = stats["cpu_wait"]
    columns.hardware = sorted({*columns.hardware, *_hardware(plane, stats)})
    if plane.name == PROGRAMS:
        for program in plane.event_types.values():
            hlo = plane.stats(program.stats).get("Hlo Proto")
            if isinstance(hlo, bytes):
                columns.programs[text(program.name)] = hlo
