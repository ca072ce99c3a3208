"""The queue on the host: bounded, thread-safe, and in the order of enqueuing."""

import collections
import enum
import heapq
import itertools
import math
import numbers
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Literal, NoReturn

import numpy as np

from . import _staging, _tree
from ._backlog import Backlog
from ._block import Block, Column, Route
from ._entries import Run, join
from ._keras_private import building_symbolically
from ._tensorflow_private import no_autograph

Phase = Literal["train", "validation", "predict"]
Lane = collections.deque[Run]
PHASES = ("train", "validation", "predict")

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
        for name, size in (("max_bytes", max_bytes), ("device_bytes", device_bytes)):
            if not isinstance(size, numbers.Real):
                raise TypeError(f"{name} must be a number of bytes, got {size!r}")
        if not max_bytes > 0:
            raise ValueError(f"max_bytes must be positive, got {max_bytes!r}")
        if not 1024 <= device_bytes < 2**31:
            raise ValueError(f"device_bytes must be from 1 KiB to under 2 GiB, got {device_bytes}")
        self._max_bytes, self._device_bytes = max_bytes, int(device_bytes)
        self._when_full = when_full
        self._key = f"queue {next(_keys)}"
        by_key[self._key] = self

        self._lock = threading.RLock()
        self._runs: dict[str | None, Lane] = {}  # by phase
        self._backlog = Backlog(Run.fetch)
        self._order = itertools.count()
        self._bytes = self._dropped = 0
        self._spec: _tree.Spec = None
        self._when_empty: Column | None = None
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

    @no_autograph
    def enqueue(self, tensors: Any) -> None:
        """Add one entry: a tensor or number, or dicts, lists and tuples of them.

        In compiled code the entry is added each time that the code runs. No gradient flows back.
        """
        if not building_symbolically():
            _staging.send(self, tensors)

    def dequeue(self, *, phase: Phase | None = None, concatenate: bool = False) -> Any:
        """Remove all entries, or those of one phase, and return them in the enqueued structure.

        Arrays are `[steps, ...]`, or `[steps, replicas, ...]` with several replicas in this
        process. `concatenate=True` joins steps and replicas along the batch axis, which also
        takes a ragged last batch. If the entries cannot be joined, they stay in the queue.
        In mode LAST, the result is the latest entry, which stays until a newer one arrives.
        """
        _check_phase(phase)
        if not self.enqueued:
            raise ValueError(
                "nothing was ever enqueued on this queue; run a step first, or check "
                "queue.enqueued. A wrapped loss or metric must be the one given to compile"
            )
        self._sync()
        with self._lock:
            lanes = self._lanes(phase)
            runs = list(heapq.merge(*lanes, key=lambda run: run.order))
            if self._mode is OutfeedMode.LAST:
                if not runs:
                    raise ValueError("no entry has arrived yet; run a step before dequeuing")
                last = runs[-1].part(runs[-1].steps - 1, runs[-1].steps)
                return join([last.column], concatenate=True) if concatenate else last.value(0)
            joined = join([run.column for run in runs] or [self._empty()], concatenate=concatenate)
            if runs:
                self._when_empty = runs[-1].emptied()
            for lane in lanes:
                lane.clear()
            self._bytes -= sum(run.nbytes for run in runs)
            return joined

    def steps(self, *, phase: Phase | None = None) -> Iterator[Any]:
        """Remove and yield one entry at a time, of one phase or of all, until none is left."""
        if self._mode is OutfeedMode.LAST:
            raise ValueError("a queue in mode LAST holds no history to iterate; call dequeue()")
        _check_phase(phase)
        return self._drain(phase)

    def __iter__(self) -> Iterator[Any]:
        return self.steps()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an OutfeedQueue cannot be copied or pickled; dequeue its entries to store them. To "
            "copy a model that enqueues, have it reach the queue through a function or a global"
        )

    def _drain(self, phase: str | None) -> Iterator[Any]:
        self._sync()
        while True:
            with self._lock:
                if (lane := _oldest(self._lanes(phase))) is None:
                    return
                value = lane[0].value(0)
                if lane[0].steps == 1:
                    self._when_empty = lane[0].emptied()
                self._remove(lane, 1)
            yield value

    def _empty(self) -> Column:
        if lane := _oldest(self._lanes(None)):
            return lane[0].emptied()
        unknown = [np.empty(0, np.float32) for _ in _tree.paths(self._spec)]
        return self._when_empty or Column(Route(None, self._spec), [unknown])

    def _lanes(self, phase: str | None) -> list[Lane]:
        if phase is None:
            return list(self._runs.values())
        if self._runs.get(None) and phase not in self._runs:
            raise ValueError(
                f"cannot pick phase {phase!r}: these entries came without one. Call attach(model) "
                "after compile; dequeue() with no phase returns the entries that are waiting"
            )
        return [self._runs[phase]] if phase in self._runs else []

    def _remove(self, lane: Lane, steps: int) -> None:
        run = lane.popleft()
        self._bytes -= steps * run.entry_bytes
        if steps < run.steps:
            lane.appendleft(run.part(steps, run.steps))

    # The rest is for the transports.

    def _expect(self, spec: _tree.Spec) -> None:
        self._spec = spec

    def _put(self, block: Block) -> None:
        """Take one entry from code that is running now, and that an error can still stop."""
        self._pull("tensorflow")
        with self._lock:
            self._require_room(sum(Run(column, 1).nbytes for column in block.columns))
            self._receive(block, _staging.current_phase())

    def _receive(self, block: Block, phase: str | None) -> None:
        """Take entries of steps that have already run, even past the limit."""
        runs = [Run(column, block.steps) for column in block.columns]
        if len(runs) > 1 and block.steps > 1:
            runs = [run.part(step, step + 1) for step in range(block.steps) for run in runs]
        with self._lock:
            lane = self._runs.setdefault(phase, collections.deque())
            for run in runs:
                run.order = next(self._order)
                lane.append(run)
                self._bytes += run.nbytes
                self._backlog.add(run, run.nbytes)
            if self._mode is OutfeedMode.LAST:
                while len(lane) > 1:
                    self._remove(lane, lane[0].steps)
            elif self._when_full == "drop_oldest":
                self._drop_oldest()

    def _drop_oldest(self) -> None:
        count = 0
        while self._bytes > self._max_bytes and (lane := _oldest(self._lanes(None))):
            excess = math.ceil((self._bytes - self._max_bytes) / lane[0].entry_bytes)
            steps = min(lane[0].steps, excess)
            self._remove(lane, steps)
            count += steps
        self._count_dropped(count)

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
            self._backlog.clear()


def _oldest(lanes: list[Lane]) -> Lane | None:
    return min(filter(None, lanes), key=lambda lane: lane[0].order, default=None)


def _check_phase(phase: object) -> None:
    if phase is not None and phase not in PHASES:
        raise ValueError(f"phase must be one of {PHASES} or None, got {phase!r}")


def _parse_mode(mode: Any) -> OutfeedMode:
    # By name, so that Graphcore's own IPUOutfeedMode fits too.
    name = "ALL" if mode is None else getattr(mode, "name", mode)
    for known in OutfeedMode:
        if name in (known.name, known.name.lower(), known.value):
            return known
    raise ValueError(f"outfeed_mode must be OutfeedMode.ALL or OutfeedMode.LAST, got {mode!r}")
