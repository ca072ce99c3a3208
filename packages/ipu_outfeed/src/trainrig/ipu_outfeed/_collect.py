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
    """Turn a JAX function that enqueues into one that returns its entries, with no host callback.

    The function may enqueue under `jit`, `scan`, `grad`, `checkpoint`, `vmap` and `shard_map`, in
    any nesting, and in a `cond` whose branches enqueue the same shapes. One queue's entries must
    have one structure, shape and dtype. The collected function can itself go under any of those
    transformations; for `grad`, pass `has_aux=True`. It is traced at each call, so put `jax.jit`
    outermost.

    Args:
        function: The function, which calls `enqueue` on one queue or several.
        *queues: Those whose entries to return, if it feeds several. Any others get theirs as usual.

    Returns:
        A function that returns `(result, entries)`, and leaves the queue empty. The entries are JAX
            arrays of `[steps, ...]` in the enqueued structure, or None if there were none. Under
            `shard_map` they are `[steps, devices, ...]`, with the mapped axes in the mesh's order.
            With several `queues`, `entries` is a tuple.

    Raises:
        NotImplementedError: At the call, the number of entries is not known beforehand, as in a
            `while_loop`.

    Examples:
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
