"""Where a queue's entries wait on the host: bounded, thread-safe, and in the order of enqueuing."""

import collections
import heapq
import itertools
import math
import operator
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from . import tree
from .backlog import Backlog
from .entries import Chunk, join

# The chunks of one phase, oldest first.
PhaseChunks = collections.deque[Chunk]


class OutfeedFullError(RuntimeError):
    """A queue reached its limit. What it holds can still be dequeued."""


# Tracebacks and pickles then give the name under which users import it.
OutfeedFullError.__module__ = "trainrig.ipu_outfeed"


class Buffer:
    """The storage behind one `OutfeedQueue`. The back ends fill it, and the queue empties it.

    With `last_only`, it keeps the newest chunk of each phase, and has no limit. Otherwise it
    keeps everything up to `max_bytes`, and then either raises or, with `drop_oldest`, makes room.
    Wherever a reading method takes a phase, `None` means all of them.
    """

    def __init__(
        self, *, last_only: bool, drop_oldest: bool, max_bytes: int, device_bytes: int = 0
    ) -> None:
        self.last_only = last_only
        self.device_bytes = device_bytes
        # The structure of the latest `enqueue` that was called or traced; None before the first.
        self.spec: tree.Spec = None
        # The number of entries lost to a limit so far.
        self.dropped = 0
        # Whether it wants the entries of a step that is taken again for a diagnosis.
        self.takes_repeats = False

        self._max_bytes = max_bytes
        self._drops_oldest = drop_oldest and not last_only
        self._raises_when_full = not drop_oldest and not last_only

        self._home = _this_process()
        self._lock = threading.RLock()
        # Entries made outside a captured Keras execution have the phase None.
        self._chunks: dict[str | None, PhaseChunks] = {}
        self._bytes = 0
        self._arrivals = itertools.count()
        self._backlog = Backlog(Chunk.fetch)
        # The shapes and dtypes of the entry removed last, for the result of a drained queue.
        self._last_removed: Chunk | None = None
        self._sources: dict[str, Callable[[], None]] = {}

    # Entries that a framework still holds

    def add_source(self, framework: str, pull: Callable[[], None]) -> None:
        """Have `pull` called before each read, to bring in the entries that are on their way."""
        self._sources[framework] = pull

    def pull(self, framework: str) -> None:
        """Bring in the entries that one framework still holds, if any."""
        if framework in self._sources:
            self._sources[framework]()

    def sync(self) -> None:
        """Bring in all entries that are on their way, and move their arrays to the host."""
        for framework in list(self._sources):
            self.pull(framework)
        with self._lock:
            self._backlog.flush()

    # Writing

    def put(self, chunk: Chunk, phase: str | None) -> None:
        """Take an entry from code that is running now, and that an error can still stop."""
        # What XLA wrote to TensorFlow's ring buffer was enqueued earlier, so it goes first.
        self.pull("tensorflow")
        with self._lock:
            self.require_room(chunk.nbytes)
            self.receive([chunk], phase)

    def receive(self, chunks: Sequence[Chunk], phase: str | None) -> None:
        """Take the entries of steps that have already run, even past the limit.

        `chunks` has one chunk for each `enqueue` of a step, all over the same steps. Two enqueues
        over two steps, `[a0, a1]` and `[b0, b1]`, are stored as a0, b0, a1, b1.
        """
        self.require_home()
        if len(chunks) > 1 and chunks[0].steps > 1:
            chunks = _interleave(chunks)
        with self._lock:
            waiting = self._chunks.setdefault(phase, collections.deque())
            for chunk in chunks:
                chunk.order = next(self._arrivals)
                waiting.append(chunk)
                self._bytes += chunk.nbytes
                self._backlog.add(chunk, chunk.nbytes)
            if self.last_only:
                while len(waiting) > 1:
                    self._remove_oldest(waiting, waiting[0].steps)
            elif self._drops_oldest:
                self._drop_excess()

    def require_home(self) -> None:
        """Refuse an entry from another process, which has only a copy of this buffer."""
        if _this_process() != self._home:
            raise RuntimeError(
                "cannot enqueue from another process than the queue's, such as a data loader's "
                "worker, as the entry would stay there. Return the value with the batch, load "
                "with no worker processes, or make a queue in that process and read it there"
            )

    # The limits

    def require_room(self, nbytes: int = 0) -> None:
        """Raise `OutfeedFullError` if `nbytes` more would pass a limit that is meant to raise."""
        if self._raises_when_full and self._bytes + nbytes > self._max_bytes:
            raise OutfeedFullError(
                f"the outfeed queue needs {self._bytes + nbytes:,} bytes, over its limit of "
                f"{self._max_bytes:,}; its entries are kept. Dequeue more often (from a callback "
                "or another thread), raise max_bytes, or pass when_full='drop_oldest'"
            )

    def report_overwritten(self, count: int, *, latest_kept: bool) -> None:
        """Account for entries that did not fit in the ring buffer on the device."""
        if self._drops_oldest:
            self._count_dropped(count)
            return
        if self.last_only and latest_kept:  # nobody wanted the earlier ones
            return
        self.dropped += count
        raise OutfeedFullError(
            f"{count} entries did not fit in the {self.device_bytes:,} bytes that the queue "
            "has inside XLA, and are lost; the rest can still be dequeued. For a Keras model, "
            "call attach(model) after compile, which needs no such buffer. Otherwise dequeue "
            "more often, or raise device_bytes"
        )

    def _drop_excess(self) -> None:
        """Drop the oldest entries, of whichever phase, until the rest fit."""
        count = 0
        while self._bytes > self._max_bytes:
            waiting = self._with_oldest_entry(phase=None)
            if waiting is None:
                break
            oldest = waiting[0]
            excess_entries = math.ceil((self._bytes - self._max_bytes) / oldest.entry_bytes)
            steps = min(oldest.steps, excess_entries)
            self._remove_oldest(waiting, steps)
            count += steps
        self._count_dropped(count)

    def _count_dropped(self, count: int) -> None:
        is_first_loss = count > 0 and self.dropped == 0
        self.dropped += count
        if is_first_loss:
            message = "the outfeed queue is full and drops its oldest entries; see queue.dropped"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    # Reading

    def latest(self, phase: str | None, *, concatenate: bool) -> Any:
        """Return the newest entry, and leave it in place."""
        self.sync()
        with self._lock:
            chunks = _in_order(self._select(phase))
            if not chunks:
                raise ValueError("no entry has arrived yet; run a step before dequeuing")
            newest = chunks[-1]
            entry = newest.part(newest.steps - 1, newest.steps)
            if concatenate:
                return join([entry], concatenate=True)
            return entry.value(0)

    def take_all(self, phase: str | None, *, concatenate: bool) -> Any:
        """Remove the entries and return them joined. If they cannot be joined, they all stay."""
        self.sync()
        with self._lock:
            selected = self._select(phase)
            chunks = _in_order(selected)
            if not chunks:
                return join([self._empty_chunk()], concatenate=concatenate)
            joined = join(chunks, concatenate=concatenate)

            self._last_removed = chunks[-1].emptied()
            for waiting in selected:
                waiting.clear()
            self._bytes -= sum(chunk.nbytes for chunk in chunks)
            return joined

    def take_each(self, phase: str | None) -> Iterator[Any]:
        """Remove and yield one entry at a time, until none is waiting."""
        self.sync()
        while True:
            with self._lock:
                waiting = self._with_oldest_entry(phase)
                if waiting is None:
                    return
                oldest = waiting[0]
                value = oldest.value(0)
                if oldest.steps == 1:
                    self._last_removed = oldest.emptied()
                self._remove_oldest(waiting, 1)
            # Outside the lock, so that a slow reader does not hold up training.
            yield value

    def take_chunks(self) -> list[Chunk]:
        """Remove and return all the entries as they are stored."""
        self.sync()
        with self._lock:
            chunks = _in_order(self._select(phase=None))
            self._chunks.clear()
            self._bytes = 0
        return chunks

    def _empty_chunk(self) -> Chunk:
        """Return zero steps, with the best shapes and dtypes that are known."""
        other_phase = self._with_oldest_entry(phase=None)
        if other_phase is not None:
            return other_phase[0].emptied()
        if self._last_removed is not None:
            return self._last_removed
        # An enqueue was traced and has never run, so only its structure is known.
        leaves = [np.empty(0, np.float32) for _ in tree.paths(self.spec)]
        return Chunk(self.spec, [leaves], steps=0)

    def _select(self, phase: str | None) -> list[PhaseChunks]:
        """Return the chunks of each phase that was asked for."""
        if phase is None:
            return list(self._chunks.values())
        if phase in self._chunks:
            return [self._chunks[phase]]
        if self._chunks.get(None):
            raise ValueError(
                f"cannot pick phase {phase!r}: these entries came without one. Call attach(model) "
                "after compile; dequeue() with no phase returns the entries that are waiting"
            )
        return []

    def _with_oldest_entry(self, phase: str | None) -> PhaseChunks | None:
        """Return the chunks that begin with the oldest entry, or None if none is waiting."""
        not_empty = filter(None, self._select(phase))
        return min(not_empty, key=lambda waiting: waiting[0].order, default=None)

    def _remove_oldest(self, waiting: PhaseChunks, steps: int) -> None:
        """Remove the first `steps` entries of the first chunk, which has at least that many."""
        chunk = waiting.popleft()
        self._bytes -= steps * chunk.entry_bytes
        if steps < chunk.steps:
            waiting.appendleft(chunk.part(steps, chunk.steps))


def _this_process() -> tuple[int, bool]:
    """Return the id of this process, and whether it works for one of torch's data loaders.

    A spawned worker imports the user's module anew, and so makes its own copy of a global queue
    under its own id. It does that before it starts to work.
    """
    data = sys.modules.get("torch.utils.data")
    get_worker_info = getattr(data, "get_worker_info", None)  # absent until torch is loaded
    return os.getpid(), get_worker_info is not None and get_worker_info() is not None


def _interleave(chunks: Sequence[Chunk]) -> list[Chunk]:
    """Split chunks over the same steps into single entries, in the order they were enqueued."""
    entries = []
    for step in range(chunks[0].steps):
        for chunk in chunks:
            entries.append(chunk.part(step, step + 1))
    return entries


def _in_order(phases: Sequence[PhaseChunks]) -> list[Chunk]:
    """Merge the chunks of several phases in the order of their arrival."""
    return list(heapq.merge(*phases, key=operator.attrgetter("order")))
