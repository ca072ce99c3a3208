"""Changes how a Keras run on JAX takes its batches out of arrays in memory, but not which.

With a small model, the host is the bottleneck: Keras slices each batch by itself, and then stacks
those of an execution. Slicing arrays a whole execution at once saves about what capturing costs.
Reading one execution ahead keeps the host busy while it would otherwise wait for results.

Both only save time. So with a Keras whose internals differ, the run goes on without them.
"""

import copy
import functools
import inspect
import itertools
import math
import operator
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._core import frameworks
from .keras_private import jax_partial_batch_type, runs_under_way


class Lookahead:
    """An iterator whose next item can be made early."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items
        self._ready: list[Any] = []

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return self._ready.pop() if self._ready else next(self._items)

    def peek(self) -> Any:
        """Make the next item now, and return it without taking it; or None if there is none."""
        if not self._ready:
            self._ready += itertools.islice(self._items, 1)
        return self._ready[0] if self._ready else None


def take_over(kind: str, iterator: Any, *, compiled: bool) -> Any:
    """Give the run under way a `Lookahead` over the same batches as `iterator`, and return that.

    `compiled` says whether the batches go to compiled code alone.

    This is only for arrays, where nobody can tell when a batch is read. Any other data may draw
    random numbers or reuse a buffer as it is read, so for that the result is `iterator` itself.
    """
    run = next(runs_under_way(kind), None)
    epochs: Any = None if run is None else run.f_locals.get("epoch_iterator")
    if getattr(epochs, "_current_iterator", None) is not iterator:
        return iterator
    adapter: Any = getattr(epochs, "data_adapter", None)
    if type(adapter) is not _array_adapter():
        return iterator

    is_unread = (
        inspect.isgenerator(iterator) and inspect.getgeneratorstate(iterator) == "GEN_CREATED"
    )
    if is_unread and epochs.steps_per_execution > 1:
        if _can_slice_at_once(adapter):
            iterator = _sliced_at_once(epochs)
        if compiled and _needs_no_transfer():
            iterator = _before_transfer(iterator)
    epochs._current_iterator = Lookahead(iterator)
    return epochs._current_iterator


def _needs_no_transfer() -> bool:
    """Whether Keras only calls `device_put`, which a compiled call on a CPU does far quicker."""
    keras = sys.modules["keras"]
    keeps_64_bits = hasattr(keras.config, "x64_mode") and keras.config.x64_mode() == "explicit_x64"
    is_plain = keras.distribution.distribution() is None and not keeps_64_bits
    return is_plain and sys.modules["jax"].default_backend() == "cpu"


def _before_transfer(iterator: Any) -> Any:
    """Return the iterator whose batches Keras's generator would put on the device, if in sight."""
    variables = inspect.getgeneratorlocals(iterator) if inspect.isgenerator(iterator) else {}
    return variables.get("raw_iterator", iterator)


def _sliced_at_once(epochs: Any) -> Iterator[Any]:
    """Return an iterator like Keras's own, whose batches come from `_whole_executions`."""
    # On a copy, which is dropped with this iterator, so that the run's own adapter stays as is.
    twin = copy.copy(epochs)
    twin.data_adapter = copy.copy(epochs.data_adapter)
    twin.data_adapter.get_jax_iterator = functools.partial(_whole_executions, epochs.data_adapter)
    executions: Iterator[Any] = iter(twin._get_iterator())
    return executions


def _array_adapter() -> Any:
    return frameworks.lookup("keras.src.trainers.data_adapters:ArrayDataAdapter")


def _can_slice_at_once(adapter: Any) -> bool:
    if not _slicing_at_once_agrees(_array_adapter()):
        return False
    leaves = sys.modules["keras"].tree.flatten(adapter._inputs)
    all_numpy = all(leaf is None or type(leaf) is np.ndarray for leaf in leaves)
    # Shuffling within batches, and sharding them, depend on the batch size.
    return all_numpy and adapter._shuffle != "batch" and adapter._num_data_shards == 1


def _whole_executions(adapter: Any, super_batch: int) -> Iterator[Any]:
    """Yield what `adapter.get_jax_iterator(super_batch)` does: stacked batches, then the rest."""
    keras_tree = sys.modules["keras"].tree
    size = adapter._batch_size
    wide = copy.copy(adapter)
    wide._batch_size = size * super_batch
    wide._size = math.ceil(adapter._num_samples / wide._batch_size)

    def each_array(function: Any, data: Any) -> Any:
        return keras_tree.map_structure(function, data, none_is_leaf=False)

    for data in wide.get_jax_iterator():
        count = next(len(leaf) for leaf in keras_tree.flatten(data) if leaf is not None)
        if count == wide._batch_size:
            yield each_array(lambda x: x.reshape(super_batch, size, *x.shape[1:]), data)
        else:
            parts = [slice(start, start + size) for start in range(0, count, size)]
            batches = [each_array(operator.itemgetter(part), data) for part in parts]
            yield jax_partial_batch_type()(batches)


@functools.cache
def _slicing_at_once_agrees(adapter_class: Any) -> bool:
    """Whether `_whole_executions` gives just what this Keras does, on a few shuffled rows."""
    keras_tree = sys.modules["keras"].tree

    def contents(executions: Iterator[Any]) -> list[Any]:
        found = []
        for data in executions:
            found.append((type(data), [leaf.tolist() for leaf in keras_tree.flatten(list(data))]))
        return found

    needed = ("_inputs", "_shuffle", "_num_data_shards", "_batch_size", "_size", "_num_samples")
    adapter = adapter_class(np.arange(17), np.arange(17), batch_size=2, shuffle=True)
    takes_executions = "super_batch" in inspect.signature(adapter.get_jax_iterator).parameters
    if not takes_executions or not all(hasattr(adapter, name) for name in needed):
        return False
    # If Keras were to shuffle with NumPy's global generator, this check must not move that on.
    state = np.random.get_state()
    try:
        return contents(_whole_executions(adapter, 3)) == contents(adapter.get_jax_iterator(3))
    finally:
        np.random.set_state(state)
