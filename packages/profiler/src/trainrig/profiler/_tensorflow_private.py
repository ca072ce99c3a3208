"""TensorFlow's profiler, with every private name of it that the package uses."""

import inspect
import tempfile
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.transform import CONCRETE_FUNCTION_CALLBACKS
from tensorflow.python.framework.ops import _EagerTensorBase
from tensorflow.python.profiler.trace import enabled

from . import _labels
from ._marks import marking

recording = enabled


def span(name: str, suffix: str) -> AbstractContextManager[object]:
    trace: AbstractContextManager[object] = tf.profiler.experimental.Trace(name + suffix)
    return trace


def scope(name: str) -> AbstractContextManager[object] | None:
    return None


def staging() -> bool:
    return bool(tf.inside_function())


def wait(value: object) -> None:
    if any(tf.is_tensor(leaf) for leaf in tf.nest.flatten(value)):
        tf.test.experimental.sync_devices()


def _arguments(function: Any) -> dict[str, str]:
    def show(leaf: Any) -> str:
        if not isinstance(leaf, tf.TensorSpec):
            return repr(leaf)
        dims = "..." if leaf.shape.rank is None else ",".join(map(str, leaf.shape))
        return f"{leaf.dtype.name}[{dims}]"

    args, kwargs = function.structured_input_signature
    names = [*function.function_type.parameters, *map(str, range(len(args)))]
    values = {**dict(zip(names, args, strict=False)), **kwargs}
    return {name: ", ".join(map(show, tf.nest.flatten(value))) for name, value in values.items()}


def _note_retrace(function: Any) -> None:
    """Put in the trace how a new concrete function's arguments differ from the closest one's."""
    # The callback is not given the cache that holds the earlier ones, but its caller has it.
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "_create_concrete_function":
        frame = frame.f_back
    cache = frame and frame.f_locals["tracing_options"].function_cache
    if not cache:
        return
    new = _arguments(function)
    differences = (
        [
            f"argument `{name}` went from {old[name]} to {now}"
            for name, now in new.items()
            if old.get(name, now) != now
        ]
        for old in map(_arguments, list(cache.values())[::-1])
    )
    if changes := min(differences, key=len):
        metadata = {"function": function.graph.name, "why": " and ".join(changes[:3])}
        with span(_labels.RECOMPILE, _labels.suffix(metadata)):
            pass


class _Level:
    """TensorFlow 2.22 reads an option that has a truth value as a bool, and then ignores it."""

    def __init__(self, value: int) -> None:
        self._value = value

    def __index__(self) -> int:
        return self._value


class _Recorder:
    def __init__(self, python_tracer: bool) -> None:
        levels = _Level(2), _Level(int(python_tracer)), _Level(1), _Level(0)
        options = tf.profiler.experimental.ProfilerOptions(*levels)
        with ExitStack() as changes:
            # TensorFlow hands its XSpace over only as a file.
            self._folder = changes.enter_context(tempfile.TemporaryDirectory())
            CONCRETE_FUNCTION_CALLBACKS.append(_note_retrace)
            changes.callback(CONCRETE_FUNCTION_CALLBACKS.remove, _note_retrace)
            changes.enter_context(
                marking(_EagerTensorBase, "_numpy", _labels.READ + ".numpy()", span)
            )
            tf.profiler.experimental.start(self._folder, options)
            self._changes = changes.pop_all()

    def stop(self) -> bytes:
        with self._changes:
            tf.profiler.experimental.stop()
            return b"".join(path.read_bytes() for path in Path(self._folder).rglob("*.xplane.pb"))


start = _Recorder
