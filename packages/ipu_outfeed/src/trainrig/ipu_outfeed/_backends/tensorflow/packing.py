"""TensorFlow tensors as one vector of 32-bit words, so that a step costs one transfer.

Such a *record* is a header followed by the tensors' bits. For a float32 scalar and a float32 matrix
of shape `[2, 3]`, it is:

    6            the length of the header
    0            the number of the layout, which stands for the routes and dtypes
    0            the rank of the scalar
    2, 2, 3      the rank and the dimensions of the matrix
    ...          one word of the scalar, and six of the matrix

Shapes are in the record because they may be unknown until the graph runs. The unit is a word rather
than a byte because XLA is slow to change the width of a tensor, and cannot where its size depends
on the data.
"""

import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ..._core import arrays, tree
from ..._core.arrays import Array
from ..._core.block import Block, Column
from ..._core.routes import Entry, Route

WORD_BYTES = 4
_WORD_BITS = 32
_TWO_WORDS = 2 * WORD_BYTES


def as_tensor(leaf: Any) -> Any:
    """Return a leaf as a dense tensor that passes no gradient, or raise `TypeError`."""
    if isinstance(leaf, (tf.RaggedTensor, tf.SparseTensor)):
        raise arrays.not_an_array(leaf)
    try:
        tensor = tf.convert_to_tensor(leaf)
    except (TypeError, ValueError) as error:
        raise arrays.not_an_array(leaf) from error
    if not (tensor.dtype.is_numeric or tensor.dtype.is_bool):
        raise arrays.not_an_array(leaf)
    return tf.stop_gradient(tensor)


def nest_of_tensors(value: Any) -> Any:
    """Turn the NumPy arrays of a nest into tensors, and uneven shards into a ragged tensor."""
    leaves, spec = tree.flatten(value)
    tensors = []
    for leaf in leaves:
        if leaf.dtype == object:
            tensors.append(tf.ragged.stack(list(leaf)))
        else:
            tensors.append(tf.convert_to_tensor(leaf))
    return tree.unflatten(spec, tensors)


def to_words(tensor: Any) -> list[Any]:
    """Return the bits of a tensor as vectors of words, to be concatenated.

    An element of up to 32 bits takes one word. For 64-bit elements, there is a vector of all the
    low words and then one of all the high words. A complex number counts as two elements.
    """
    if tensor.dtype.is_complex:
        tensor = tf.stack([tf.math.real(tensor), tf.math.imag(tensor)], axis=-1)
    bits = tf.reshape(tensor, [-1])
    if not bits.dtype.is_bool:
        bits = tf.bitcast(bits, tf.as_dtype(f"uint{8 * bits.dtype.size}"))

    words = [tf.cast(bits, tf.uint32)]
    if bits.dtype.size == _TWO_WORDS:
        words.append(tf.cast(tf.bitwise.right_shift(bits, _WORD_BITS), tf.uint32))
    return words


def from_words(words: Array, dtype: Any) -> Array:
    """Undo `to_words` along the last axis, into a new array."""
    element_bytes = dtype.itemsize
    if dtype.kind == "c":
        element_bytes //= 2
    bits = words.astype(f"u{element_bytes}", order="C")
    if element_bytes == _TWO_WORDS:
        low, high = np.split(bits, 2, axis=-1)
        bits = low | (high << _WORD_BITS)
    return np.asarray(bits.view(dtype))


class _Field(NamedTuple):
    """What is known of an entry as soon as it is traced."""

    route: Route
    dtypes: tuple[Any, ...]


# The fields of all the entries in a record.
_Layout = tuple[_Field, ...]


class Codec:
    """Packs entries on the device and unpacks them on the host, which shares its layouts."""

    def __init__(self) -> None:
        self._layouts: list[_Layout] = []
        self._lock = threading.Lock()  # each replica is traced in a thread of its own

    def pack(self, entries: Sequence[Entry]) -> Any:
        """Return a tensor with the record of `entries`, whose leaves are tensors."""
        fields = []
        tensors: list[Any] = []
        for route, leaves in entries:
            dtypes = [np.dtype(leaf.dtype.as_numpy_dtype) for leaf in leaves]
            fields.append(_Field(route, tuple(dtypes)))
            tensors += leaves

        header_parts = [[self._number_of(tuple(fields))]]
        for tensor in tensors:
            header_parts += [[tf.rank(tensor)], tf.shape(tensor, tf.int32)]
        header = tf.concat(header_parts, axis=0)
        header_length = 1 + tf.size(header, tf.int32)
        header = tf.concat([[header_length], header], axis=0)

        words = to_words(header)
        for tensor in tensors:
            words += to_words(tensor)
        return tf.concat(words, axis=0)

    def _number_of(self, layout: _Layout) -> int:
        with self._lock:
            if layout not in self._layouts:
                self._layouts.append(layout)
            return self._layouts.index(layout)

    def unpack(self, records: Any, replicas: int = 1) -> Iterator[Block]:
        """Yield the blocks of `records`, which is a list or the padded rows of one array.

        Each step has one record per replica: with two replicas, rows 0 and 1 are the first step.
        """
        for start, stop in _spans_of_one_shape(records, replicas):
            entries_by_replica = []
            for replica in range(replicas):
                its_records = records[start + replica : stop : replicas]
                entries_by_replica.append(self._split(np.asarray(its_records)))
            steps = (stop - start) // replicas
            yield Block(steps, _columns(entries_by_replica))

    def _split(self, records: Array) -> list[Entry]:
        """Cut rows that have one header into entries, whose leaves have one step for each row."""
        header_length = int(records[0, 0])
        header = iter(records[0, 1:header_length].tolist())
        layout = self._layouts[next(header)]

        start = header_length
        entries = []
        for route, dtypes in layout:
            leaves = []
            for dtype in dtypes:
                rank = next(header)
                shape = list(itertools.islice(header, rank))
                words_per_element = max(1, dtype.itemsize // WORD_BYTES)
                stop = start + math.prod(shape) * words_per_element
                elements = from_words(records[:, start:stop], dtype)
                leaves.append(elements.reshape(len(records), *shape))
                start = stop
            entries.append(Entry(route, leaves))
        return entries


def _columns(entries_by_replica: Sequence[Sequence[Entry]]) -> list[Column]:
    """Put each replica's first entry in one column, each one's second in the next, and so on."""
    routes = [entry.route for entry in entries_by_replica[0]]
    for entries in entries_by_replica[1:]:
        if [entry.route for entry in entries] != routes:
            raise RuntimeError(
                "the replicas enqueued different structures in one step; make the same calls "
                "of enqueue on every replica"
            )
    columns = []
    for position, route in enumerate(routes):
        columns.append(Column(route, [entries[position].leaves for entries in entries_by_replica]))
    return columns


def _spans_of_one_shape(records: Any, replicas: int) -> Iterator[tuple[int, int]]:
    """Yield the first row and the end of each series of steps that have the same headers."""
    count = len(records) - len(records) % replicas  # an error may have cut the last step short
    if count and isinstance(records, np.ndarray):
        header_length = records[0, 0]
        headers = records[:count, :header_length]
        if (headers == headers[0]).all():  # the usual case, and much the quicker
            yield 0, count
            return

    header_bytes = [record[: record[0]].tobytes() for record in records]
    steps = [header_bytes[row : row + replicas] for row in range(0, count, replicas)]
    start = 0
    for _, alike in itertools.groupby(steps):
        stop = start + replicas * len(list(alike))
        yield start, stop
        start = stop
