"""Numbers a torch `Dataset` by its indices, or builds a `DataLoader` again around such a one."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import data

from .._core import rows
from .._core.arrays import Array

# What a `DataLoader` is given and keeps under the same name, apart from what makes its batches.
_LOADER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
    "in_order",
)


def number_data(source: Any, ids: Any) -> Any:
    """Return a loader or data set like `source`, whose examples have their rows."""
    if not isinstance(source, data.DataLoader):
        return _number_examples(source, ids, rows.add)
    if type(source).__iter__ is not data.DataLoader.__iter__:
        raise TypeError(
            f"cannot rebuild a {type(source).__name__}, which makes its batches in its own way; "
            "number its Dataset, and make the loader from that"
        )

    # The user's `collate_fn` must see the examples as they were, so the rows come beside them.
    dataset = _number_examples(source.dataset, ids, _side_by_side)
    options = {name: getattr(source, name) for name in _LOADER_OPTIONS}
    if source.batch_sampler is None:
        if isinstance(dataset, data.IterableDataset):
            raise _makes_its_own_batches()
        collate = _CollateWholeBatch(source.collate_fn)
        return data.DataLoader(dataset, None, sampler=source.sampler, collate_fn=collate, **options)

    options["collate_fn"] = _Collate(source.collate_fn)
    if source.batch_size is None:  # it was given a batch sampler
        return data.DataLoader(dataset, batch_sampler=source.batch_sampler, **options)
    if not isinstance(dataset, data.IterableDataset):
        options["sampler"] = source.sampler
    return data.DataLoader(dataset, source.batch_size, drop_last=source.drop_last, **options)


def _side_by_side(example: Any, row: Any) -> tuple[Any, Any]:
    return example, row


def _makes_its_own_batches() -> ValueError:
    return ValueError(
        "cannot number a data set whose items are whole batches, as it does not say which examples "
        "they hold; have it return (numbered(x, ids=rows), y) instead"
    )


def _number_examples(dataset: Any, ids: Any, join: Callable[[Any, Any], Any]) -> Any:
    if isinstance(dataset, data.IterableDataset):
        return _NumberedStream(dataset, None if ids is None else rows.encode(ids), join)
    if ids is None:
        return _NumberedDataset(dataset, np.arange(len(dataset), dtype=np.int32), join)
    return _NumberedDataset(dataset, rows.encode(ids, len(dataset)), join)


class _NumberedDataset(data.Dataset[Any]):
    """`join` makes an item out of an example and its row."""

    def __init__(self, dataset: Any, encoded: Array, join: Callable[[Any, Any], Any]) -> None:
        self.dataset = dataset
        self._rows = encoded
        self._join = join

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        return self._join(self.dataset[index], self._rows[index])

    def __getitems__(self, indices: list[Any]) -> Any:
        """Keep the quick way to read a batch, where the data set has one."""
        read_many = getattr(self.dataset, "__getitems__", None)
        if read_many is None:
            return [self[index] for index in indices]
        examples = read_many(indices)
        if self._join is _side_by_side and not isinstance(examples, list):
            return examples, self._rows[indices]  # already a batch, for a `collate_fn` to match
        return list(map(self._join, examples, self._rows[indices]))


class _NumberedStream(data.IterableDataset[Any]):
    """The same for an `IterableDataset`, which must yield its examples in one order."""

    def __init__(
        self, dataset: Any, encoded: Array | None, join: Callable[[Any, Any], Any]
    ) -> None:
        self.dataset = dataset
        self._rows = encoded
        self._join = join

    def __iter__(self) -> Iterator[Any]:
        worker = data.get_worker_info()
        if worker is not None and worker.num_workers > 1:
            raise ValueError(
                "cannot number an IterableDataset that several workers share, as each would count "
                "from 0; use one worker, or have collate_fn return (numbered(x, ids=rows), y)"
            )
        position = -1
        for position, example in enumerate(self.dataset):
            if self._rows is None:
                yield self._join(example, np.int32(position))
            elif position < len(self._rows):
                yield self._join(example, self._rows[position])
            else:
                raise ValueError(f"the data set has more examples than its {len(self._rows)} ids")
        if self._rows is not None and position + 1 < len(self._rows):
            raise ValueError(
                f"the data set has {position + 1} examples for its {len(self._rows)} ids, so they "
                "may have been given the wrong ones; leave out the ids of those that it skips"
            )


class _Collate:
    """Makes a batch of `(example, row)` pairs. It is a class so that workers can unpickle it."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, pairs: Any) -> Any:
        if isinstance(pairs, tuple):
            examples, encoded = pairs
            return self._numbered_batch(examples, encoded)
        examples, encoded = zip(*pairs, strict=True)
        return self._numbered_batch(list(examples), encoded)

    def _numbered_batch(self, examples: Any, encoded: Sequence[Any]) -> Any:
        return rows.add(self._collate(examples), torch.from_numpy(np.array(encoded)))


class _CollateWholeBatch(_Collate):
    """For a loader whose sampler gives lists of indices, with which the data set reads a batch."""

    def __call__(self, pairs: Any) -> Any:
        batch, encoded = pairs
        if np.ndim(encoded) == 0:
            raise _makes_its_own_batches()
        return self._numbered_batch(batch, encoded)
