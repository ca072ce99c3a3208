"""The context manager behind an annotation, built to cost little while nothing records."""

import functools
import sys
import threading
import types
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, Self

from . import _frameworks

_Entry = tuple[tuple[int, int], ExitStack]  # who opened a span, and what closes it

# The frameworks' own checks, none of which runs Python code; globals are the fastest to read.
# Until a framework has been seen, its check asks whether it has been imported.
_modules = sys.modules
_jax_on: Callable[[], object] = functools.partial(_modules.get, "jax")
_jax_trace: Callable[[], object] = bool
_jax_idle = _jax_trace()
_tensorflow_on: Callable[[], object] = functools.partial(_modules.get, "tensorflow")
_torch: Any = None
_unseen = set(_frameworks.NAMES)
dynamo_tracing: Callable[[], bool] = bool


class _TorchFlags:
    """Shares the variables of torch's profiler module.

    torch.compile takes over any function that it sees run with a torch module as a global.
    """


def active() -> bool:
    """Whether an annotation may have work to do."""
    if (
        _jax_on()
        or _jax_trace() is not _jax_idle
        or _tensorflow_on()
        or ("torch" in _modules if _torch is None else _torch._is_profiler_enabled)
    ):
        _frameworks.discover()
        for name in _unseen - _frameworks._undiscovered:
            _watch(name, _frameworks.adapters.get(name))
        return True
    return False


# The marks of torch.compiler.assume_constant_result and tf.autograph's do_not_convert: both
# compilers call the function as it is. Using the decorators would import the frameworks.
vars(active).update(_dynamo_marked_constant=True, autograph_info__=None)


def _watch(name: str, adapter: Any) -> None:
    """Switch to a framework's own checks. One that has no adapter is never asked again."""
    global _jax_on, _jax_trace, _jax_idle, _tensorflow_on, _torch, dynamo_tracing
    if name == "jax" and adapter:
        state, _jax_idle, recording = adapter.PROBES
        _jax_trace = types.MethodType(type(state).value.fget, state)  # faster than `state.value`
        _jax_on = recording
    elif name == "jax":
        _jax_on = bool
    elif name == "tensorflow":
        _tensorflow_on = adapter.recording if adapter else bool
    else:
        flags = _TorchFlags()
        dynamo_tracing, profiler = adapter.PROBES if adapter else (bool, None)
        flags.__dict__ = vars(profiler) if profiler else {"_is_profiler_enabled": False}
        _torch = flags
    _unseen.discard(name)


def _caller() -> tuple[int, int]:
    """Identify the thread and asyncio task, which each nest their own `with` blocks."""
    asyncio = sys.modules.get("asyncio")
    loop = asyncio and asyncio._get_running_loop()
    return threading.get_ident(), id(asyncio.current_task(loop)) if asyncio and loop else 0


class Span:
    """Whoever makes one sets its three fields, which takes less time than an `__init__` would."""

    __slots__ = ("_metadata", "_name", "_open")
    _name: str
    _metadata: Mapping[str, object]
    _open: list[_Entry] | None

    def __enter__(self) -> Self:
        # `active`'s test is repeated here, since a call would add a sixth to the cost.
        if (
            _jax_on()
            or _jax_trace() is not _jax_idle
            or _tensorflow_on()
            or ("torch" in _modules if _torch is None else _torch._is_profiler_enabled)
        ) and active():
            self._begin()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._open:
            self._end(self._open)

    def _begin(self) -> None:
        # From here on it has state, which unrelated code must not share.
        shared.pop(self._name, None)
        entry = _caller(), _frameworks.open_spans(self._name, self._metadata)
        # Made first, so that no thread switch can come between the test and the store.
        fresh: list[_Entry] = []
        if self._open is None:
            self._open = fresh
        self._open.append(entry)

    @staticmethod
    def _end(entries: list[_Entry]) -> None:
        caller = _caller()
        for entry in entries[::-1]:
            if entry[0] == caller:
                entries.remove(entry)
                entry[1].close()
                return


class _SharedType(type):
    # ExitStack takes the two methods from the class, where it would find only the slots.
    __enter__ = property(lambda cls: Span.__enter__)
    __exit__ = property(lambda cls: Span.__exit__)


class _Shared(Span, metaclass=_SharedType):
    """A span that holds its methods ready bound, so that `with` has nothing to allocate."""

    __slots__ = ("__enter__", "__exit__")

    def __init__(self, name: str) -> None:
        self._name, self._metadata, self._open = name, {}, None
        for method in _Shared.__slots__:
            setattr(self, method, types.MethodType(getattr(Span, method), self))

    def __reduce__(self) -> tuple[object, ...]:
        return _Shared, (self._name,)


# Idle spans with no metadata, by name. Making an object costs more than all the checks do.
shared: dict[str, Span] = {}
find_shared = shared.get
_MOST_SHARED = 1024


def share(name: str) -> None:
    """Keep a span for the next use of this name, if there is room and nothing is recording."""
    if len(shared) < _MOST_SHARED and isinstance(name, str) and not active():
        shared[name] = _Shared(name)
