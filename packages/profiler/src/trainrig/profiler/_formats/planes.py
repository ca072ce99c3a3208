"""Read and write the names and stats of one plane of an XSpace.

Events and stats hold ids instead of names. Each plane has two tables that give the names: one of
event types, which can carry stats that all their events share, and one of stat names.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from . import schema
from .schema import encode, text

# Two planes that hold no events: the compiled programs, and facts about the whole run.
PROGRAMS = "/host:metadata"
ENVIRONMENT = "Task Environment"
START_TIME = "profile_start_time"
STOP_TIME = "profile_stop_time"


class PlaneReader:
    """A plane with its two tables as dictionaries by id."""

    def __init__(self, plane: Any) -> None:
        self.plane = plane
        self.name = text(plane.name)
        self.stat_names = {entry.key: text(entry.value.name) for entry in plane.stat_metadata}
        self.event_types = {entry.key: entry.value for entry in plane.event_metadata}

    def value(self, stat: Any) -> Any:
        """Return a stat's value, from whichever of its fields is set."""
        for field, value in stat.ListFields():
            if field.name == "ref":  # text that repeats is stored once, among the stat names
                return self.stat_names.get(value, "")
            if field.name == "text":
                return text(value)
            if field.name != "metadata_id":
                return value
        return ""

    def stats(self, stats: Iterable[Any]) -> dict[str, Any]:
        """Return stats as a dictionary by name."""
        return {self.stat_names.get(stat.metadata_id, ""): self.value(stat) for stat in stats}


def find_plane(space: Any, name: str) -> Any:
    """Return the first plane of a name, or None."""
    for plane in space.planes:
        if text(plane.name) == name:
            return plane
    return None


def start_time_ns(space: Any) -> int:
    """Return the Unix time that the lines' timestamps count from, or 0 if it is not stated."""
    environment = find_plane(space, ENVIRONMENT)
    if environment is None:
        return 0
    start = PlaneReader(environment).stats(environment.stats).get(START_TIME)
    return start if isinstance(start, int) else 0


class PlaneWriter:
    """Adds to the plane of the given name, which it creates if the space has none."""

    def __init__(self, space: Any, name: str) -> None:
        self.plane = find_plane(space, name)
        if self.plane is None:
            self.plane = space.planes.add(name=encode(name))
        reader = PlaneReader(self.plane)
        self._stat_ids: dict[str, int] = {name: key for key, name in reader.stat_names.items()}
        self._event_types = {text(kind.name): kind for kind in reader.event_types.values()}
        self._last_id = max([0, *reader.stat_names, *reader.event_types])

    def _add_entry(self, table: Any, name: str) -> Any:
        self._last_id += 1
        entry = table.add(key=self._last_id).value
        entry.id, entry.name = self._last_id, encode(name)
        return entry

    def stat_id(self, name: str) -> int:
        """Return the id of a stat's name, adding it if it is new."""
        if name not in self._stat_ids:
            self._stat_ids[name] = self._add_entry(self.plane.stat_metadata, name).id
        return self._stat_ids[name]

    def event_type(self, name: str) -> Any:
        """Return the event type of a name, adding it if it is new."""
        if name not in self._event_types:
            self._event_types[name] = self._add_entry(self.plane.event_metadata, name)
        return self._event_types[name]

    def add_stats(self, stats: Any, values: Mapping[str, object]) -> None:
        """Append values to a repeated field of stats. What fits no other field becomes text."""
        for name, value in values.items():
            stat = stats.add(metadata_id=self.stat_id(name))
            if isinstance(value, int) and -(2**63) <= value < 2**63:
                stat.int = int(value)
            elif isinstance(value, int) and 0 <= value < 2**64:
                stat.uint = value
            elif isinstance(value, float):
                stat.double = value
            elif isinstance(value, bytes):
                stat.blob = value
            else:
                stat.text = encode(value)

    def event(
        self, name: str, offset_ps: int, duration_ps: int, values: Mapping[str, object]
    ) -> bytes:
        """Return a serialised event, ready to append to a line."""
        event = schema.Event(
            metadata_id=self.event_type(name).id, offset_ps=offset_ps, duration_ps=duration_ps
        )
        self.add_stats(event.stats, values)
        data: bytes = event.SerializeToString()
        return data
