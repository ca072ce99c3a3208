"""A ring of words in a TensorFlow variable: the only way out of a loop that XLA runs whole.

Positions count the words ever written, so they never wrap. Each record is followed by a footer
with its own start and the end of the record before it, and the host reads from the newest back.
"""

import threading
from typing import Any

import numpy as np
import tensorflow as tf

from . import _staging
from ._block import Array, Route
from ._packing import Codec, from_words, to_words
from ._tensorflow_private import plain_variable, update_slice

FOOTER_WORDS = 4


class Ring:
    def __init__(self, queue: Any) -> None:
        self._queue, self._size = queue, queue._device_bytes // 4
        self._codec = Codec()
        self._lock = threading.Lock()
        self._read_both = tf.function(_values, jit_compile=True, autograph=False)
        self._read_to = self._records_read = 0
        with tf.init_scope():
            self._data = plain_variable(tf.zeros([self._size], tf.uint32))
            self._written = plain_variable(tf.zeros([2], tf.int64))  # words and records

    def write(self, route: Route, leaves: list[Any]) -> None:
        record = self._codec.pack([(route, leaves)])
        head, count = tf.unstack(self._written.read_value())
        # Of a record that is larger than the ring, write only a footer that marks it as lost.
        fits = tf.size(record) <= self._size - FOOTER_WORDS
        record = record[: tf.size(record) * tf.cast(fits, tf.int32)]
        length = tf.size(record, tf.int64) + FOOTER_WORDS
        offset = head % self._size
        start = tf.where(offset + length <= self._size, head, head - offset + self._size)
        footer = tf.stack([tf.where(fits, start, tf.constant(-1, tf.int64)), head])
        framed = tf.concat([record, *to_words(footer)], 0)
        indices = tf.cast([start % self._size], tf.int32)
        self._data.assign(update_slice(self._data, framed, indices))
        self._written.assign(tf.stack([start + length, count + 1]))

    def read(self) -> None:
        """Move the records that are new to the queue."""
        with self._lock, tf.init_scope():
            written = self._written.numpy().tolist()
            if written[1] == self._records_read:
                return
            # Another thread may be running the writer, so take both variables in one XLA call.
            data, written = (x.numpy() for x in self._read_both(self._data, self._written))
            head, count = written.tolist()
            found = self._newest(data, head)
            records = [record for record in found if record is not None]
            lost = count - self._records_read - len(records)
            self._read_to, self._records_read = head, count
            for block in self._codec.unpack(records):
                self._queue._receive(block, _staging.current_phase())
        if lost:
            self._queue._overwritten(lost, latest_kept=found[-1] is not None)

    def _newest(self, data: Array, head: int) -> list[Array | None]:
        """Return the unread records that have a footer left, with None for those that are lost."""
        records = []
        end, oldest = head, head - self._size
        while end > self._read_to and end - FOOTER_WORDS >= oldest:
            footer = (end - FOOTER_WORDS) % self._size
            start, end_before = from_words(data[footer : footer + FOOTER_WORDS], np.dtype(np.int64))
            records.append(data[start % self._size : footer] if start >= max(oldest, 0) else None)
            end = int(end_before)
        return records[::-1]


def _values(data: Any, written: Any) -> tuple[Any, Any]:
    return data.read_value(), written.read_value()
