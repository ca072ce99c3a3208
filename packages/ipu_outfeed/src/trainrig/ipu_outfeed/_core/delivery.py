"""Hands entries with concrete values to their sinks, marked with the phase that made them."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from . import arrays
from .block import Block
from .buffer import Buffer
from .entries import Chunk
from .routes import Entry, Route

# `_thread.entries` is the list of the innermost `collecting` block of this thread, if there is one.
_thread = threading.local()
# The phases of the Keras executions under way. Host callbacks run on the frameworks' own
# threads, so this cannot be per thread.
_phases: list[str] = []


def deliver(route: Route, leaves: Sequence[Any]) -> None:
    """Hand over a copy of one entry: to the step being collected, or else straight to its queue."""
    copies = list(map(arrays.snapshot, leaves))
    collected = getattr(_thread, "entries", None)
    if collected is not None:
        collected.append(Entry(route, copies))
    elif route.sink.buffer is not None:
        chunk = Chunk(route.spec, [arrays.one_step(copies)], steps=1)
        route.sink.buffer.put(chunk, current_phase())


def chunks_by_queue(block: Block) -> dict[Buffer, list[Chunk]]:
    """Sort a block's columns by the queue that they are for, leaving out those for recorders."""
    found: dict[Buffer, list[Chunk]] = {}
    for column in block.columns:
        buffer = column.route.sink.buffer
        if buffer is not None:
            found.setdefault(buffer, []).append(block.chunk_of(column))
    return found


@contextlib.contextmanager
def collecting() -> Iterator[list[Entry]]:
    """Gather the concrete values that this thread sends, in place of delivering them."""
    outer = getattr(_thread, "entries", None)
    _thread.entries = []
    try:
        yield _thread.entries
    finally:
        _thread.entries = outer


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
