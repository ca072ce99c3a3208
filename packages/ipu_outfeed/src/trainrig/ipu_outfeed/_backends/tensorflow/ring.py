"""A ring buffer in a TensorFlow variable: the only way out of a loop that XLA runs whole.

A *position* counts the words ever written, so it never wraps. Its place in the variable is the
position modulo the size, and the word there is intact while it is within one size of the *head*,
which is the position after the newest record.

A record is never split: one that does not fit before the end of the variable starts at its
beginning, and leaves a gap. Each record is followed by a *footer* with two positions, its own start
and the end of the footer before it. The host follows these from the head backwards, until it meets
what it has already read or what has been overwritten.
"""

import threading
from typing import Any

import numpy as np
import tensorflow as tf

from ..._core import delivery
from ..._core.arrays import Array
from ..._core.buffer import Buffer
from ..._core.routes import Entry
from .packing import WORD_BYTES, Codec, from_words, to_words
from .private import plain_variable, update_slice

FOOTER_WORDS = 4  # two 64-bit positions
# What a footer gives as the start of a record that was larger than the whole ring.
_TOO_LARGE = -1


class Ring:
    """The ring buffer of one queue. XLA code writes to it, and the host moves that to `buffer`."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer
        self._size = buffer.device_bytes // WORD_BYTES
        self._codec = Codec()
        self._device = _current_device()
        # The first write is being traced now, and the variables must outlive that graph.
        with tf.init_scope():
            self._data = plain_variable(tf.zeros([self._size], tf.uint32))
            # The head, and the number of records ever written.
            self._written = plain_variable(tf.zeros([2], tf.int64))

        self._lock = threading.Lock()
        self._read_both = tf.function(_read_variables, jit_compile=True, autograph=False)
        self._read_to = 0  # the head at the last read
        self._records_read = 0  # the number of records at the last read, lost ones included

    def write(self, entry: Entry) -> None:
        """Add the operations that write one entry to the graph that is being traced."""
        self._require_same_device()
        record = self._codec.pack([entry])
        head, count = tf.unstack(self._written.read_value())

        # Of a record that is larger than the ring, write only a footer that marks it as lost.
        fits_in_ring = tf.size(record) <= self._size - FOOTER_WORDS
        record = record[: tf.size(record) * tf.cast(fits_in_ring, tf.int32)]
        length = tf.size(record, tf.int64) + FOOTER_WORDS

        offset = head % self._size
        next_lap = head - offset + self._size
        start = tf.where(offset + length <= self._size, head, next_lap)

        start_in_footer = tf.where(fits_in_ring, start, tf.constant(_TOO_LARGE, tf.int64))
        footer = tf.stack([start_in_footer, head])
        words = tf.concat([record, *to_words(footer)], axis=0)
        indices = tf.cast([start % self._size], tf.int32)
        self._data.assign(update_slice(self._data, words, indices))
        self._written.assign(tf.stack([start + length, count + 1]))

    def _require_same_device(self) -> None:
        """XLA code reaches only the variables of its own device."""
        device = _current_device()
        if device != self._device:
            raise NotImplementedError(
                f"cannot enqueue from XLA code on {device}, as this queue already takes entries "
                f"from {self._device} and the two have no order; use a queue for each device"
            )

    def read(self) -> None:
        """Move the records that are new to the queue, and report those that were lost."""
        with self._lock, tf.init_scope(), tf.device(self._data.device):
            # Look at the small variable first, to spare copying the large one for nothing.
            _, count = self._written.numpy().tolist()
            if count == self._records_read:
                return
            # Another thread may be running the writer, so take both variables in one XLA call.
            data, written = self._read_both(self._data, self._written)
            head, count = written.numpy().tolist()

            unread = self._unread_records(data.numpy(), head)
            intact = [record for record in unread if record is not None]
            lost = count - self._records_read - len(intact)
            self._read_to = head
            self._records_read = count
            for block in self._codec.unpack(intact):
                (column,) = block.columns  # each record has a single entry
                self._buffer.receive([block.chunk_of(column)], delivery.current_phase())
        if lost:
            self._buffer.report_overwritten(lost, latest_kept=unread[-1] is not None)

    def _unread_records(self, data: Array, head: int) -> list[Array | None]:
        """Return the unread records that still have a footer, oldest first; None for a lost one."""
        oldest_intact = head - self._size
        records: list[Array | None] = []
        end = head
        while end > self._read_to and end - FOOTER_WORDS >= oldest_intact:
            footer_offset = (end - FOOTER_WORDS) % self._size
            footer = data[footer_offset : footer_offset + FOOTER_WORDS]
            start, previous_end = from_words(footer, np.dtype(np.int64)).tolist()
            if start == _TOO_LARGE or start < oldest_intact:
                records.append(None)
            else:
                records.append(data[start % self._size : footer_offset])
            end = previous_end
        records.reverse()
        return records


def _read_variables(data: Any, written: Any) -> tuple[Any, Any]:
    return data.read_value(), written.read_value()


def _current_device() -> str:
    """Return the device of the call for which a function is being traced."""
    with tf.init_scope():
        return str(tf.zeros([1]).device)
