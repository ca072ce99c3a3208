"""Reads the log of a watch that release 0.1.0 pickled, with the fault that it had yet to report.

That log kept an event as one *key*: a time in the high bits, and a code in the low ones.
"""

from collections.abc import Iterator
from typing import Any

from .codes import CODE_BITS, CODE_MASK, decode
from .events import GRADIENT_ROLES, TICK, Event, Moment, kind_of
from .history import History

_NO_KEY = (1 << 63) - 1
# The old clock does not tell training steps from other calls.
_MOMENT = Moment(serial=0, start=0, step=0, call=0, is_counted=False)


def history_of(log: object) -> History:
    """Return the first fault in the old log. Its attributes are all that is used of it."""
    history = History()
    began_in_backward = False
    for event in sorted(_events(vars(log)), key=lambda event: event.time):
        is_gradient = event.subject.role in GRADIENT_ROLES
        # That release did not read the weights, so a later bad output may be a mere effect.
        if began_in_backward and not is_gradient:
            break
        began_in_backward = is_gradient
        history.add(event)
    return history


def _events(log: dict[str, Any]) -> Iterator[Event]:
    for kept in log["_kept"] or ():
        for key in kept.tolist():
            if key != _NO_KEY:
                yield from _decoded(key, key & CODE_MASK)

    for (strict, *_), pool in log["_pools"].items():
        for (time, codes), (low, high) in zip(pool.events, pool.buffer.T.tolist(), strict=False):
            for code in codes:
                for event in _decoded(time, code):
                    kind = kind_of(low, high, event.subject._replace(may_be_mask=not strict))
                    if kind is not None:
                        yield event._replace(kind=kind)

    report = log["mailbox"]
    unread = (_NO_KEY, _NO_KEY), (report.forward, report.backward)
    for times, cells in *log["_mail"], unread:
        for time, cell in zip(times, cells, strict=True):
            yield from _decoded(time, int(cell))


def _decoded(key: int, packed: int) -> Iterator[Event]:
    for subject, kind in decode(packed):
        yield Event(subject, kind, _MOMENT, (key >> CODE_BITS) * TICK)
