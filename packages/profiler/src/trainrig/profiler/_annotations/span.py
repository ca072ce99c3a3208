"""`TraceContext` and `StepTraceContext`, and the check that keeps them cheap while idle."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Self

from .._frameworks import compilers_private, registry

# The idle check uses these. They are globals, and none runs Python code, because the check is a
# quarter of an idle annotation's cost. At first they ask whether a framework has been imported.
# Once it has, `_use_checks_of` replaces them with the framework's own.
_jax_on: Callable[[], object] = functools.partial(sys.modules.get, "jax")
_tensorflow_on: Callable[[], object] = functools.partial(sys.modules.get, "tensorflow")
# Under a transformation such as jit, JAX's current trace is another object than the eager one.
# Until JAX is imported, the two must be the same. `bool` stands in because `bool()` is a call into
# C that always returns one object, False. `lambda: False` would do the same more slowly.
_jax_trace: Callable[[], object] = bool
_jax_eager_trace: object = False
# torch has no function to ask, but a variable in one of its modules.
_torch_variables: Mapping[str, object] = sys.modules
_torch_switch = "torch"

# Whether torch.compile is tracing the caller. `bool()` stands for "no" until torch is imported.
dynamo_tracing: Callable[[], bool] = bool

# The frameworks whose check still asks whether they have been imported.
_awaited = set(registry.NAMES)

# While annotations are watched, `_tensorflow_on` always says yes, and its own check waits here. A
# further test in the idle check would cost every program that is never watched.
_tensorflow_check = _tensorflow_on
_switching = threading.RLock()


@compilers_private.run_as_is
def active() -> bool:
    """Whether an annotation may have work to do. It also takes note of new frameworks."""
    if (
        _jax_on()
        or _jax_trace() is not _jax_eager_trace
        or _tensorflow_on()
        or _torch_variables.get(_torch_switch)
    ):
        if _awaited:
            for name in _awaited.intersection(registry.discover()):
                _use_checks_of(name)
        return True
    return False


def _use_checks_of(name: str) -> None:
    """Switch to a framework's own checks. One that annotations cannot reach is never on."""
    global _jax_on, _jax_trace, _jax_eager_trace, _tensorflow_check
    global _torch_variables, _torch_switch, dynamo_tracing
    checks = registry.idle_checks[name]
    if name == "jax":
        # `_jax_on` goes last: until then it sends other threads down the slow path, which is safe.
        _jax_trace, _jax_eager_trace = checks.current_trace, checks.eager_trace
        _jax_on = checks.recording
    elif name == "tensorflow":
        _tensorflow_check = checks.recording
        _apply_watchers()
    else:
        dynamo_tracing = checks.compiling
        _torch_variables, _torch_switch = checks.variables, checks.switch
    _awaited.discard(name)


def _apply_watchers() -> None:
    global _tensorflow_on
    with _switching:
        _tensorflow_on = object if registry.watchers else _tensorflow_check  # `object()` is true


@contextlib.contextmanager
def watching(watcher: registry.Watcher) -> Iterator[None]:
    """Tell a watcher of every annotation, on any thread, even while nothing records."""
    with _switching:
        registry.watchers += (watcher,)
        _apply_watchers()
    try:
        yield
    finally:
        with _switching:
            registry.watchers = tuple(other for other in registry.watchers if other is not watcher)
            _apply_watchers()


def bad_name(name: object) -> TypeError:
    """Return the error for a name that is not text."""
    return TypeError(f"an annotation's name must be a str, got {name!r}; pass str(name)")


def _current_caller() -> tuple[int, int]:
    """Identify the thread and the asyncio task, which each nest their own `with` blocks."""
    task = None
    if asyncio := sys.modules.get("asyncio"):
        try:
            task = asyncio.current_task()
        except (AttributeError, RuntimeError):  # still being imported, or no loop runs here
            task = None
    return threading.get_ident(), id(task)


class _Entry(NamedTuple):
    """One entry into an annotation that has not ended yet."""

    caller: tuple[int, int]
    spans: contextlib.ExitStack


