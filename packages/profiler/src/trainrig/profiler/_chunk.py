"""Have protobuf turn a run of serialised events into columns, with no Python object for each."""

import operator
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from . import _schema
from ._raw import Array, Codes

_FIELDS = ("metadata_id", "offset_ps", "duration_ps")
_MARK = -(2**62) - 12345
_DIVIDER = _schema.Event(**dict.fromkeys(_FIELDS, _MARK), stats=[{"metadata_id": _MARK}])
# Enough for what XLA writes: ids start at 1, and only the duration is ever left out.
_SHORT_DIVIDER = _schema.Event(duration_ps=127, stats=[{"metadata_id": 0}])


def _array(repeated: Any) -> Array:
    if hasattr(repeated, "__array__"):  # protobuf 7 copies without making Python integers
        return np.asarray(repeated, np.int64)
    return np.fromiter(repeated, np.int64, len(repeated))


def _items(sequence: Any, index: Array) -> tuple[bytes, ...]:
    # The extra index makes it a tuple even for one item.
    items: tuple[bytes, ...] = operator.itemgetter(0, *index.tolist())(sequence)
    return items[1:]


class Chunk:
    """The events' `type_id`, `offset_ps` and `duration_ps`, and the ids of all their stats.

    A field that is zero may be left out of the file. So every event is followed by a divider whose
    fields hold a mark, which shows in each column where the event ended. Raises DecodeError for a
    damaged event.
    """

    def __init__(self, events: list[bytes], stat_zero_exists: bool) -> None:
        self._events = events
        if not stat_zero_exists and self._split(_SHORT_DIVIDER):
            return
        if not self._split(_DIVIDER, stat_zero_exists):
            raise DecodeError

    def _split(self, divider: Any, stat_zero_exists: bool = False) -> bool:
        """Fill in the columns, and return whether this divider told all the events apart."""
        count = len(self._events)
        self._data = divider.SerializeToString().join([*self._events, b""])
        message = _schema.EventColumns.FromString(self._data)
        columns = []
        for field in _FIELDS:
            column = _array(getattr(message, field))
            if mark := getattr(divider, field):
                # Where the first event lacks the field, index -1 is the last mark.
                column = column[np.flatnonzero(column == mark) - 1]
                column[column == mark] = 0
            columns.append(column)
        self.type_id, self.offset_ps, self.duration_ps = columns
        ids = message.stats.metadata_id
        if stat_zero_exists:
            ids = [stat.metadata_id for stat in _schema.Event.FromString(self._data).stats]
        self.stat_ids = _array(ids)
        ends = np.flatnonzero(self.stat_ids == divider.stats[0].metadata_id)
        if any(len(column) != count for column in (*columns, ends)):
            return False
        self._first_stat = np.append(0, ends[:-1] + 1)
        self._stat_count = ends - self._first_stat
        self.event_of_stat = np.repeat(np.arange(count, dtype=np.int32), self._stat_count + 1)
        return True

    def stats(self, where: Array) -> tuple[Array, list[bytes]]:
        """Return a code for the stat at each index of `stat_ids`, and each code's stat."""
        # Often they are all one stat, such as the id of the only program.
        if len(where) > 500 and len(some := self._pick(where[:: len(where) // 8])[1]) == 1:
            framed = _schema.RawStats(stats=some).SerializeToString()
            if self._data.count(framed) == len(where):
                return np.zeros(len(where), np.intp), some
        return self._pick(where)

    def _pick(self, where: Array) -> tuple[Array, list[bytes]]:
        rows = self.event_of_stat[where]
        data = b"".join(_items(self._events, rows))
        counts = self._stat_count[rows]
        index = np.cumsum(counts) - counts + where - self._first_stat[rows]
        stats = _schema.RawStats.FromString(data).stats
        if len(stats) != counts.sum():  # one of them has no id
            raise DecodeError
        distinct: Codes[bytes] = Codes()
        picked = map(distinct.__getitem__, _items(stats, index))
        return np.fromiter(picked, np.intp, len(where)), list(distinct)
