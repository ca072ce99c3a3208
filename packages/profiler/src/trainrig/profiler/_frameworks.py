"""Which frameworks the program has loaded, and the spans that an annotation opens in them."""

import importlib
import sys
import threading
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

from . import _labels

NAMES = ("jax", "tensorflow", "torch")


class Recorder(Protocol):
    """One framework's running profiler."""

    def stop(self) -> bytes:
        """Return a serialised XSpace."""


class Adapter(Protocol):
    """What each `_<framework>_private` module provides."""

    def recording(self) -> bool:
        """Whether any profiler of this framework is on."""

    def span(self, name: str, suffix: str) -> AbstractContextManager[object]:
        """Return a span, given the escaped name and metadata."""

    def scope(self, name: str) -> AbstractContextManager[object] | None:
        """Return a name scope if the framework is transforming a function on this thread."""

    def staging(self) -> bool:
        """Whether this thread is building a program that will run later."""

    def wait(self, value: object) -> None:
        """Block until this framework has computed its part of `value`."""

    def start(self, python_tracer: bool) -> Recorder:
        """Start this framework's profiler."""


class Route:
    """While several frameworks record into one file, only the first is sent annotations."""

    def __init__(self, adapters: list[Adapter]) -> None:
        self.adapters = adapters
        self.muted = adapters[1:]
        self.names: set[str] = set()
        self._thread = threading.local()

    def mark_thread(self) -> None:
        if self.muted and not hasattr(self._thread, "marked"):
            self._thread.marked = True
            for adapter in self.adapters:
                with adapter.span(f"{_labels.THREAD} {threading.get_native_id()}", ""):
                    pass


route: Route | None = None
adapters: dict[str, Adapter] = {}
_undiscovered = set(NAMES)
_discovering = threading.RLock()


def discover() -> dict[str, Adapter]:
    """Return the adapter of every framework that has finished importing."""
    for name in tuple(_undiscovered):
        module = sys.modules.get(name)
        if module is None or getattr(getattr(module, "__spec__", None), "_initializing", False):
            continue
        with _discovering:
            if name in _undiscovered:
                _adopt(name)
    return adapters


def _adopt(name: str) -> None:
    global adapters
    try:
        adapter: Any = importlib.import_module(f"{__package__}._{name}_private")
    except (ImportError, AttributeError) as error:
        warnings.warn(
            f"annotations will not reach this version of {name} ({error}); "
            f"pip install 'trainrig-profiler[{name}]' brings one that is supported",
            RuntimeWarning,
            stacklevel=5,
        )
    else:
        adapters = {**adapters, name: adapter}  # a copy, since other threads iterate over it
    _undiscovered.discard(name)


def open_spans(name: str, metadata: Mapping[str, object]) -> ExitStack:
    """Enter the annotation wherever it belongs, and return what closes it."""
    with ExitStack() as stack:
        for adapter in adapters.values():
            if (scope := adapter.scope(name)) is not None:
                stack.enter_context(scope)
        shared = route
        muted = shared.muted if shared else ()
        sinks = [a for a in adapters.values() if a.recording() and a not in muted]
        # A span opened while staging would time the tracing of the code, and only once.
        if sinks and not any(adapter.staging() for adapter in adapters.values()):
            label, suffix = _labels.escape_name(name), _labels.suffix(metadata)
            if shared:
                shared.names.add(label)
                shared.mark_thread()
            for adapter in sinks:
                stack.enter_context(adapter.span(label, suffix))
        return stack.pop_all()
