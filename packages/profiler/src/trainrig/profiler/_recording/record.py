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
    """What `record` yields. It ends with its `with` block, or earlier with `close()`.

    Attributes:
        path: The absolute path of the file, or None if the trace stays in memory.
        frameworks: The names of the frameworks whose profilers run.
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
        """The recorded `Trace`. Before the recording has ended, this raises RuntimeError."""
        if self._data is None:
            raise RuntimeError(
                "the trace exists only after the `with record(...)` block has ended, "
                "or after close()"
            )
        return parse_trace(self._data, str(self.path or "recording"))

    def close(self) -> None:
        """Wait for the work under way, stop recording and write the file, if not done already.

        Raises:
            RuntimeError: If torch is being recorded, and another thread started the recording.
            TraceError: If the trace is past 2 GB.
        """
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
    """Profile a `with` block, with all of its frameworks on one clock and in one file.

    >>> import jax
    >>> from trainrig.profiler import TraceContext
    >>> with record("run.xplane.pb", frameworks=["jax"]) as recording:
    ...     with TraceContext("work", items=3):
    ...         pass
    >>> [event.metadata for event in recording.trace.events("work")]
    [{'items': 3}]

    JAX and TensorFlow are recorded on all threads. torch's ops are recorded on this thread and
    those of its backward pass, and a `record_function` that is still open ends with the recording.
    No other process is recorded. The trace's `warnings` name the threads and workers that it lacks.

    JAX runs ahead of its devices, so this waits for every array that is still being computed,
    before it starts and when the block ends without an error. Keep the last step's result in a
    variable, since work whose result was dropped cannot be waited for.

    For the length of the block, this wraps some of the frameworks' functions, such as those that
    read a value from the device, and it silently turns on `jax_explain_cache_misses`. That is how
    a summary can name a host sync and the cause of a recompile.

    Each of the last four options lengthens the steps, and the time that it takes to stop.

    Args:
        path: The `.xplane.pb` file to write, atomically, even if the block raises. With None, the
            trace stays in memory.
        frameworks: Any of "jax", "tensorflow" and "torch". The default is all that are imported
            when the block starts. NVIDIA's tracing library serves one profiler in a process, so on
            a GPU name the one that uses it.
        python_tracer: Add every Python call, which slows call-heavy code severalfold. torch needs
            it for source lines. Of several frameworks only the first has it, in the order above.
        shapes: Keep the inputs of torch's ops. Without them there are no FLOPs, and `diff` cannot
            count a larger batch. JAX's traces always have them.
        memory: In torch, add every allocation and release. In JAX, add the size of the live arrays
            after each marked step. In TensorFlow on a CPU, add the process's resident memory after
            each marked step, on Linux only. Of several frameworks, only torch has it, or else the
            first.
        modules: Add a span for each call of a torch module, named by its path in the model. Once
            `torch.compile` has compiled anything it adds none, since they would cause a recompile.

    Yields:
        The `Recording`, whose `trace` is ready once the block has ended.

    Raises:
        RuntimeError: If no framework is imported, if another recording or a capture is running, or
            if the framework's own profiler is.
        ValueError: If a framework's name is unknown.
        ImportError: If a named framework is not installed.
        OSError: If `path` cannot be written or looks like a URL. That is checked before the block.
        TraceError: If the trace is past 2 GB.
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
