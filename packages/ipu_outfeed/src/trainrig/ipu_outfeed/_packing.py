"""TensorFlow tensors as one vector of bytes, so that a step costs one transfer whatever it holds.

A record is a header of 32-bit integers (its own length, the number of the layout, then each
tensor's rank and dimensions), followed by the tensors' bytes.
"""

import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from . import _arrays
from ._block import Array, Block, Column, Route
from ._staging import Entries
from ._tensorflow_private import in_xla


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


def to_bytes(tensor: Any) -> Any:
    if tensor.dtype.is_complex:
        tensor = tf.stack([tf.math.real(tensor), tf.math.imag(tensor)], axis=-1)
    flat = tf.reshape(tensor, [-1])
    if flat.dtype.is_bool:
        return tf.cast(flat, tf.uint8)
    if not in_xla() or flat.shape.is_fully_defined():
        return tf.reshape(tf.bitcast(flat, tf.uint8), [-1])
    # XLA cannot change the width of a tensor whose size depends on the data (TensorFlow 2.22).
    bits = 8 * flat.dtype.size
    words = tf.bitcast(flat, tf.as_dtype(f"uint{bits}"))
    shifts = tf.constant(list(range(0, bits, 8)), words.dtype)
    shifted = tf.bitwise.right_shift(words[:, None], shifts)
    return tf.reshape(tf.cast(shifted, tf.uint8), [-1])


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
        length = tf.reshape(tf.size(header, tf.int32), [1])
        return tf.concat([to_bytes(x) for x in (tf.concat([length, header], 0), *tensors)], 0)

    def unpack(self, records: Sequence[Array], replicas: int = 1) -> Iterator[Block]:
        """Unpack steps of one record per replica. Records may have padding at their ends."""
        steps = zip(*[iter(records)] * replicas, strict=False)
        for headers, run in itertools.groupby(steps, lambda step: list(map(_header, step))):
            shards = list(zip(*run, strict=True))
            parts = [self._split(*pair) for pair in zip(headers, shards, strict=True)]
            routes = [route for route, _ in parts[0]]
            if any([route for route, _ in part] != routes for part in parts):
                raise RuntimeError("every replica must enqueue the same structures in each step")
            columns = [Column(r, [part[i][1] for part in parts]) for i, r in enumerate(routes)]
            yield Block(len(shards[0]), columns)

    def _split(self, header: bytes, records: Sequence[Array]) -> Entries:
        numbers = iter(np.frombuffer(header, np.int32)[1:].tolist())
        entries: Entries = []
        start = len(header)
        for route, dtypes in self._layouts[next(numbers)]:
            leaves = []
            for dtype in dtypes:
                shape = list(itertools.islice(numbers, next(numbers)))
                end = start + math.prod(shape) * dtype.itemsize
                raw = np.concatenate([record[start:end] for record in records])
                leaves.append(raw.view(dtype).reshape(len(records), *shape))
                start = end
            entries.append((route, leaves))
        return entries


def _header(record: Array) -> bytes:
    return record[: 4 + 4 * int.from_bytes(record[:4].tobytes(), "little")].tobytes()
