"""Annotations: named spans of time in whichever profiler is recording."""

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar, overload

from . import _frameworks, _labels, _span
from ._span import Span, active, find_shared, share

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


def _bad_name(name: object) -> TypeError:
    return TypeError(f"an annotation's name must be a str, got {name!r}; pass str(name)")


# A function, because calling a Python class takes half as long as all of JAX's annotation.
def TraceContext(name: str, **metadata: object) -> AbstractContextManager[Any, None]:
    """Return a named span in the trace of JAX, TensorFlow or torch, whichever is recording.

    The span runs from `__enter__` to `__exit__`. One object can be entered again, nested, and
    shared by threads and tasks. Numbers in `metadata` stay numbers; the rest becomes text.
    Inside `jax.jit` it is a `named_scope` instead. Inside `tf.function` and `torch.compile` it
    does nothing.

    >>> with TraceContext("load_batch", shard="007"):
    ...     batch = [1, 2, 3]
    """
    if not metadata:
        try:
            if (span := find_shared(name)) is not None:
                return span
        except TypeError:
            raise _bad_name(name) from None
        share(name)
    if type(name) is not str and not isinstance(name, str):  # the first test is the faster
        raise _bad_name(name)
    span = Span()
    span._name = name
    span._metadata = metadata
    span._open = None
    return span


def StepTraceContext(
    name: str, step_num: int, **metadata: object
) -> AbstractContextManager[Any, None]:
    """Return a span that marks one step of a loop, for this package's analyses and for XProf.

    >>> for step in range(3):
    ...     with StepTraceContext("train", step):
    ...         pass
    """
    if not isinstance(name, str):
        raise _bad_name(name)
    span = Span()
    span._name = name
    # `_r` makes the span a root event, from which XProf derives its steps.
    span._metadata = {"step_num": step_num, "_r": 1, **metadata}
    span._open = None
    return span


def _compiled(*args: object, **kwargs: object) -> AbstractContextManager[None]:
    """What torch.compile traces in place of the two above. Its graph can break inside this."""
    return nullcontext()


for _function in (TraceContext, StepTraceContext):
    vars(_function).update(_torchdynamo_inline=_compiled, autograph_info__=None)


@overload
def trace_function(func: F, name: str | None = None, **metadata: object) -> F: ...
@overload
def trace_function(
    func: str | None = None, name: str | None = None, **metadata: object
) -> Callable[[F], F]: ...
def trace_function(func: Any = None, name: str | None = None, **metadata: object) -> Any:
    """Put each call of `func` in a `TraceContext`, named after it unless `name` is given.

    The call's arguments never reach the trace. A coroutine's span lasts until it returns. A
    generator, plain or async, gets a span for each item, which leaves its consumer's time out.

    >>> @trace_function(name="load", split="train")
    ... def batches():
    ...     yield from range(3)
    >>> list(batches())
    [0, 1, 2]
    """
    if func is None or (isinstance(func, str) and name is None):
        return functools.partial(trace_function, name=name if func is None else func, **metadata)
    if isinstance(func, staticmethod | classmethod):
        return type(func)(trace_function(func.__func__, name, **metadata))
    if not callable(func):
        raise TypeError(f"trace_function needs something to call, got {func!r}")
    inner = func
    while isinstance(inner, functools.partial):
        inner = inner.func
    if name is None:
        name = getattr(inner, "__qualname__", type(inner).__qualname__)
    elif not isinstance(name, str):
        raise _bad_name(name)
    body = inner if inspect.isroutine(inner) else type(inner).__call__
    if inspect.iscoroutinefunction(body) or inspect.iscoroutinefunction(inner):
        wrap = _wrap_coroutine
    elif inspect.isasyncgenfunction(body):
        wrap = _wrap_async_generator
    elif inspect.isgeneratorfunction(body):
        wrap = _wrap_generator
    else:
        wrap = _wrap_call
    # A callable object's attributes are its state, of which the wrapper should hold no copy.
    copied = functools.WRAPPER_UPDATES if inspect.isroutine(func) else ()
    return functools.update_wrapper(wrap(func, name, metadata), func, updated=copied)


def _wrap_call(func: Any, name: str, metadata: dict[str, object]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not active() or _span.dynamo_tracing():
            return func(*args, **kwargs)
        with TraceContext(name, **metadata):
            return func(*args, **kwargs)

    return wrapper


def _wrap_coroutine(func: Any, name: str, metadata: dict[str, object]) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        with TraceContext(name, **metadata):
            return await func(*args, **kwargs)

    return wrapper


def _wrap_generator(func: Any, name: str, metadata: dict[str, object]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator = func(*args, **kwargs)
        resume, value = generator.send, None
        while True:
            try:
                with TraceContext(name, **metadata):
                    item = [resume(value)]
            except StopIteration as stop:
                return stop.value
            try:
                # Popping leaves no reference here that would keep a large batch alive.
                resume, value = generator.send, (yield item.pop())
            except GeneratorExit:
                generator.close()
                raise
            except BaseException as error:
                resume, value = generator.throw, error

    return wrapper


def _wrap_async_generator(func: Any, name: str, metadata: dict[str, object]) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator = func(*args, **kwargs)
        resume, value = generator.asend, None
        while True:
            try:
                with TraceContext(name, **metadata):
                    item = [await resume(value)]
            except StopAsyncIteration:
                return
            try:
                resume, value = generator.asend, (yield item.pop())
            except GeneratorExit:
                await generator.aclose()
                raise
            except BaseException as error:
                resume, value = generator.athrow, error

    return wrapper


def wait(value: T) -> T:
    """Return `value`; while a profiler is recording, first wait until it has been computed.

    Frameworks return before the device has finished, so a span around a call times only its
    dispatch. This makes the span last as long as the work, and is never reported as a host sync.

    >>> with TraceContext("forward"):
    ...     wait([1.0, 2.0])
    [1.0, 2.0]
    """
    if active() and not _span.dynamo_tracing():
        adapters = _frameworks.adapters.values()
        if any(a.recording() for a in adapters) and not any(a.staging() for a in adapters):
            with TraceContext(_labels.WAIT):
                for adapter in adapters:
                    adapter.wait(value)
    return value
