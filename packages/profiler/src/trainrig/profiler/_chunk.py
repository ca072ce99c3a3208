"""Have protobuf turn a run of serialised events into columns, with no Python object for each."""

from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from . import _schema
from ._raw import Array, Codes

_FIELDS = ("metadata_id", "offset_ps", "duration_ps")
_LONG_MARK = -(2**62) - 12345


def _array(repeated: Any) -> Array:
    if hasattr(repeated, "__array__"):  # protobuf 7 copies without making Python integers
        return np.asarray(repeated, np.int64)
    return np.fromiter(repeated, np.int64, len(repeated))


class Chunk:
    """The events' `type_id`, `offset_ps` and `duration_ps`, and the ids of all their stats.

    A field that is zero is left out of the file. So every event is followed by a divider whose
    fields all hold a mark, which shows in each column where the event ended. A short mark parses
    faster, and serves unless a real value equals it.
    """

    def __init__(self, events: list[bytes], short_mark: int, stat_zero_exists: bool) -> None:
        self._events = events
        for mark in (short_mark, _LONG_MARK):
            divider = _schema.Event(**dict.fromkeys(_FIELDS, mark), stats=[{"metadata_id": mark}])
            self._data = divider.SerializeToString().join([*events, b""])
            columns = _schema.EventColumns.FromString(self._data)
            ids = columns.stats.metadata_id
            if stat_zero_exists:
                ids = [stat.metadata_id for stat in _schema.Event.FromString(self._data).stats]
            values = [*(_array(getattr(columns, field)) for field in _FIELDS), _array(ids)]
            ends = [np.flatnonzero(column == mark) for column in values]
            if all(len(found) == len(events) for found in ends):
                break
        else:
            raise DecodeError
        # Where the first event lacks a field, index -1 is the last mark.
        before = (column[found - 1] for column, found in zip(values[:3], ends, strict=False))
        self.type_id, self.offset_ps, self.duration_ps = (np.where(b == mark, 0, b) for b in before)
        self.stat_ids = values[3]
        self._stat_count = np.diff(ends[3], prepend=-1) - 1
        self._first_stat = ends[3] - self._stat_count
        self.event_of_stat = np.repeat(np.arange(len(events)), self._stat_count + 1)

    def stats(self, where: Array) -> tuple[Array, list[bytes]]:
        """Return a code for the stat at each index of `stat_ids`, and each code's stat."""
        # Often they are all one stat, such as the id of the only program.
        first = self._pick(where[:1])[1]
        framed = _schema.RawStats(stats=first).SerializeToString()
        if len(where) > 1000 and self._data.count(framed) == len(where):
            return np.zeros(len(where), np.intp), first
        return self._pick(where)

    def _pick(self, where: Array) -> tuple[Array, list[bytes]]:
        rows = self.event_of_stat[where]
        data = b"".join(map(self._events.__getitem__, rows.tolist()))
        counts = self._stat_count[rows]
        index = np.cumsum(counts) - counts + where - self._first_stat[rows]
        stats = _schema.RawStats.FromString(data).stats
        distinct: Codes[bytes] = Codes()
        picked = map(distinct.__getitem__, map(stats.__getitem__, index.tolist()))
        return np.fromiter(picked, np.intp, len(where)), list(distinct)
