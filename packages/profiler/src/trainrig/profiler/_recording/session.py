"""Run the frameworks' profilers together and keep what they record as one XSpace."""

import contextlib
import importlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping

from .. import _labels
from .._annotations import span
from .._files import TraceError
from .._formats.merge import merge
from .._frameworks import lookup, registry
from .._frameworks.adapter import Adapter, Options, Recorder
from . import machine, unseen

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

    If one of them fails to start, those already started are stopped again. A profiler that sees
    only one thread runs on the calling thread, unless `start_elsewhere` is given to start it.
    """

    def __init__(
        self,
        chosen: dict[str, Adapter],
        options: Options,
        *,
        start_elsewhere: Callable[[Adapter, Options, list[str]], Recorder] | None = None,
    ) -> None:
        self.frameworks = tuple(chosen)
        self.notes: list[str] = []  # these go into the trace, and from there into its summary
        self.thread: int | None = None  # the thread that must stop it, if any must
        self._adapters = tuple(chosen.values())
        self._spaces: list[bytes] = []
        self._route = registry.Route(self._adapters)
        self._start_elsewhere = start_elsewhere
        self._process = os.getpid()
        self._facts: dict[str, object] = {"hardware": machine.cpu()}
        if not _one_at_a_time.acquire(blocking=False):
            raise RuntimeError("a recording or a capture is already running; one runs at a time")
        with contextlib.ExitStack() as stopping:
            stopping.callback(_one_at_a_time.release)
            stopping.callback(setattr, registry, "route", None)
            registry.route = self._route
            stopping.enter_context(unseen.noting_processes(self.notes))
            # The first framework, which gets the annotations, starts last and stops first.
            for name, adapter in reversed(chosen.items()):
                stopping.callback(
                    self._collect, name, self._start(name, adapter, options, stopping)
                )
            self._route.mark_thread()
            stopping.enter_context(machine.measuring_wait(self._facts))
            if options.memory:
                self._sample_memory()
                stopping.enter_context(span.watching(self._sample_memory_after_step))
            self._stopping = stopping.pop_all()

    def _start(
        self, name: str, adapter: Adapter, options: Options, stopping: contextlib.ExitStack
    ) -> Recorder:
        if adapter.recording():
            raise RuntimeError(
                f"{name}'s profiler is already running; stop it first, "
                "or leave it out with record(frameworks=...)"
            )
        if options.python_tracer and name != self.frameworks[0]:
            # Python has one profiling hook, so only one framework can trace calls. torch's tracer
            # would also have named the modules.
            options = options._replace(python_tracer=False, modules=True)
            if adapter.one_thread:
                self.notes.append(
                    f"{_labels.LACKS}the source lines of {name}'s ops, since the Python tracer is "
                    f"{self.frameworks[0]}'s; for those, record with frameworks=[{name!r}]"
                )
        if options.memory and len(self.frameworks) > 1:
            # Their figures for one device would contradict each other. torch's are the finest.
            keeper = "torch" if "torch" in self.frameworks else self.frameworks[0]
            options = options._replace(memory=name == keeper)
            if name == keeper:
                self.notes.append(
                    f"{_labels.LACKS}the memory of any framework but {name}; for another's, name "
                    "it alone in `frameworks`"
                )
        if options.memory:
            self._with_memory = adapter
        if not adapter.one_thread:
            return adapter.start(options, self.notes)
        if self._start_elsewhere is not None:
            return self._start_elsewhere(adapter, options, self.notes)
        self.thread = threading.get_ident()
        stopping.enter_context(unseen.noting_threads(self.notes))
        return adapter.start(options, self.notes)

    def _sample_memory(self) -> None:
        self._with_memory.sample_memory()

    @contextlib.contextmanager
    def _sample_memory_after_step(
        self, name: str, metadata: Mapping[str, object]
    ) -> Iterator[None]:
        yield
        if "step_num" in metadata:
            self._sample_memory()

    def _collect(self, name: str, recorder: Recorder) -> None:
        space = recorder.stop()
        if not space:
            raise TraceError(
                f"{name} returned an empty trace, as it does past protobuf's limit of 2 GB; "
                "record fewer steps"
            )
        self._spaces.append(space)

    @property
    def inherited(self) -> bool:
        """Whether this is a copy in a forked process, which must leave it to the parent."""
        return os.getpid() != self._process

    def drain(self) -> None:
        """Wait for the work that has been dispatched, so that the trace holds all of it."""
        for adapter in self._adapters:
            adapter.drain()

    def stop(self, *, without_last: str | None = None) -> bytes:
        """Stop every profiler, and return one serialised XSpace.

        `without_last` names an annotation whose latest span is left out of it.
        """
        self._stopping.close()
        return merge(
            self._spaces,
            set(self._route.names),
            notes=self.notes,
            facts=self._facts,
            without_last=without_last and _labels.escape_name(without_last),
        )


def start_here(frameworks: Iterable[str] | None, options: Options) -> Session:
    """Start a session on the program's own thread, once the work before it is done."""
    chosen = choose(frameworks)
    # A framework that another library merely imported must not be made to take the GPU.
    surely_in_use = frameworks is not None or len(chosen) == 1
    for adapter in chosen.values():
        if surely_in_use:
            adapter.initialize_devices()
        adapter.drain()  # keeps the tail of the warm-up out of the trace
    return Session(chosen, options)
