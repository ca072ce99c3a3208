"""Have protobuf turn a run of serialised events into columns, with no Python object for each.

Protobuf appends to a repeated field each time it meets it. So many events laid end to end, and
parsed as one message whose fields are all repeated, give one array for each field.

But a field that is zero may be left out of the file, which would shift its column. So a *divider*
follows every event: an event whose fields hold a *mark*, a value that no real one has. With the
mark M, the durations 5, 0 and 7 come out as [5, M, M, 7, M]. The entry before each M is the
event's value, unless it is an M too, which means zero.
"""

import operator
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from .._model.columns import Array, Codes
from . import schema

_MARK = -(2**62) - 12345
_FULL_DIVIDER = schema.Event(
    metadata_id=_MARK, offset_ps=_MARK, duration_ps=_MARK, stats=[{"metadata_id": _MARK}]
)
# Far fewer bytes to parse, and enough for what XLA writes: ids start at 1, and only the duration is
# ever left out. Where it is not enough, the columns come out with the wrong length.
_SHORT_DIVIDER = schema.Event(duration_ps=127, stats=[{"metadata_id": 0}])

# With more stats than this, a sample shows whether it is worth checking that they are all alike.
_MANY_STATS = 500
_SAMPLE_SIZE = 8


class DistinctStats(NamedTuple):
    """Some stats: the i-th is the serialised message `stats[codes[i]]`."""

    codes: Array
    stats: list[bytes]


def _to_array(repeated: Any) -> Array:
    if hasattr(repeated, "__array__"):  # protobuf 7 copies without making Python integers
        return np.asarray(repeated, np.int64)
    return np.fromiter(repeated, np.int64, len(repeated))


def _take(sequence: Any, index: Array) -> tuple[bytes, ...]:
    """Return `sequence[i]` for each i, without a loop in Python."""
    # The extra index makes it a tuple even for one item.
    items: tuple[bytes, ...] = operator.itemgetter(0, *index.tolist())(sequence)
    return items[1:]


def _one_per_event(repeated: Any, mark: int) -> Array:
    """Take the dividers out of a column. A mark of 0 means that they do not have this field."""
    column = _to_array(repeated)
    if mark:
        # Where the first event lacks the field, index -1 is the last mark, as it should be.
        column = column[np.flatnonzero(column == mark) - 1]
        column[column == mark] = 0
    return column


class Chunk:
    """Some consecutive events of a line, as columns. Raises DecodeError for a damaged event.

    `type_id`, `offset_ps` and `duration_ps` have one entry for each event. `stat_ids` has one for
    each stat, dividers included, and `event_of_stat` says whose that is.
    """

    def __init__(self, events: list[bytes], *, stat_zero_exists: bool) -> None:
        self._events = events
        self._stat_zero_exists = stat_zero_exists
        if not stat_zero_exists and self._split(_SHORT_DIVIDER):
            return
        if not self._split(_FULL_DIVIDER):
            raise DecodeError

    def _split(self, divider: Any) -> bool:
        """Fill in the columns, and return whether this divider told all the events apart."""
        count = len(self._events)
        self._joined = divider.SerializeToString().join([*self._events, b""])
        message = schema.EventColumns.FromString(self._joined)
        self.type_id = _one_per_event(message.metadata_id, divider.metadata_id)
        self.offset_ps = _one_per_event(message.offset_ps, divider.offset_ps)
        self.duration_ps = _one_per_event(message.duration_ps, divider.duration_ps)

        if self._stat_zero_exists:
            # That id may be left out, so each stat must be looked at. XLA never uses it.
            stats = schema.Event.FromString(self._joined).stats
            self.stat_ids = _to_array([stat.metadata_id for stat in stats])
        else:
            self.stat_ids = _to_array(message.stats.metadata_id)
        dividers = np.flatnonzero(self.stat_ids == divider.stats[0].metadata_id)

        for column in (self.type_id, self.offset_ps, self.duration_ps, dividers):
            if len(column) != count:
                return False
        self._first_stat = np.append(0, dividers[:-1] + 1)
        self._stat_count = dividers - self._first_stat
        self.event_of_stat = np.repeat(np.arange(count, dtype=np.int32), self._stat_count + 1)
        return True

    def stats(self, where: Array) -> DistinctStats:
        """Return the stats at these indices of `stat_ids`."""
        # Often they are all one stat, such as the id of the only program. Counting its bytes
        # proves that far faster than picking each one out.
        if len(where) > _MANY_STATS:
            sample = self._pick_stats(where[:: len(where) // _SAMPLE_SIZE]).stats
            if len(sample) == 1:
                as_field = schema.RawStats(stats=sample).SerializeToString()
                if self._joined.count(as_field) == len(where):
                    return DistinctStats(np.zeros(len(where), np.intp), sample)
        return self._pick_stats(where)

    def _pick_stats(self, where: Array) -> DistinctStats:
        # Parse the events that hold them as one list of all their stats.
        events = self.event_of_stat[where]
        stats = schema.RawStats.FromString(b"".join(_take(self._events, events))).stats
        counts = self._stat_count[events]
        if len(stats) != counts.sum():  # one of them has no id
            raise DecodeError

        event_offset = np.cumsum(counts) - counts
        within_event = where - self._first_stat[events]
        distinct: Codes[bytes] = Codes()
        codes = map(distinct.__getitem__, _take(stats, event_offset + within_event))
        return DistinctStats(np.fromiter(codes, np.intp, len(where)), list(distinct))
