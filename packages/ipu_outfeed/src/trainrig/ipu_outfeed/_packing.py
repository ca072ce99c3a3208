"""TensorFlow tensors as one vector of 32-bit words, so that a step costs one transfer.

A record is a header (its own length, the number of the layout, then each tensor's rank and
dimensions), followed by the tensors' bits. Words rather than bytes, because XLA is slow to change
the width of a tensor, and cannot where its size depends on the data.
"""

import itertools
import math
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from . import _arrays
from ._block import Array, Block, Column, Route
from ._staging import Entries


def as_tensor(leaf: Any) -> Any:
    if isinstance(leaf, (tf.RaggedTensor, tf.SparseTensor)):
        raise _arrays.not_an_array(leaf)
    try:
        tensor = tf.convert_to_tensor(leaf)
    except (TypeError, ValueError) as error:
        raise _arrays.not_an_array(leaf) from error
    if not (tensor.dtype.is_numeric or tensor.dtype.is_bool):
        raise _arrays.not_an_array(leaf)
    return tf.stop_gradient(tensor)


def to_words(tensor: Any) -> list[Any]:
    """Return a word for each element; for 64-bit elements, all low words and then all high ones."""
    if tensor.dtype.is_complex:
        tensor = tf.stack([tf.math.real(tensor), tf.math.imag(tensor)], axis=-1)
    bits = tf.reshape(tensor, [-1])
    if not bits.dtype.is_bool:
        bits = tf.bitcast(bits, tf.as_dtype(f"uint{8 * bits.dtype.size}"))
    halves = [bits, tf.bitwise.right_shift(bits, 32)] if bits.dtype.size == 8 else [bits]
    return [tf.cast(half, tf.uint32) for half in halves]


def from_words(words: Array, dtype: Any) -> Array:
    """Undo `to_words` along the last axis."""
    size = dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize
    bits = words.astype(f"u{size}", order="C")
    if size == 8:
        low, high = np.split(bits, 2, axis=-1)
        bits = low | high << 32
    return np.asarray(bits.view(dtype))


class _Field(NamedTuple):
    route: Route
    dtypes: tuple[Any, ...]


class Codec:
    """Packs entries on the device and unpacks them on the host, which shares its layouts."""

    def __init__(self) -> None:
        self._layouts: list[tuple[_Field, ...]] = []
        self._lock = threading.Lock()

    def pack(self, entries: Entries) -> Any:
        layout = tuple(
            _Field(route, tuple(np.dtype(x.dtype.as_numpy_dtype) for x in leaves))
            for route, leaves in entries
        )
        with self._lock:
            if layout not in self._layouts:
                self._layouts.append(layout)
        tensors = [x for _, leaves in entries for x in leaves]
        shapes = [part for x in tensors for part in ([tf.rank(x)], tf.shape(x, tf.int32))]
        header = tf.concat([[self._layouts.index(layout)], *shapes], 0)
        header = tf.concat([[1 + tf.size(header, tf.int32)], header], 0)
        return tf.concat([words for x in (header, *tensors) for words in to_words(x)], 0)

    def unpack(self, records: Any, replicas: int = 1) -> Iterator[Block]:
        """Unpack steps of one record per replica: a list, or the padded rows of one array."""
        for start, stop in _runs_of_one_shape(records, replicas):
            shards = [records[start + replica : stop : replicas] for replica in range(replicas)]
            parts = [self._split(np.asarray(shard)) for shard in shards]
            routes = [route for route, _ in parts[0]]
            if any([route for route, _ in part] != routes for part in parts):
                raise RuntimeError(
                    "the replicas enqueued different structures in one step; make the same calls "
                    "of enqueue on every replica"
                )
            columns = [Column(r, [part[i][1] for part in parts]) for i, r in enumerate(routes)]
            yield Block(len(shards[0]), columns)

    def _split(self, records: Array) -> Entries:
        start = int(records[0, 0])
        numbers = iter(records[0, 1:start].tolist())
        entries: Entries = []
        for route, dtypes in self._layouts[next(numbers)]:
            leaves = []
            for dtype in dtypes:
                shape = list(itertools.islice(numbers, next(numbers)))
                end = start + math.prod(shape) * max(1, dtype.itemsize // 4)
                leaves.append(
                    from_words(records[:, start:end], dtype).reshape(len(records), *shape)
                )
                start = end
            entries.append((route, leaves))
        return entries


def _runs_of_one_shape(records: Any, replicas: int) -> Iterator[tuple[int, int]]:
    count = len(records) - len(records) % replicas  # an error may have cut the last step short
    if count and isinstance(records, np.ndarray):
        headers = records[:count, : records[0, 0]]
        if (headers == headers[0]).all():  # the usual case, and much the quicker
            yield 0, count
            return
    keys = (record[: record[0]].tobytes() for record in records)
    start = 0
    for _, run in itertools.groupby(zip(*[keys] * replicas, strict=False)):
        stop = start + replicas * len(list(run))
        yield start, stop
        start = stop
