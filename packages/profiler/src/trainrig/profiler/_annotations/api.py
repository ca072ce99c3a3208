"""`trace_function` and `wait`."""

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, TypeVar, overload

from .. import _labels
from .._frameworks import registry
from . import span
from .span import TraceContext, active

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")
_Metadata = dict[str, object]
_Wrap = Callable[[Any, str, _Metadata], Callable[..., Any]]


@overload
def trace_function(func: F, name: str | None = None, **metadata: object) -> F: ...
@overload
def trace_function(
    func: str | None = None, name: str | None = None, **metadata: object
) -> Callable[[F], F]: ...
def trace_function(func: Any = None, name: str | None = None, **metadata: object) -> Any:
    """Put each call of a function in a `TraceContext`.

    Use it as a bare decorator, as one with arguments, or through `functools.partial`. A coroutine's
    span lasts until it returns. A generator, plain or async, gets a span for each item, which
    leaves out the time of the code that consumes them.

    >>> @trace_function(name="load", split="train")
    ... def batches():
    ...     yield from range(3)
    >>> list(batches())
    [0, 1, 2]

    Args:
        func: Anything callable. A string in its place is taken as `name`.
        name: The span's name. The default is the function's qualified name.
        **metadata: Kept with each span. The call's own arguments never reach the trace.

    Returns:
        The wrapped function, or a decorator if there is no `func`.

    Raises:
        TypeError: If `func` is not callable, or `name` is not a string.
    """
    if func is None:  # @trace_function(name="load")
        return functools.partial(trace_function, name=name, **metadata)
    if isinstance(func, str) and name is None:  # @trace_function("load")
        return functools.partial(trace_function, name=func, **metadata)
    if isinstance(func, staticmethod | classmethod):
        return type(func)(trace_function(func.__func__, name, **metadata))
    if not callable(func):
        raise TypeError(f"trace_function needs something to call, got {func!r}")

    target = func
    while isinstance(target, functools.partial):
        target = target.func
    if name is None:
        name = getattr(target, "__qualname__", type(target).__qualname__)
    elif not isinstance(name, str):
        raise span.bad_name(name)

    wrapper = _choose_wrap(target)(func, name, metadata)
    # A callable object's attributes are its state, of which the wrapper should hold no copy.
    copied = functools.WRAPPER_UPDATES if inspect.isroutine(func) else ()
    return functools.update_wrapper(wrapper, func, updated=copied)


def _choose_wrap(target: Any) -> _Wrap:
    """Pick a wrapper of the callable's own kind, so that `inspect` still recognises it."""
    body = target if inspect.isroutine(target) else type(target).__call__
    if inspect.iscoroutinefunction(body) or inspect.iscoroutinefunction(target):
        return _wrap_coroutine
    if inspect.isasyncgenfunction(body):
        return _wrap_async_generator
    if inspect.isgeneratorfunction(body):
        return _wrap_generator
    return _wrap_call


def _wrap_call(func: Any, name: str, metadata: _Metadata) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # While idle, not making the context manager at all halves the cost.
        if not active() or span.dynamo_tracing():
            return func(*args, **kwargs)
        with TraceContext(name, **metadata):
            return func(*args, **kwargs)

    return wrapper


def _wrap_coroutine(func: Any, name: str, metadata: _Metadata) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        with TraceContext(name, **metadata):
            return await func(*args, **kwargs)

    return wrapper


def _wrap_generator(func: Any, name: str, metadata: _Metadata) -> Callable[..., Any]:
    """This is `yield from` written out, with a span around each resumption of the generator."""

    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator = func(*args, **kwargs)
        resume, value = generator.send, None
        while True:
            try:
                with TraceContext(name, **metadata):
                    # The item is popped from this list as it is yielded. A plain variable would
                    # keep a large batch alive until the next one had been made.
                    item = [resume(value)]
            except StopIteration as stop:
                return stop.value
            try:
                value = yield item.pop()
                resume = generator.send
            except GeneratorExit:
                generator.close()
                raise
            except BaseException as error:
                resume, value = generator.throw, error

    return wrapper


def _wrap_async_generator(func: Any, name: str, metadata: _Metadata) -> Callable[..., Any]:
    """The same as `_wrap_generator`, in the protocol of async generators."""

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
                value = yield item.pop()
                resume = generator.asend
            except GeneratorExit:
                await generator.aclose()
                raise
            except BaseException as error:
                resume, value = generator.athrow, error

    return wrapper


def wait(value: T) -> T:
    """Return `value`; while a profiler is recording, first wait until it has been computed.

    JAX and GPUs return before the work is done, so a span around a call times only its dispatch.
    This makes the span last as long as the work, at the price of the overlap between host and
    device while recording. It is never reported as a host sync, and does nothing in compiled code.

    >>> with TraceContext("forward"):
    ...     wait([1.0, 2.0])
    [1.0, 2.0]

    Args:
        value: An array or a tensor, or lists, tuples and dicts of them.
    """
    if not active() or span.dynamo_tracing():
        return value
    # Inside jit or tf.function, the value is a placeholder and there is nothing to wait for.
    if registry.any_recording() and not registry.any_staging():
        with TraceContext(_labels.WAIT):
            for adapter in registry.adapters.values():
                adapter.wait(value)
    return value
