"""The queue on the host: bounded, thread-safe, and in the order of enqueuing."""

import collections
import enum
import heapq
import itertools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np

from . import _staging, _tree
from ._block import Block, unstack
from ._entries import Entry, join, join_none

Phase = Literal["train", "validation", "predict"]
PHASES = ("train", "validation", "predict")
# Roughly what Python spends on holding one array, so that scalars count for their real cost.
OVERHEAD_BYTES = 256

# Compiled torch code can only name its queue by a string.
by_key: "weakref.WeakValueDictionary[str, OutfeedQueue]" = weakref.WeakValueDictionary()
_keys = itertools.count()


class OutfeedMode(enum.Enum):
    """Whether a queue keeps every entry or only the latest."""

    ALL = "all"
    LAST = "get_last"


class OutfeedFullError(RuntimeError):
    """A queue reached its limit. What it holds can still be dequeued."""


class OutfeedQueue:
    """Carries tensors from a compiled computation to the host, where they are NumPy arrays.

    `max_bytes` bounds the host's memory; each array counts as its size plus 256 bytes. At the
    limit, `when_full="error"` raises `OutfeedFullError`, and `"drop_oldest"` warns once and counts
    in `dropped`. `device_bytes` sizes the buffer that TensorFlow's XLA needs without `attach`.

    >>> queue = OutfeedQueue()
    >>> for step in range(3):
    ...     queue.enqueue({"loss": 0.5**step})
    >>> queue.dequeue()
    {'loss': array([1.  , 0.5 , 0.25])}
    """

    def __init__(
        self,
        outfeed_mode: OutfeedMode | str | None = None,
        *,
        max_bytes: int = 1 << 30,
        when_full: Literal["error", "drop_oldest"] = "error",
        device_bytes: int = 32 << 20,
    ) -> None:
        self._mode = _parse_mode(outfeed_mode)
        if when_full not in ("error", "drop_oldest"):
            raise ValueError(f"when_full must be 'error' or 'drop_oldest', got {when_full!r}")
        if not max_bytes > 0:
            raise ValueError(f"max_bytes must be positive, got {max_bytes!r}")
        if not 1024 <= device_bytes < 2**31:
            raise ValueError(f"device_bytes must be from 1 KiB to under 2 GiB, got {device_bytes}")
        self._max_bytes, self._device_bytes = max_bytes, int(device_bytes)
        self._when_full = when_full
        self._key = f"queue {next(_keys)}"
        by_key[self._key] = self

        self._lock = threading.RLock()
        self._entries: dict[str | None, collections.deque[Entry]] = {}
        self._order = itertools.count()
        self._bytes = self._dropped = 0
        self._spec: _tree.Spec = None
        self._latest: Entry | None = None
        # The newest block stays on the device until it is needed, so that the host can prepare
        # the next execution while this one runs.
        self._in_flight: tuple[Block, str | None] | None = None
        # Called before a read, to bring in what a framework still holds.
        self._sources: dict[str, Callable[[], None]] = {}

    @property
    def enqueued(self) -> bool:
        """Whether `enqueue` was ever called or traced. It does not say that data is waiting."""
        return self._spec is not None

    @property
    def dropped(self) -> int:
        """How many entries have been lost to the limits."""
        self._sync()
        return self._dropped

    @_staging.no_autograph
    def enqueue(self, tensors: Any) -> None:
        """Add one entry: a tensor or number, or dicts, lists and tuples of them.

        In compiled code the entry is added each time that the code runs. No gradient flows back.
        """
        if not _staging.building_symbolically():
            _staging.send(self, tensors)

    def dequeue(self, *, phase: Phase | None = None, concatenate: bool = False) -> Any:
        """Remove all entries, or those of one phase, and return them in the enqueued structure.

        Arrays are `[steps, ...]`, or `[steps, replicas, ...]` with several replicas in this
        process. `concatenate=True` joins steps and replicas along the batch axis, which also
        takes a ragged last batch. If the entries cannot be joined, they stay in the queue.
        In mode LAST, the result is the latest entry, which stays until a newer one arrives.
        """
        if not self.enqueued:
            raise ValueError(
                "nothing was ever enqueued on this queue; compile the model with an instance of "
                "the wrapped class and run a step first, or check queue.enqueued"
            )
        self._sync()
        with self._lock:
            lanes = self._lanes(phase)
            entries = list(heapq.merge(*lanes, key=lambda entry: entry.order))
            if self._mode is OutfeedMode.LAST:
                if not entries:
                    raise ValueError("no entry has arrived yet; run a step before dequeuing")
                return join(entries[-1:], concatenate=True) if concatenate else entries[-1].value()
            if not entries:
                unknown = [np.empty((), np.float32) for _ in _tree.paths(self._spec)]
                like = self._latest or Entry(0, 0, self._spec, [unknown])
                return join_none(like, concatenate=concatenate)
            joined = join(entries, concatenate=concatenate)
            for lane in lanes:
                lane.clear()
            self._bytes -= sum(entry.nbytes for entry in entries)
            return joined

    def steps(self, *, phase: Phase | None = None) -> Iterator[Any]:
        """Remove and yield one entry at a time, of one phase or of all, until none is left."""
        if self._mode is OutfeedMode.LAST:
            raise ValueError("a queue in mode LAST holds no history to iterate; call dequeue()")
        return self._drain(phase)

    def __iter__(self) -> Iterator[Any]:
        return self.steps()

    def _drain(self, phase: str | None) -> Iterator[Any]:
        self._sync()
        while True:
            with self._lock:
                self._land()
                entry = self._pop_oldest(self._lanes(phase))
            if entry is None:
                return
            yield entry.value()

    def _lanes(self, phase: str | None) -> list[collections.deque[Entry]]:
        if phase is None:
            return list(self._entries.values())
        if phase not in PHASES:
            raise ValueError(f"phase must be one of {PHASES} or None, got {phase!r}")
        if self._entries.get(None) and phase not in self._entries:
            raise ValueError(
                f"cannot pick phase {phase!r}: these entries came without one. Call attach(model) "
                "after compile; dequeue() with no phase returns the entries that are waiting"
            )
        return [self._entries[phase]] if phase in self._entries else []

    def _pop_oldest(self, lanes: list[collections.deque[Entry]]) -> Entry | None:
        if not any(lanes):
            return None
        entry = min(filter(None, lanes), key=lambda lane: lane[0].order).popleft()
        self._bytes -= entry.nbytes
        return entry

    # The rest is for the transports.

    def _expect(self, spec: _tree.Spec) -> None:
        self._spec = spec

    def _put(self, block: Block) -> None:
        """Take one entry from code that is running now, and that an error can still stop."""
        self._pull("tensorflow")
        with self._lock:
            self._land()
            self._require_room(_cost(block))
            self._receive(block, _staging.current_phase())
            self._land()

    def _receive(self, block: Block, phase: str | None) -> None:
        """Take entries of steps that have already run, even past the limit."""
        with self._lock:
            self._land()
            self._in_flight = (block, phase)
            if self._bytes + _cost(block) > self._max_bytes:
                self._land()

    def _require_room(self, nbytes: int = 0) -> None:
        if self._is_strict and self._bytes + nbytes > self._max_bytes:
            raise OutfeedFullError(
                f"the outfeed queue needs {self._bytes + nbytes:,} bytes, over its limit of "
                f"{self._max_bytes:,}; its entries are kept. Dequeue more often (from a callback "
                "or another thread), raise max_bytes, or pass when_full='drop_oldest'"
            )

    @property
    def _is_strict(self) -> bool:
        return self._mode is OutfeedMode.ALL and self._when_full == "error"

    def _overwritten(self, count: int, *, latest_kept: bool) -> None:
        """Account for entries that did not fit in the buffer on the device."""
        if self._is_strict or (self._mode is OutfeedMode.LAST and not latest_kept):
            self._dropped += count
            raise OutfeedFullError(
                f"{count} entries did not fit in the {self._device_bytes:,} bytes that the queue "
                "has inside XLA, and are lost; the rest can still be dequeued. For a Keras model, "
                "call attach(model) after compile, which needs no such buffer. Otherwise dequeue "
                "more often, or raise device_bytes"
            )
        if self._mode is OutfeedMode.ALL:
            self._count_dropped(count)

    def _count_dropped(self, count: int) -> None:
        self._dropped += count
        if count and self._dropped == count:
            message = "the outfeed queue is full and drops its oldest entries; see queue.dropped"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _pull(self, source: str) -> None:
        if source in self._sources:
            self._sources[source]()

    def _sync(self) -> None:
        for source in list(self._sources):
            self._pull(source)
        with self._lock:
            self._land()

    def _land(self) -> None:
        if self._in_flight is None:
            return
        (block, phase), self._in_flight = self._in_flight, None
        columns = [
            (
                column.route.spec,
                _cost(Block(block.steps, [column])) // block.steps,
                [[unstack(leaf) for leaf in leaves] for leaves in column.fetch()],
            )
            for column in block.columns
        ]
        lane = self._entries.setdefault(phase, collections.deque())
        for step in range(block.steps):
            for spec, nbytes, replicas in columns:
                arrays = [[leaf[step] for leaf in leaves] for leaves in replicas]
                lane.append(Entry(next(self._order), nbytes, spec, arrays))
                self._bytes += nbytes
        self._latest = lane[-1].without_data()
        if self._mode is OutfeedMode.LAST:
            while len(lane) > 1:
                self._pop_oldest([lane])
        elif self._when_full == "drop_oldest":
            count = 0
            while self._bytes > self._max_bytes and self._pop_oldest(self._lanes(None)):
                count += 1
            self._count_dropped(count)


def _cost(block: Block) -> int:
    arrays = sum(max(1, len(leaves)) for column in block.columns for leaves in column.replicas)
    return sum(column.nbytes for column in block.columns) + OVERHEAD_BYTES * block.steps * arrays


def _parse_mode(mode: Any) -> OutfeedMode:
    # By name, so that Graphcore's own IPUOutfeedMode fits too.
    name = "ALL" if mode is None else getattr(mode, "name", mode)
    for known in OutfeedMode:
        if name in (known.name, known.name.lower(), known.value):
            return known
    raise ValueError(f"outfeed_mode must be OutfeedMode.ALL or OutfeedMode.LAST, got {mode!r}")
