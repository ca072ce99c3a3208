"""`Window`: record some steps of the loop that is most likely the training loop."""

import contextlib
import operator
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from .. import _labels
from .._annotations.span import StepTraceContext
from .._files import TraceError, output_path, replacing
from .._frameworks import registry
from .._frameworks.adapter import Options
from .._recording.thread_exit import call_when_thread_ends
from .loop import Evidence, Loop

if TYPE_CHECKING:
    from .._recording.session import Session

# A loop is over once the others, such as an evaluation, have passed this many more boundaries than
# in any of its earlier steps. Without a limit, the recording would grow as long as the program ran.
_BOUNDARIES_TO_BE_OVER = 200


def check_counts(skip: int, steps: int) -> None:
    """Raise unless these are numbers of steps to skip and to record."""
    if operator.index(skip) < 0 or operator.index(steps) < 1:
        raise ValueError(f"expected skip >= 0 and steps >= 1, got skip={skip} and steps={steps}")


class Window:
    """Records `steps` steps after the first `skip`, and writes them to `path`.

    If a likelier loop turns up later, its steps are recorded too, and replace the file. No method
    raises in the program: `result` tells what went wrong.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        skip: int,
        steps: int,
        memory: bool,
        on_complete: Callable[[Path, Loop], object] | None = None,
    ) -> None:
        check_counts(skip, steps)
        self.rank: int | None = None  # of this process, in a job that has several
        self._path = output_path(path).absolute()  # the program may change the working folder
        self._skip, self._steps = skip, steps
        self._options = Options(modules=True, memory=memory)
        self._on_complete = on_complete
        self._process = os.getpid()
        self._busy = threading.Lock()

        self._closed = False
        self._boundaries = 0  # of all loops
        self._likeliest: Loop | None = None  # of all loops so far
        self._written: Path | None = None
        self._failure: Exception | None = None

        # The loop being recorded, or the last one that was.
        self._loop: Loop | None = None
        self._first = 0
        self._session: Session | None = None
        self._thread = 0
        self._step: StepTraceContext | None = None  # the span that is open
        self._cleanup = contextlib.ExitStack()

    def boundary(self, loop: Loop, *, next_begins: bool = True) -> None:
        """Take note that `loop.done` steps are over, and that the next one begins, or may later."""
        self._guarded(lambda: self._advance(loop, next_begins=next_begins))

    def close(self, *, keep_last: bool = False) -> None:
        """Write what has been recorded.

        What follows a loop's last boundary is no step. `keep_last` keeps it, as after an error.
        """
        self._guarded(lambda: self._finish(keep_last=keep_last))
        self._closed = True

    def is_marking(self) -> bool:
        """Whether the annotation being entered is the window's own mark of a step."""
        return self._busy.locked() and self._is_recorded_thread()

    def result(self) -> Path:
        """Return the file, or raise TraceError with the reason why there is none."""
        if self._failure is not None:
            raise TraceError(f"the recording failed: {self._failure}") from self._failure
        if self._written is not None:
            return self._written
        if self._session is not None:
            raise TraceError(
                "nothing was written, since the thread being recorded is still running"
            )
        if self._likeliest is None or not self._likeliest.done:
            raise TraceError(
                "found no steps: no optimiser, gradient, compiled function or model was called; "
                "put each step in a StepTraceContext, or use record()"
            )
        raise TraceError(
            f"nothing was recorded, since the program ended after {self._likeliest.done} steps "
            f"({self._likeliest.description}) and the first {self._skip} are skipped; "
            "lower --skip, or a callback's `skip`"
        )

    def _guarded(self, action: Callable[[], None]) -> None:
        # A forked worker has a copy of this object. The lock keeps out other threads, and the
        # annotations that the action itself enters.
        if self._closed or os.getpid() != self._process or not self._busy.acquire(blocking=False):
            return
        try:
            if self._failure is None and (not self._session or self._is_recorded_thread()):
                action()
        except Exception as error:
            self._failure = error
            session, self._session = self._session, None
            if session is not None:
                with contextlib.suppress(Exception):  # the first error is the one to report
                    session.stop()
        finally:
            self._busy.release()

    def _is_recorded_thread(self) -> bool:
        return self._thread == threading.get_ident()

    def _advance(self, loop: Loop, *, next_begins: bool) -> None:
        if _likelihood(loop) > _likelihood(self._likeliest):
            self._likeliest = loop
        self._boundaries += 1
        if loop.last_boundary:
            loop.longest_gap = max(loop.longest_gap, self._boundaries - loop.last_boundary)
        previous, loop.last_boundary = loop.last_boundary, self._boundaries

        if loop is not self._loop:
            if next_begins and self._should_record(loop, previous):
                self._finish()
                self._start(loop)
            elif self._loop is not None and self._is_over(self._loop):
                self._finish()
        if self._session is not None and _labels.GAVE_WAY in self._session.notes:
            self._finish()
        if loop is self._loop and self._session is not None:
            self._end_step()
            if loop.done - self._first >= self._steps:
                self._finish()
            elif next_begins and loop.evidence is not Evidence.MARK:
                self._step = StepTraceContext(loop.name, loop.done).__enter__()

    def _is_over(self, loop: Loop) -> bool:
        return self._boundaries - loop.last_boundary > loop.longest_gap + _BOUNDARIES_TO_BE_OVER

    def _should_record(self, loop: Loop, previous_boundary: int) -> bool:
        likeliest, current = self._likeliest, self._loop
        if loop.done < self._skip:
            return False
        if likeliest is not None and likeliest.done > 1 and likeliest.priority > loop.priority:
            return False
        if current is None or loop.priority > current.priority:
            return True
        # A loop that has not repeated, such as a warm-up, gives way to one that does meanwhile.
        has_repeated = current.done > max(self._first, 1)
        is_alike = loop.evidence is current.evidence
        return is_alike and not has_repeated and previous_boundary > current.last_boundary

    def _start(self, loop: Loop) -> None:
        from .._recording.session import start_here

        frameworks = None if loop.framework is None else [loop.framework]
        self._loop, self._first, self._thread = loop, loop.done, threading.get_ident()
        self._session = start_here(frameworks, self._options)
        self._cleanup.callback(call_when_thread_ends(lambda: self._guarded(self._finish)))

    def _end_step(self) -> None:
        step, self._step = self._step, None
        if step is not None:
            step.__exit__(None, None, None)

    def _finish(self, *, keep_last: bool = False) -> None:
        session, loop = self._session, self._loop
        if session is None or loop is None:
            return
        count = loop.done - self._first
        unfinished = loop.name if self._step is not None and not keep_last else None
        if self._step is not None and keep_last:
            session.notes.append(
                f"{_labels.LACKS}the rest of step {loop.done}, in which the program failed or "
                "exited; that part of a step counts as a whole one in the means"
            )
        self._end_step()
        if not keep_last:  # after an error, the work under way may never end
            session.drain()
        session.notes += self._notes(loop, count, is_cut_short=_labels.GAVE_WAY in session.notes)
        self._session = None
        self._cleanup.close()
        space = session.stop(without_last=unfinished)
        if count or keep_last:
            self._write(space, session.frameworks)
            if count >= self._steps and self._on_complete and self._written:
                self._on_complete(self._written, loop)

    def _notes(self, loop: Loop, count: int, *, is_cut_short: bool) -> list[str]:
        notes = []
        if loop.evidence < Evidence.TRAINER:
            notes.append(
                f"{_labels.STEPS_ARE}{loop.description}, with all that comes before it; "
                "to choose another, put each step in a StepTraceContext"
            )
        if count < self._steps and not is_cut_short:
            notes.append(
                f"{_labels.LACKS}{self._steps - count} of the {self._steps} steps that were asked "
                "for, since the loop ended; what ran after its last step may be among the ops"
            )
        return notes

    def _write(self, space: bytes, frameworks: tuple[str, ...]) -> None:
        path = self._path
        for name in frameworks:
            if (rank := registry.adapters[name].rank()) is not None:
                self.rank = rank
                stem, dot, suffixes = self._path.name.partition(".")
                path = self._path.with_name(f"{stem}.rank{rank}{dot}{suffixes}")
        with replacing(path) as file:
            file.write(space)
        self._written = path


def _likelihood(loop: Loop | None) -> tuple[object, ...]:
    """Order loops by whether they have repeated, and then by priority."""
    return () if loop is None else (min(loop.done, 2), loop.priority)
