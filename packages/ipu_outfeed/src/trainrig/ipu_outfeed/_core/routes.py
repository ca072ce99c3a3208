"""Where an enqueued value is going: to a queue, or to the recorders of one quantity."""

import abc
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from .buffer import Buffer
from .tree import Spec

_sinks_by_key: "weakref.WeakValueDictionary[str, Sink]" = weakref.WeakValueDictionary()
_queue_numbers = itertools.count()


class Sink(abc.ABC):
    """A destination of entries. Sinks are equal only if they are the same object."""

    # Where an entry waits that is not returned by a captured step, or None if nothing wants it.
    buffer: Buffer | None

    def __init__(self, key: str) -> None:
        # An operator in compiled torch code can name its sink only by a string.
        self.key = key
        _sinks_by_key[key] = self

    @abc.abstractmethod
    def require_buffer(self) -> Buffer:
        """Return the buffer, for an entry that its step cannot return; or refuse that entry."""


class QueueSink(Sink):
    """Leads to one `OutfeedQueue`, which takes entries from anywhere at any time."""

    buffer: Buffer

    def __init__(self, buffer: Buffer) -> None:
        super().__init__(f"queue {next(_queue_numbers)}")
        self.buffer = buffer

    def require_buffer(self) -> Buffer:
        return self.buffer


class RecorderSink(Sink):
    """Leads to the recorders of the quantity named `key`, such as "loss".

    A recorder must know the step of each value, so it takes only the results of a captured step.
    """

    buffer = None

    def require_buffer(self) -> Buffer:
        raise RuntimeError(
            f"cannot record {self.key!r}: the step computes it inside a compiled loop, branch or "
            "nested function, which a step cannot return values from. Use a Python loop there, or "
            "send the value to an OutfeedQueue"
        )


def find_sink(key: str) -> Sink | None:
    """Return the sink with this key, or None if it was a queue's and that has been freed."""
    return _sinks_by_key.get(key)


class Route(NamedTuple):
    """Where one enqueued value goes, and how its arrays nest."""

    sink: Sink
    spec: Spec


class Entry(NamedTuple):
    """What one call of `enqueue` sent. The leaves may be concrete or still being traced."""

    route: Route
    leaves: Sequence[Any]


def mixed_routes() -> RuntimeError:
    """Return the error for a step that returns some of a queue's entries and sends others ahead."""
    return RuntimeError(
        "one step enqueues on the same queue both inside and outside a compiled loop, branch or "
        "nested function, and those entries would arrive out of order; use a queue for each"
    )
