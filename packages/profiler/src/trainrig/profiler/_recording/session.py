"""Run the frameworks' profilers together and keep what they record as one XSpace."""

import contextlib
import importlib
import threading
from collections.abc import Iterable

from .._files import TraceError
from .._formats.merge import merge
from .._frameworks import lookup, registry
from .._frameworks.adapter import Adapter, Recorder

_one_at_a_time = threading.Lock()


def choose(names: Iterable[str] | None = None) -> dict[str, Adapter]:
    """Return the adapters of the named frameworks, or of all that are imported.

    A framework whose profiler is out of reach raises RuntimeError if it was named or is the only
    one. Otherwise it is left out with a warning: another library may merely have imported it.
    """
    wanted = [names] if isinstance(names, str) else list(names or ())
    for name in wanted:
        _import_framework(name)

    imported = registry.discover()
    chosen, problems = {}, []
    for name in registry.NAMES:  # this order decides which of them gets the annotations
        if name in imported and (name in wanted or not wanted):
            try:
                imported[name].prepare_recording()
                chosen[name] = imported[name]
            except RuntimeError as problem:
                problems.append(problem)

    if problems and (wanted or not chosen):
        raise problems[0]
    if not chosen or set(wanted) - set(chosen):
        raise RuntimeError(
            "there is no profiler to record with: import jax, tensorflow or torch first "
            "(the extras of the same names install supported versions)"
        )
    for left_out in problems:
        lookup.warn(left_out)
    return chosen


def _import_framework(name: str) -> None:
    if name not in registry.NAMES:
        raise ValueError(f"unknown framework {name!r}; choose from {registry.NAMES}")
    try:
        importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"recording {name} needs it installed: pip install 'trainrig-profiler[{name}]'"
        ) from error


class Session:
    """The profilers of the chosen frameworks, running from construction until `stop`.

    If one of them fails to start, those already started are stopped again.
    """

    def __init__(self, chosen: dict[str, Adapter], *, python_tracer: bool) -> None:
        self.frameworks = tuple(chosen)
        self._adapters = tuple(chosen.values())
        self._spaces: list[bytes] = []
        self._route = registry.Route(self._adapters)
        if not _one_at_a_time.acquire(blocking=False):
            raise RuntimeError("a recording or a capture is already running; one runs at a time")
        with contextlib.ExitStack() as stopping:
            stopping.callback(_one_at_a_time.release)
            stopping.callback(setattr, registry, "route", None)
            registry.route = self._route
            # The first framework, which gets the annotations, starts last and stops first.
            for name, adapter in reversed(chosen.items()):
                if adapter.recording():
                    raise RuntimeError(
                        f"{name}'s profiler is already running; stop it first, "
                        "or leave it out with record(frameworks=...)"
                    )
                # Python has one profiling hook, so only one framework can trace calls.
                is_first = name == self.frameworks[0]
                recorder = adapter.start(python_tracer=python_tracer and is_first)
                stopping.callback(self._collect, name, recorder)
            self._route.mark_thread()
            self._stopping = stopping.pop_all()

    def _collect(self, name: str, recorder: Recorder) -> None:
        space = recorder.stop()
        if not space:
            raise TraceError(
                f"{name} returned an empty trace, as it does past protobuf's limit of 2 GB; "
                "record fewer steps"
            )
        self._spaces.append(space)

    def drain(self) -> None:
        """Wait for the work that has been dispatched, so that the trace holds all of it."""
        for adapter in self._adapters:
            adapter.drain()

    def stop(self) -> bytes:
        """Stop every profiler, and return one serialised XSpace."""
        self._stopping.close()
        return merge(self._spaces, set(self._route.names))
