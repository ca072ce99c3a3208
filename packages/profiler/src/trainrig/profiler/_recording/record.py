"""`record`: profile a block of the program."""

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from .._files import output_path, replacing
from .._formats.trace import Trace, parse_trace
from .._frameworks import registry
from .._frameworks.adapter import Options
from .session import Session, start_here


class Recording:
    """What `record` yields. `frameworks` names the profilers that run, and `path` the file.

    It ends with its `with` block, or earlier with `close()`.
    """

    # A running session is not pickled, so a copy starts from this default.
    _session: Session | None = None

    def __init__(self, path: Path | None, session: Session) -> None:
        self.path = path
        self.frameworks = session.frameworks
        self._session = session
        self._data: bytes | None = None  # the XSpace; pickles hold it under this name

    @functools.cached_property
    def trace(self) -> Trace:
        """The recorded trace, once the recording has ended."""
        if self._data is None:
            raise RuntimeError(
                "the trace exists only after the `with record(...)` block has ended, "
                "or after close()"
            )
        return parse_trace(self._data, str(self.path or "recording"))

    def close(self) -> None:
        """Wait for the work under way, stop recording and write the file, if not done already."""
        try:
            if self._session is not None and not self._session.inherited:
                self._session.drain()
        finally:
            self._stop()

    def _stop(self) -> None:
        session = self._session
        if session is None or session.inherited:
            return
        if session.thread not in (None, threading.get_ident()):
            raise RuntimeError(
                "torch's profiler can be stopped only by the thread that started it; "
                "end the recording there"
            )
        self._session = None
        self._data = session.stop()
        if self.path:
            with replacing(self.path) as file:
                file.write(self._data)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if kind is None:
            self.close()
        else:
            self._stop()  # after an error or Ctrl-C, the work under way may never end

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path, "frameworks": self.frameworks, "_data": self._data}


@contextlib.contextmanager
def record(
    path: str | os.PathLike[str] | None = None,
    *,
    frameworks: Iterable[str] | None = None,
    python_tracer: bool = False,
    shapes: bool = True,
    memory: bool = False,
    modules: bool = False,
) -> Iterator[Recording]:
    """Profile the block, and write one `.xplane.pb` file at `path`, even if the block raises.

    `frameworks` picks among "jax", "tensorflow" and "torch"; the default is all that are
    imported. `python_tracer` adds every Python call, which slows call-heavy code severalfold.
    With no `path`, the trace stays in memory.

    torch is recorded on this thread alone, and on those of its backward pass; the trace says which
    others it lacks. `shapes` keeps the inputs of its ops, without which there are no FLOPs and
    `diff` cannot count a larger batch. `modules` adds a span for each call of a module. `memory`
    adds its allocations, and JAX's live arrays after each step.

    >>> import jax
    >>> from trainrig.profiler import TraceContext
    >>> with record("run.xplane.pb", frameworks=["jax"]) as recording:
    ...     with TraceContext("work", items=3):
    ...         pass
    >>> [event.metadata for event in recording.trace.events("work")]
    [{'items': 3}]
    """
    # Absolute, since the block may change the working folder.
    target = None if path is None else output_path(path).absolute()
    options = Options(python_tracer=python_tracer, shapes=shapes, memory=memory, modules=modules)
    session = start_here(frameworks, options)
    imported_before = set(registry.discover())

    with Recording(target, session) as recording:
        yield recording

    imported_late = set(registry.discover()) - imported_before
    if frameworks is None and imported_late:
        warnings.warn(
            f"{' and '.join(sorted(imported_late))} was imported inside the block and is not in "
            "the trace; import it before record()",
            RuntimeWarning,
            stacklevel=3,  # past contextlib
        )