class TraceContext:
    """A named span in the trace of JAX, TensorFlow or torch, whichever is recording.

    The span runs from `__enter__` to `__exit__`. It appears under `record`, in a capture, and under
    the frameworks' own profilers. While none records it costs very little, so it can stay in the
    code. One object can be entered again, nested, and shared by threads and tasks.

    >>> with TraceContext("load_batch", shard="007"):
    ...     batch = [1, 2, 3]

    Compiled code has no spans of its own:

    - Inside `jax.jit` it is a `jax.named_scope`. That holds even while nothing records, since jit
      keeps what it first traced.
    - Inside `tf.function` it does nothing. Use `tf.name_scope` to name the ops there.
    - Inside `torch.compile` it does nothing and breaks no graph, provided that it is also made
      inside the compiled code.

    A subclass may override `__init__`, `__enter__` and `__exit__`, and call these with `super()`.

    >>> class Layer(TraceContext):
    ...     def __init__(self, index):
    ...         super().__init__(f"layer {index}", index=index)
    >>> with Layer(3):
    ...     pass

    Args:
        name: The span's name. With a name such as "load", "data" or "next_batch", the time in
            which it runs no model counts as `input` in a step's budget.
        **metadata: Kept with the span. Numbers stay numbers, and anything else becomes text.

    Raises:
        TypeError: If `name` is not a string.
    """

    # Pickles hold these names. `_traced` is set only on an object that torch.compile made.
    __slots__ = ("_metadata", "_name", "_open", "_traced")
    _traced: bool

    def __init__(self, /, name: str, **metadata: object) -> None:
        if type(name) is not str and not isinstance(name, str):  # the first test is the faster
            raise bad_name(name)
        self._name = name
        self._metadata = metadata
        self._open: list[_Entry] | None = None  # an idle annotation does not pay for a list

    def __enter__(self) -> Self:
        # This repeats the test in `active`, since the call would add a tenth to the idle cost.
        if (
            _jax_on()
            or _jax_trace() is not _jax_eager_trace
            or _tensorflow_on()
            or _torch_variables.get(_torch_switch)
        ) and active():
            self._open_spans()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._open:
            _close_innermost(self._open)

    def _open_spans(self) -> None:
        entry = _Entry(_current_caller(), registry.open_spans(self._name, self._metadata))
        # The list is made first, so that no thread switch can come between the test and the store.
        empty: list[_Entry] = []
        if self._open is None:
            self._open = empty
        self._open.append(entry)

    # torch.compile traces these in place of the three methods above, because the idle check calls
    # C functions that would break its graph.

    @compilers_private.traced_in_place_of(__init__)
    def _init_when_traced(self, /, name: str, **metadata: object) -> None:
        _trace_as_null_contexts()
        self._name = name
        self._metadata = metadata
        self._open = None
        self._traced = True

    @compilers_private.traced_in_place_of(__enter__)
    def _enter_when_traced(self) -> Self:
        if not hasattr(self, "_traced"):
            # An object from outside the compiled code is meant to record. After a break here,
            # torch runs the whole `with` block eagerly, through the real `__enter__`.
            compilers_private.break_graph("make the TraceContext inside the compiled function")
        return self

    @compilers_private.traced_in_place_of(__exit__)
    def _exit_when_traced(self, kind: object, error: object, traceback: object) -> None:
        if self._open:  # never so for an object that compiled code made
            compilers_private.break_graph("end the TraceContext outside the compiled function")
            _close_innermost(self._open)


def _close_innermost(entries: list[_Entry]) -> None:
    """Close the caller's latest entry. It has none if it entered while nothing recorded."""
    caller = _current_caller()
    for entry in entries[::-1]:  # a copy, since other threads add and remove theirs
        if entry.caller == caller:
            entries.remove(entry)
            entry.spans.close()
            return


class StepTraceContext(TraceContext):
    """A `TraceContext` that marks one step of a loop, for this package's analyses and for XProf.

    >>> for step in range(3):
    ...     with StepTraceContext("train", step):
    ...         pass

    Args:
        name: The loop's name, which is the same for all of its steps.
        step_num: The step's number.
        **metadata: Kept with the span.
    """

    __slots__ = ()

    def __init__(self, /, name: str, step_num: int, **metadata: object) -> None:
        # This repeats `TraceContext.__init__`, since calling it would add a third to the idle cost.
        if type(name) is not str and not isinstance(name, str):
            raise bad_name(name)
        self._name = name
        # `_r` makes the span a root event, from which XProf derives its steps.
        self._metadata = {"step_num": step_num, "_r": 1, **metadata}
        self._open = None

    @compilers_private.traced_in_place_of(__init__)
    def _init_step_when_traced(self, /, name: str, step_num: int, **metadata: object) -> None:
        self._init_when_traced(name)
        self._metadata = {"step_num": step_num, "_r": 1, **metadata}


def _null_context(*args: object, **kwargs: object) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


@compilers_private.run_as_is
def _trace_as_null_contexts() -> None:
    """Have torch.compile see a `nullcontext` wherever compiled code makes one of the two classes.

    That has two gains over a real object, which a subclass still gets so that its methods run.
    torch guards on each argument of a class, so `StepTraceContext("train", self.step)` would
    compile again at every step. And if the block calls `print`, torch compiles both sides of that
    call only under a context manager that it knows.

    This waits until torch.compile first meets an annotation, since it needs the compiler loaded.
    """
    compilers_private.trace_classes_as(_null_context, (TraceContext, StepTraceContext))
