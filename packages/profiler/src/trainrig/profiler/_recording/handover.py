"""Have the training thread start and stop torch's profiler for a capture.

torch's profiler is safe only on the thread that it records, so the server's thread cannot run it.
The server asks instead, and the program acts at its next *boundary*: where it enters or leaves an
annotation, ends an optimiser's step, or calls a model. Nothing here may raise in the program.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

from .. import _labels
from .._annotations import span
from .._formats.from_kineto import nothing_recorded
from .._frameworks import lookup, registry, torch_boundaries, torch_private
from .._frameworks.adapter import Adapter, Options, Recorder
from . import unseen
from .thread_exit import call_when_thread_ends

# How long the server waits for a boundary: at the least to start, and at the most to stop.
START_SECONDS = 10.0
_STOP_SECONDS = 60.0
# A loader's thread has annotations and modules too. So these count on any thread but the main one
# only after this long, while a step's mark or an optimiser counts at once.
_OTHER_THREADS_SECONDS = 2.0
# A marked step is left to end, unless it takes this much longer.
_STEP_SECONDS = 10.0

NO_STEP = (
    "no thread began a step: torch's profiler starts at a StepTraceContext or another annotation, "
    "at an optimiser's step, or at the call of a module; capture while the program is working"
)
_NO_LAST_STEP = (
    f"the thread that it recorded reached no further step within {_STOP_SECONDS:g} s, and only "
    "that thread can stop torch's profiler; capture while the program is working"
)

_this_thread = threading.local()  # holds the handover whose profiler runs on it


def prepare() -> None:
    """Do on the program's own thread what would be a race on the server's."""
    if "torch" in registry.discover():
        try:
            torch_boundaries.hook_optimizers()
        except RuntimeError as problem:
            lookup.warn(problem)


def finish_here() -> None:
    """Stop the profiler of a capture if it runs on this thread, which has no more steps to do."""
    handover = getattr(_this_thread, "handover", None)
    if handover is not None:
        handover.halt()


class Handover:
    """torch's profiler in one capture. The server's thread calls `arm`, and later `stop`."""

    def __init__(self) -> None:
        self.waiting = False  # for a thread to start the profiler
        self.failure = ""  # why there is nothing of torch's in the trace
        self._claiming = threading.Lock()
        self._halted = threading.Event()
        self._running = contextlib.ExitStack()
        self._recorder: Any = None
        self._thread: int | None = None
        self._process = os.getpid()
        self._open_steps = 0
        self._asked_to_stop: float | None = None

    def arm(self, adapter: Adapter, options: Options, notes: list[str]) -> Recorder:
        """Start the profiler at the next boundary."""
        self._adapter, self._options, self._notes = adapter, options, notes
        self._armed = time.monotonic()
        with contextlib.ExitStack() as watching:
            watching.enter_context(span.watching(self._around_annotation))
            watching.enter_context(torch_boundaries.watching(self._boundary))
            self._watching = watching.pop_all()
        self.waiting = True
        return self

    def stop(self) -> bytes:
        """Stop the profiler at the next boundary, and return a serialised XSpace."""
        with self._claiming:
            never_started, self.waiting = self.waiting, False
        if never_started:
            self._watching.close()
            self.failure = NO_STEP
        else:
            self._asked_to_stop = time.monotonic()
            # If this wait is in vain, the thread still stops its profiler when it comes by.
            if not self._halted.wait(_STOP_SECONDS):
                self.failure = _NO_LAST_STEP
        if self.failure:
            self._notes.append(f"{_labels.LACKS}torch's ops, since {self.failure}")
            return nothing_recorded()
        space: bytes = self._recorder.stop()
        return space

    @contextlib.contextmanager
    def _around_annotation(self, name: str, metadata: Mapping[str, object]) -> Iterator[None]:
        is_step = "step_num" in metadata
        self._boundary(is_step=is_step)
        counted = is_step and self._thread == threading.get_ident()
        self._open_steps += counted
        try:
            yield
        finally:
            self._open_steps -= counted
            if self._thread is not None:
                self._boundary(is_step=is_step)

    def _boundary(self, *, is_step: bool) -> None:
        if self.waiting:
            is_main = threading.current_thread() is threading.main_thread()
            if is_step or is_main or time.monotonic() > self._armed + _OTHER_THREADS_SECONDS:
                self._start()
        elif self._asked_to_stop is not None and self._thread == threading.get_ident():
            overdue = time.monotonic() > self._asked_to_stop + _STEP_SECONDS
            if (overdue or not self._open_steps) and not torch_private.in_backward():
                self.halt()

    def _start(self) -> None:
        # In a forked worker the lock may be held for ever, so the process is checked first.
        if os.getpid() != self._process or torch_private.in_backward():
            return
        with self._claiming:
            if not self.waiting:
                return
            self._thread = threading.get_ident()
            try:
                if self._adapter.recording():
                    raise RuntimeError("the program has started its own")
                self._running.enter_context(unseen.noting_threads(self._notes))
                self._recorder = self._adapter.start(self._options, self._notes)
                self._running.callback(self._recorder.halt)
            except Exception as error:
                self.failure = f"torch's profiler did not start: {error}"
            finally:
                self.waiting = False
        if self._recorder is None:
            self.halt()
            return
        # The thread may end, or the program exit, before another boundary.
        self._running.callback(call_when_thread_ends(self.halt))
        _this_thread.handover = self
        self._running.callback(vars(_this_thread).clear)

    def halt(self) -> None:
        """Stop the profiler, if this is its thread."""
        if self._thread != threading.get_ident() or os.getpid() != self._process:
            return
        self._thread = None
        try:
            with self._watching:
                self._running.close()
        except Exception as error:
            self.failure = f"torch's profiler did not stop: {error}"
        finally:
            self._halted.set()
