"""Which frameworks the program has imported, and the spans that an annotation opens in them."""

import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack

from .. import _labels
from . import lookup, python_private
from .adapter import Adapter, IdleChecks

NAMES = ("jax", "tensorflow", "torch")

# These two are replaced and never altered, since other threads iterate over them.
adapters: dict[str, Adapter] = {}  # of every framework that has been imported
_annotated: tuple[Adapter, ...] = ()  # those of them that annotations can reach

idle_checks: dict[str, IdleChecks] = {}
_discovering = threading.RLock()

# Given an annotation's name and metadata, a watcher returns a context to put around its spans.
Watcher = Callable[[str, Mapping[str, object]], AbstractContextManager[object]]
watchers: tuple[Watcher, ...] = ()  # replaced and never altered, by `span.watching`


class Route:
    """Where annotations go while several frameworks record into one file: only to the first.

    Otherwise the file would hold each span once for each framework.
    """

    def __init__(self, recording: Iterable[Adapter]) -> None:
        self._adapters = [adapter for adapter in recording if adapter in _annotated]
        self._this_thread = threading.local()
        self.muted = self._adapters[1:]
        self.names: set[str] = set()  # of the annotations so far, escaped

    def mark_thread(self) -> None:
        """Leave this thread's id in each trace, once, so that its lines can be joined later."""
        if self.muted and not hasattr(self._this_thread, "marked"):
            self._this_thread.marked = True
            for adapter in self._adapters:
                adapter.mark(f"{_labels.THREAD} {threading.get_native_id()}")


route: Route | None = None  # set for the length of a recording or a capture


def discover() -> dict[str, Adapter]:
    """Return the adapter of every framework that has finished importing."""
    for name in NAMES:
        if name not in adapters and python_private.has_been_imported(name):
            with _discovering:
                if name not in adapters:
                    _add_adapter(name)
    return adapters


def _new_adapter(name: str) -> Adapter:
    # Imported only now, so that the command, which uses no framework, starts sooner.
    from .jax_private import JaxAdapter
    from .tensorflow_private import TensorFlowAdapter
    from .torch_private import TorchAdapter

    types: dict[str, type[Adapter]] = {
        "jax": JaxAdapter,
        "tensorflow": TensorFlowAdapter,
        "torch": TorchAdapter,
    }
    return types[name]()


def _add_adapter(name: str) -> None:
    global adapters, _annotated
    adapter = _new_adapter(name)
    try:
        idle_checks[name] = adapter.prepare_annotations()
    except RuntimeError as problem:
        idle_checks[name] = IdleChecks()
        lookup.warn(problem)
    else:
        _annotated = (*_annotated, adapter)
    adapters = {**adapters, name: adapter}


def any_recording() -> bool:
    """Whether a profiler that annotations can reach is on."""
    return any(adapter.recording() for adapter in _annotated)


def any_staging() -> bool:
    """Whether this thread is building a program that will run later."""
    return any(adapter.staging() for adapter in _annotated)


def open_spans(name: str, metadata: Mapping[str, object]) -> ExitStack:
    """Enter an annotation wherever it belongs, and return what closes it."""
    stack = ExitStack()
    try:
        if watchers and not any_staging():
            for watcher in watchers:
                stack.enter_context(watcher(name, metadata))
        for adapter in _annotated:
            scope = adapter.scope(name)
            if scope is not None:
                stack.enter_context(scope)
        _open_recorded_spans(stack, name, metadata)
    except BaseException:
        stack.close()
        raise
    return stack


def _open_recorded_spans(stack: ExitStack, name: str, metadata: Mapping[str, object]) -> None:
    current_route = route  # read once, since another thread may end the recording
    muted = current_route.muted if current_route else ()
    receivers = [adapter for adapter in _annotated if adapter.recording() and adapter not in muted]
    # A span opened while staging would time the tracing of the code, and only once.
    if not receivers or any_staging():
        return
    label, suffix = _labels.escape_name(name), _labels.suffix(metadata)
    if current_route:
        current_route.names.add(label)
        current_route.mark_thread()
    for adapter in receivers:
        stack.enter_context(adapter.span(label, suffix))
