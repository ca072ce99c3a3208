"""Run the frameworks' profilers together and keep what they record as one XSpace."""

import contextlib
import functools
import importlib
import os
import threading
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from . import _frameworks, _load, _merge
from ._files import TraceError, check_writable, replacing
from ._trace import Trace

_one_at_a_time = threading.Lock()


def choose(names: Iterable[str] | None = None) -> dict[str, _frameworks.Adapter]:
    """Return the adapters of the named frameworks, or of all that are imported."""
    wanted = [names] if isinstance(names, str) else list(names or ())
    for name in wanted:
        if name not in _frameworks.NAMES:
            raise ValueError(f"unknown framework {name!r}; choose from {_frameworks.NAMES}")
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise ImportError(
                f"recording {name} needs it installed: pip install 'trainrig-profiler[{name}]'"
            ) from error
    loaded = _frameworks.discover()
    chosen = {n: loaded[n] for n in _frameworks.NAMES if n in loaded and n in (wanted or loaded)}
    if not chosen or set(wanted) - set(chosen):
        raise RuntimeError(
            "there is no profiler to record with: import jax, tensorflow or torch first "
            "(the extras of the same names install supported versions)"
        )
    return chosen


class Session:
    """The profilers of the chosen frameworks, running from construction until `stop`."""

    def __init__(self, chosen: dict[str, _frameworks.Adapter], python_tracer: bool) -> None:
        self.frameworks = tuple(chosen)
        self._spaces: list[bytes] = []
        self._route = _frameworks.Route(list(chosen.values()))
        if not _one_at_a_time.acquire(blocking=False):
            raise RuntimeError("a recording or a capture is already running; one runs at a time")
        with contextlib.ExitStack() as stack:
            stack.callback(_one_at_a_time.release)
            stack.callback(setattr, _frameworks, "route", None)
            _frameworks.route = self._route
            # The first framework, which gets the annotations, starts last and stops first.
            for name, adapter in reversed(chosen.items()):
                if adapter.recording():
                    raise RuntimeError(
                        f"{name}'s profiler is already running; stop it first, "
                        "or leave it out with record(frameworks=...)"
                    )
                # Python has one profiling hook, so only one framework can trace calls.
                recorder = adapter.start(python_tracer and name == self.frameworks[0])
                stack.callback(self._collect, name, recorder)
            self._route.mark_thread()
            self._running = stack.pop_all()

    def _collect(self, name: str, recorder: _frameworks.Recorder) -> None:
        if not (space := recorder.stop()):
            raise TraceError(
                f"{name} returned an empty trace, as it does past protobuf's limit of 2 GB; "
                "record fewer steps"
            )
        self._spaces.append(space)

    def stop(self) -> bytes:
        self._running.close()
        return _merge.merge(self._spaces, set(self._route.names))


class Recording:
    """What `record` yields. `frameworks` names the profilers that run, and `path` the file."""

    def __init__(self, path: Path | None, frameworks: tuple[str, ...]) -> None:
        self.path = path
        self.frameworks = frameworks
        self._data: bytes | None = None

    @functools.cached_property
    def trace(self) -> Trace:
        """The recorded trace, once the block has ended."""
        if self._data is None:
            raise RuntimeError("the trace exists only after the `with record(...)` block has ended")
        return _load.parse(self._data, str(self.path or "recording"))


def _drain(chosen: dict[str, _frameworks.Adapter]) -> None:
    """JAX runs ahead of its devices, and its profiler sees only what runs while it is on."""
    if "jax" in chosen:
        from . import _jax_private

        _jax_private.drain()


@contextlib.contextmanager
def record(
    path: str | os.PathLike[str] | None = None,
    *,
    frameworks: Iterable[str] | None = None,
    python_tracer: bool = False,
) -> Iterator[Recording]:
    """Profile the block, and write one `.xplane.pb` file at `path`, even if the block raises.

    `frameworks` picks among "jax", "tensorflow" and "torch"; the default is all that are
    imported. `python_tracer` adds every Python call, which slows call-heavy code severalfold.
    With no `path`, the trace stays in memory.

    >>> import jax
    >>> from trainrig.profiler import TraceContext
    >>> with record("run.xplane.pb", frameworks=["jax"]) as recording:
    ...     with TraceContext("work", items=3):
    ...         pass
    >>> [event.metadata for event in recording.trace.events("work")]
    [{'items': 3}]
    """
    target = None if path is None else Path(path).absolute()
    if target:
        check_writable(target)
    chosen = choose(frameworks)
    if "jax" in chosen and (frameworks is not None or len(chosen) == 1):
        # An accelerator's tracer exists only once its back end does. A JAX that another library
        # merely imported is left alone, since its back end would take the GPU.
        importlib.import_module("jax").devices()
    _drain(chosen)
    session = Session(chosen, python_tracer)
    recording = Recording(target, session.frameworks)
    try:
        yield recording
        _drain(chosen)
    finally:
        recording._data = session.stop()
        if target:
            with replacing(target) as file:
                file.write(recording._data)
    if frameworks is None and (late := set(_frameworks.discover()) - set(session.frameworks)):
        warnings.warn(
            f"{' and '.join(sorted(late))} was imported inside the block and is not in the trace; "
            "import it before record()",
            RuntimeWarning,
            stacklevel=3,
        )
