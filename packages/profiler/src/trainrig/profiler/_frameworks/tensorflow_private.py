"""TensorFlow's profiler, with every private name of it that the package uses."""

import mmap
import tempfile
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from .. import _labels
from . import lookup, patching
from .adapter import Adapter, IdleChecks, Options, Recorder

_FUNCTIONS = "tensorflow.python.eager.polymorphic_function"
FUNCTION_CALL = f"{_FUNCTIONS}.polymorphic_function:Function.__call__"  # of any tf.function
_CAUSES = "finding the cause of a recompile"

# `float`, `print`, `if` and `.numpy()` all fetch a tensor's value through this method.
_MARKED = {"tensorflow.python.framework.ops:_EagerTensorBase._numpy": _labels.READ + ".numpy()"}


class TensorFlowAdapter(Adapter):
    """TensorFlow has its own copy of XLA's profiler, separate from JAX's."""

    _samples_memory = False
    _resident_bytes = 0

    def prepare_annotations(self) -> IdleChecks:
        tool = "annotations"
        self._find_annotation(tool)
        self._inside_function = lookup.find("tensorflow:inside_function", tool)
        return IdleChecks(recording=self._is_enabled)

    def prepare_recording(self) -> None:
        self._find_annotation("recording")

    def _find_annotation(self, tool: str) -> None:
        self._annotation = lookup.find("tensorflow:profiler.experimental.Trace", tool)
        self._is_enabled = lookup.find("tensorflow.python.profiler.trace:enabled", tool)

    def recording(self) -> bool:
        return bool(self._is_enabled())

    def span(self, name: str, suffix: str = "") -> AbstractContextManager[object]:
        span: AbstractContextManager[object] = self._annotation(name + suffix)
        return span

    def staging(self) -> bool:
        return bool(self._inside_function())

    def wait(self, value: object) -> None:
        import tensorflow as tf

        # There is no way to wait for one tensor without copying it to the host.
        if any(map(tf.is_tensor, tf.nest.flatten(value))):
            tf.test.experimental.sync_devices()

    def sample_memory(self) -> None:
        statistics = Path("/proc/self/statm")
        if self._samples_memory and statistics.exists():
            total = int(statistics.read_text().split()[1]) * mmap.PAGESIZE
            self.mark_memory(total, total - self._resident_bytes, on_cpu=True, device_id=0)
            self._resident_bytes = total

    def start(self, options: Options, notes: list[str]) -> Recorder:
        import tensorflow as tf

        self._resident_bytes = 0  # at the last sample
        self._samples_memory = options.memory and not tf.config.list_physical_devices("GPU")
        if self._samples_memory:
            notes.append(
                f"{_labels.LACKS}TensorFlow's allocations, which it reports only for a GPU: on "
                "Linux, the figures are the whole process's resident memory between steps"
            )
        settings = tf.profiler.experimental.ProfilerOptions(
            host_tracer_level=_Option(2),
            python_tracer_level=_Option(int(options.python_tracer)),
            device_tracer_level=_Option(1),
            delay_ms=_Option(0),
        )
        with ExitStack() as undo:
            # TensorFlow hands its XSpace over only as a file.
            folder = undo.enter_context(tempfile.TemporaryDirectory())
            _note_retraces(self, undo)
            patching.mark_calls(self, _MARKED, undo)
            tf.profiler.experimental.start(folder, settings)
            return _Recorder(Path(folder), undo.pop_all())


class _Option:
    """An integer. TensorFlow 2.22 takes an option with a truth value for a bool, and drops it."""

    def __init__(self, value: int) -> None:
        self._value = value

    def __index__(self) -> int:
        return self._value


class _Recorder(NamedTuple):
    folder: Path
    undo: ExitStack

    def stop(self) -> bytes:
        import tensorflow as tf

        with self.undo:
            tf.profiler.experimental.stop()
            return b"".join(map(Path.read_bytes, self.folder.rglob("*.xplane.pb")))


def _note_retraces(adapter: Adapter, undo: ExitStack) -> None:
    """Put in the trace why each tf.function is traced again, until `undo` closes."""
    creator = f"{_FUNCTIONS}.tracing_compilation:_create_concrete_function"
    try:
        callbacks = lookup.find(f"{_FUNCTIONS}.transform:CONCRETE_FUNCTION_CALLBACKS", _CAUSES)
        creator_code = lookup.find_code(creator, _CAUSES, variables=["tracing_options"])
    except RuntimeError as problem:
        lookup.warn(problem)
        return

    def note(function: Any) -> None:
        # A callback is not given the cache that holds the earlier traces, but its caller has it.
        variables = lookup.variables_of_caller(creator_code) or {}
        try:
            changes = _changes_from_closest(function, variables["tracing_options"].function_cache)
        except (AttributeError, KeyError):
            what = "the cache of a tf.function's traces is out of reach"
            lookup.warn(lookup.moved("tensorflow", _CAUSES, what))
            return
        if changes:
            why = " and ".join(changes[: _labels.MOST_ARGUMENTS_NAMED])
            adapter.mark(_labels.RECOMPILE, {"function": function.graph.name, "why": why})

    callbacks.append(note)
    undo.callback(callbacks.remove, note)


def _changes_from_closest(function: Any, cache: Any) -> list[str]:
    """Say how a new concrete function's arguments differ from the most similar earlier one's."""
    if not cache:
        return []
    arguments = _arguments(function)
    candidates = []
    for earlier in reversed(list(cache.values())):  # of two that are as similar, the later wins
        before = _arguments(earlier)
        changes = []
        for name, now in arguments.items():
            if before.get(name, now) != now:
                changes.append(f"argument `{name}` went from {before[name]} to {now}")
        candidates.append(changes)
    return min(candidates, key=len)


def _arguments(function: Any) -> dict[str, str]:
    """Return a concrete function's arguments by name, such as {"x": "float32[8,4]", "n": "3"}."""
    import tensorflow as tf

    args, kwargs = function.structured_input_signature
    # Arguments beyond the named parameters are known by a number.
    names = [*function.function_type.parameters, *map(str, range(len(args)))]
    values = dict(zip(names, args, strict=False)) | kwargs
    shown = {}
    for name, value in values.items():
        shown[name] = ", ".join(map(_show, tf.nest.flatten(value)))
    return shown


def _show(leaf: Any) -> str:
    import tensorflow as tf

    if not isinstance(leaf, tf.TensorSpec):
        return repr(leaf)
    if leaf.shape.rank is None:
        return f"{leaf.dtype.name}[...]"
    return f"{leaf.dtype.name}[{','.join(map(str, leaf.shape))}]"
