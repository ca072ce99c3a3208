"""`collect`: a JAX function's entries as its results."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from ._backends.jax import support as jax_support
from ._core.routes import Sink
from ._queue import OutfeedQueue, sink_of

P = ParamSpec("P")
R = TypeVar("R")


def collect(function: Callable[P, R], *queues: OutfeedQueue) -> Callable[P, tuple[R, Any]]:
    """Turn a JAX function that enqueues into one that returns `(result, entries)`.

    The entries are JAX arrays of `[steps, ...]` in the enqueued structure, as `dequeue` would
    give them. They never reach the queue, so no host callback is compiled. Where the function
    feeds several queues, name those that you want; with more than one, `entries` is a tuple.

    >>> import jax
    >>> queue = OutfeedQueue()
    >>> def halve(x, _):
    ...     queue.enqueue(x)
    ...     return x / 2, None
    >>> run = jax.jit(collect(lambda x: jax.lax.scan(halve, x, length=3)[0]))
    >>> result, entries = run(8.0)
    >>> result.item(), entries.tolist()
    (1.0, [8.0, 4.0, 2.0])
    """
    if not callable(function):
        raise TypeError(f"expected a JAX function, got {function!r}; call collect(function, queue)")
    for queue in queues:
        if not isinstance(queue, OutfeedQueue):
            raise TypeError(f"expected an OutfeedQueue after the function, got {queue!r}")
    sinks: list[Sink] = list(map(sink_of, queues))
    rewriting = jax_support.require("collect", tool="collect")

    # Without the attributes of the function, which for a jitted one would lead past this wrapper.
    @functools.wraps(function, updated=())
    def collected(*args: P.args, **kwargs: P.kwargs) -> tuple[R, Any]:
        result, entries = rewriting.run(functools.partial(function, *args, **kwargs), sinks)
        return result, _arrange(entries, sinks)

    return collected


def _arrange(entries: dict[Sink, Any], wanted: list[Sink]) -> Any:
    """Return the entries of the only queue, or those of each queue that was named.

    A queue that the function does not feed has None, as when a flag turns its logging off.
    """
    if len(wanted) > 1:
        return tuple(map(entries.get, wanted))
    if len(entries) > 1:
        raise ValueError(
            f"the function feeds {len(entries)} queues; name those that you want, as in "
            "collect(function, losses, labels)"
        )
    return next(iter(entries.values()), None)
