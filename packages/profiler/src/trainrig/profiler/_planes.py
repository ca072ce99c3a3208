"""Read and write the names and stats of one plane of an XSpace."""

from collections.abc import Iterable, Mapping
from typing import Any

from . import _schema
from ._schema import text

HOST = "/host:CPU"
PROGRAMS = "/host:metadata"
ENVIRONMENT = "Task Environment"
START_TIME = "profile_start_time"


class PlaneReader:
    def __init__(self, plane: Any) -> None:
        self.plane = plane
        self.name = text(plane.name)
        self.stat_names = {entry.key: text(entry.value.name) for entry in plane.stat_metadata}
        self.event_types = {entry.key: entry.value for entry in plane.event_metadata}

    def value(self, stat: Any) -> Any:
        for field, value in stat.ListFields():
            if field.name == "ref":
                return self.stat_names.get(value, "")
            if field.name != "metadata_id":
                return text(value) if field.name == "text" else value
        return ""

    def stats(self, stats: Iterable[Any]) -> dict[str, Any]:
        return {self.stat_names.get(stat.metadata_id, ""): self.value(stat) for stat in stats}


def start_time_ns(space: Any) -> int:
    """Return the Unix time that the lines' timestamps count from, or 0 if it is not stated."""
    for plane in space.planes:
        if text(plane.name) == ENVIRONMENT:
            start = PlaneReader(plane).stats(plane.stats).get(START_TIME)
            return start if isinstance(start, int) else 0
    return 0


def _encode(value: object) -> bytes:
    return str(value).encode("utf-8", "replace")


class PlaneWriter:
    """Adds to the plane of the given name, which it creates if the space has none."""

    def __init__(self, space: Any, name: str) -> None:
        found = [plane for plane in space.planes if text(plane.name) == name]
        self.plane = found[0] if found else space.planes.add(name=_encode(name))
        reader = PlaneReader(self.plane)
        self._stat_ids: dict[str, int] = {name: key for key, name in reader.stat_names.items()}
        self._types = {text(kind.name): kind for kind in reader.event_types.values()}
        self._last_id = max([0, *reader.stat_names, *reader.event_types])

    def _add(self, entries: Any, name: str) -> Any:
        self._last_id += 1
        value = entries.add(key=self._last_id).value
        value.id, value.name = self._last_id, _encode(name)
        return value

    def stat_id(self, name: str) -> int:
        if name not in self._stat_ids:
            self._stat_ids[name] = self._add(self.plane.stat_metadata, name).id
        return self._stat_ids[name]

    def event_type(self, name: str) -> Any:
        if name not in self._types:
            self._types[name] = self._add(self.plane.event_metadata, name)
        return self._types[name]

    def add_stats(self, stats: Any, values: Mapping[str, object]) -> None:
        for name, value in values.items():
            stat = stats.add(metadata_id=self.stat_id(name))
            if isinstance(value, int) and -(2**63) <= value < 2**64:
                setattr(stat, "int" if value < 2**63 else "uint", int(value))
            elif isinstance(value, float):
                stat.double = value
            elif isinstance(value, bytes):
                stat.blob = value
            else:
                stat.text = _encode(value)

    def event(
        self, name: str, offset_ps: int, duration_ps: int, values: Mapping[str, object]
    ) -> bytes:
        """Return a serialised event, ready to append to a line."""
        event = _schema.Event(
            metadata_id=self.event_type(name).id, offset_ps=offset_ps, duration_ps=duration_ps
        )
        self.add_stats(event.stats, values)
        data: bytes = event.SerializeToString()
        return data
