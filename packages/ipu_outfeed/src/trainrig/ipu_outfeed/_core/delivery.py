"""Hands entries with concrete values to their sinks, marked with the phase that made them."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from . import arrays, stack
from .block import Block
from .buffer import Buffer
from .entries import Chunk
from .routes import Entry, Route


@dataclass
class Collected:
    """What a step that runs in Python has sent."""

    phase: str
    entries: list[Entry] = field(default_factory=list)
    """Those for recorders, which take whole steps only."""
    buffers: set[Buffer] = field(default_factory=set)
    """The queues that it has fed. Their entries are not held back, so that they stay in order with
    those from other threads, such as the one in which torch runs a backward pass on a GPU."""


# `_thread.collected` belongs to this thread's innermost `collecting` block, if there is one.
_thread = threading.local()
# The phases of the Keras executions under way. Host callbacks run on the frameworks' own
# threads, so this cannot be per thread.
_phases: list[str] = []
# The threads that are in a `repeating` block.
_repeating: list[threading.Thread] = []


def deliver(route: Route, leaves: Sequence[Any]) -> None:
    """Hand over a copy of one entry: to its queue, or to the step being collected."""
    copies = list(map(arrays.snapshot, leaves))
    collected: Collected | None = getattr(_thread, "collected", None)
    buffer = route.sink.buffer
    if buffer is None:
        if collected is not None:
            collected.entries.append(Entry(route, copies))
        return

    chunk = Chunk(route.spec, [arrays.one_step(copies)], steps=1)
    if collected is None:
        put(buffer, chunk)
    elif not _is_repeat(buffer):
        # Even a full queue takes it, since an error here would leave the step half done.
        buffer.receive([chunk], collected.phase)
        collected.buffers.add(buffer)


def put(buffer: Buffer, chunk: Chunk) -> None:
    """Put an entry in its queue, from code that is running now."""
    if not _is_repeat(buffer):
        buffer.put(chunk, current_phase())


def chunks_by_queue(block: Block) -> dict[Buffer, list[Chunk]]:
    """Sort a block's columns by the queue that they are for, leaving out those for recorders."""
    found: dict[Buffer, list[Chunk]] = {}
    for column in block.columns:
        buffer = column.route.sink.buffer
        if buffer is not None:
            found.setdefault(buffer, []).append(block.chunk_of(column))
    return found


@contextlib.contextmanager
def collecting(phase: str) -> Iterator[Collected]:
    """Gather what this thread sends while it takes one step of `phase`."""
    outer = getattr(_thread, "collected", None)
    _thread.collected = Collected(phase)
    try:
        yield _thread.collected
    finally:
        _thread.collected = outer


@contextlib.contextmanager
def repeating() -> Iterator[None]:
    """Drop the entries of steps that this thread takes again, since their queues have them."""
    _repeating.append(threading.current_thread())
    try:
        yield
    finally:
        _repeating.remove(threading.current_thread())


def _is_repeat(buffer: Buffer) -> bool:
    if not _repeating or buffer.takes_repeats:
        return False
    return threading.current_thread() in _repeating or stack.in_a_frameworks_thread()


@contextlib.contextmanager
def running(phase: str) -> Iterator[None]:
    """Give `phase` to the entries that reach a queue directly while the block runs."""
    _phases.append(phase)
    try:
        yield
    finally:
        _phases.remove(phase)


def current_phase() -> str | None:
    """Return the phase under way, or None if there is none or it is in doubt.

    If one thread trains while another evaluates, an entry could be from either, and gets no phase.
    """
    phases = set(_phases)
    if len(phases) == 1:
        return phases.pop()
    return None


def replaying_a_metric() -> bool:
    """Whether this thread is running a batch through a metric for the second time.

    Unlike `repeating`, this acts on code as it is traced: an enqueue there is left out.
    """
    return bool(getattr(_thread, "replaying", False))


def set_replaying_a_metric(*, on: bool) -> None:
    """Begin or end such a replay. A context manager would be more than torch.compile can trace."""
    _thread.replaying = on
