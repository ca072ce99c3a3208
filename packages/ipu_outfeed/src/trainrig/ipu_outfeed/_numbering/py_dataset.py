"""Numbers a `keras.utils.PyDataset`, by the position of each batch and of the example in it."""

import random
import zlib
from typing import Any

import numpy as np

from .._core import rows
from .._keras import support
from .batches import count_examples

keras = support.load()

_NUMBER_IT_YOURSELF = "have its __getitem__ return (numbered(x, ids=rows), y) instead"


class NumberedBatches(keras.utils.PyDataset):  # type: ignore[name-defined, misc]
    """The batches of another `PyDataset`, which must keep each example in its place.

    Keras may shuffle the order of the batches. A data set that moves examples between them, as
    many do in `on_epoch_end`, is noticed by its labels and refused.
    """

    def __init__(self, batches: Any, ids: Any) -> None:
        super().__init__(batches.workers, batches.use_multiprocessing, batches.max_queue_size)
        self._batches = batches
        # Read now, since Keras calls `on_epoch_end` once even before the first epoch.
        first = _peek(batches, 0)
        self._batch_size = _size(first)
        self._checksums = {0: _checksum(first)}

        self._ids = None
        if ids is not None:
            self._ids = rows.encode(ids, self._count_examples())

    def _count_examples(self) -> int:
        if self.num_batches is None:
            raise ValueError(f"an endless PyDataset takes no ids; {_NUMBER_IT_YOURSELF}")
        last = self.num_batches - 1
        return int(last * self._batch_size + _size(_peek(self._batches, last)))

    @property
    def num_batches(self) -> Any:
        return self._batches.num_batches

    def __len__(self) -> int:
        if self.num_batches is None:
            raise TypeError("an endless PyDataset has no length")
        return int(self.num_batches)

    def __getitem__(self, index: int) -> Any:
        if self.num_batches is not None:
            index = range(self.num_batches)[index]
        batch = self._batches[index]
        size = _size(batch)
        self._check_in_place(index, batch, size)

        positions = np.arange(size, dtype=np.int32) + index * self._batch_size
        if isinstance(batch, np.ndarray):
            batch = (batch,)  # as Keras would have it
        return rows.add(batch, positions if self._ids is None else self._ids[positions])

    def _check_in_place(self, index: int, batch: Any, size: int) -> None:
        is_last = index + 1 == self.num_batches
        if size != self._batch_size and not is_last:
            raise ValueError(
                f"cannot number a PyDataset whose batches differ in size, as batch {index} has "
                f"{size} examples and batch 0 has {self._batch_size}; {_NUMBER_IT_YOURSELF}"
            )
        if self.num_batches is None:  # no batch comes twice, and their checksums would pile up
            return
        checksum = _checksum(batch)
        if self._checksums.setdefault(index, checksum) != checksum:
            raise ValueError(
                "cannot number a PyDataset that shuffles its examples, as this one seems to: batch "
                f"{index} has changed since it was last read; {_NUMBER_IT_YOURSELF}"
            )

    def on_epoch_begin(self) -> None:
        self._batches.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._batches.on_epoch_end()
        # Worker processes check only their own copy, and Keras would bury their error in others.
        first = _peek(self._batches, 0)
        self._check_in_place(0, first, _size(first))


def _peek(batches: Any, index: int) -> Any:
    """Read a batch that Keras did not ask for, without changing a seeded run's augmentation."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        return batches[index]
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _size(batch: Any) -> int:
    x, _, _ = keras.utils.unpack_x_y_sample_weight(batch)
    return count_examples(x)


def _checksum(batch: Any) -> int:
    """Sum up a batch's labels, which augmentation leaves alone; or its inputs, if it has none."""
    x, y, _ = keras.utils.unpack_x_y_sample_weight(batch)
    checksum = 0
    for leaf in keras.tree.flatten(x if y is None else y):
        array = np.asarray(leaf)
        if array.dtype != object:  # whose bytes are addresses
            checksum = zlib.crc32(array.tobytes(), checksum)
    return checksum
