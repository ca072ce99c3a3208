"""What annotations and recordings need of a framework."""

import abc
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from .. import _labels


class IdleChecks(NamedTuple):
    """A framework's cheapest ways to say that an annotation has nothing to do.

    Every annotation uses them, so none may run Python code. The defaults always say so.
    """

    recording: Callable[[], object] = bool
    # Or, where a variable says so instead of a function: `variables[switch]`.
    variables: Mapping[str, object] = {}
    switch: str = ""
    # Under a JAX transformation, `current_trace()` is not `eager_trace`.
    current_trace: Callable[[], object] = bool
    eager_trace: object = False
    # Whether torch.compile is tracing the caller.
    compiling: Callable[[], bool] = bool


class Options(NamedTuple):
    """What a recording holds beyond ops and annotations. See `record`."""

    python_tracer: bool = False
    shapes: bool = True
    memory: bool = False
    modules: bool = False


class Recorder(Protocol):
    """One framework's running profiler."""

    def stop(self) -> bytes:
        """Undo whatever starting changed, and return a serialised XSpace."""


class Adapter(abc.ABC):
    """One framework. The methods with a body are right for a framework that needs nothing more."""

    # Whether its profiler sees only the thread that starts it, and must be stopped there too.
    one_thread = False

    @abc.abstractmethod
    def prepare_annotations(self) -> IdleChecks:
        """Look up what annotations need. Raises RuntimeError if something has moved."""

    @abc.abstractmethod
    def prepare_recording(self) -> None:
        """Look up what `start` cannot do without. Raises RuntimeError if something has moved."""

    @abc.abstractmethod
    def recording(self) -> bool:
        """Whether any profiler of this framework is on, ours or the program's own."""

    @abc.abstractmethod
    def span(self, name: str, suffix: str = "") -> AbstractContextManager[object]:
        """Return a span, given its name and metadata as `_labels` escapes them."""

    @abc.abstractmethod
    def wait(self, value: object) -> None:
        """Block until this framework has computed its part of `value`, which may be nested."""

    @abc.abstractmethod
    def start(self, options: Options, notes: list[str]) -> Recorder:
        """Start this framework's profiler. Add to `notes` what it cannot record of `options`."""

    def scope(self, name: str) -> AbstractContextManager[object] | None:
        """Return a name scope if the framework is transforming a function on this thread."""
        return None

    def staging(self) -> bool:
        """Whether this thread is building a program that will run later."""
        return False

    def initialize_devices(self) -> None:
        """Start the back end, if the profiler sees an accelerator only once that has started."""
        return

    def drain(self) -> None:
        """Wait for the work that has been dispatched, if stopping the profiler does not."""
        return

    def rank(self) -> int | None:
        """Return this process's rank, if it is one of several in a job."""
        return None

    def sample_memory(self) -> None:
        """Put the memory in use into the trace, if the profiler does not follow it by itself."""
        return

    def mark_memory(self, total: int, change: int, *, on_cpu: bool, device_id: int) -> None:
        """Leave a sample of a device's memory, in bytes, in the form of torch's own events."""
        device = {"Device Type": int(not on_cpu), "Device Id": device_id}
        sample = {"cat": "cpu_instant_event", "Total Allocated": total, "Bytes": change}
        self.mark("[memory]", sample | device)

    def mark(self, name: str, metadata: Mapping[str, object] | None = None) -> None:
        """Leave an event with no duration in the trace, for this package's reader."""
        with self.span(name, _labels.suffix(metadata or {})):
            pass
