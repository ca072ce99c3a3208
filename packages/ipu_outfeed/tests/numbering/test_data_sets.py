"""`PyDataset` and torch's loaders, which Keras takes on every back end."""

import random

import keras
import numpy as np
import pytest
import torch
from torch.utils import data

from trainrig.ipu_outfeed import numbered

from .sources import COUNT, NAMES, X, Y, fit

pytestmark = pytest.mark.slow


class Batches(keras.utils.PyDataset):
    def __init__(self, *, shuffles=False, numbers=False, **options):
        super().__init__(**options)
        self.order, self.shuffles, self.numbers = np.arange(COUNT), shuffles, numbers

    def __len__(self):
        return 6

    def __getitem__(self, index):
        rows = self.order[4 * index : 4 * index + 4]
        x = X[rows] + np.random.default_rng().random((1, 1), np.float32)  # as if augmented
        return (numbered(x, rows) if self.numbers else x), Y[rows]

    def on_epoch_end(self):
        if self.shuffles:
            self.order = np.random.default_rng(self.order).permutation(COUNT)


@pytest.mark.parametrize(("ids", "workers"), [(None, 1), (NAMES, 2)], ids=["plain", "ids, threads"])
def test_a_py_dataset_whose_batches_keras_shuffles(ids, workers):
    # With workers, Keras itself may feed a batch twice in one epoch and not in the next.
    fit(numbered(Batches(workers=workers), ids), ids=ids, shuffle=True, each_once=workers == 1)


def test_a_py_dataset_that_shuffles_is_refused_unless_it_numbers_its_own_batches():
    with pytest.raises(ValueError, match=r"shuffles its examples.*ids=rows"):
        fit(numbered(Batches(shuffles=True)))
    fit(Batches(shuffles=True, numbers=True))


def test_a_py_dataset_with_uneven_batches_is_refused():
    class Uneven(Batches):
        def __getitem__(self, index):
            return X[: index + 1], Y[: index + 1]

    with pytest.raises(ValueError, match="batches differ in size"):
        numbered(Uneven())[1]


PAIRS = data.TensorDataset(torch.from_numpy(X), torch.from_numpy(Y))


class Stream(data.IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


def collate_plain_pairs(pairs):
    assert {len(pair) for pair in pairs} == {2}
    return tuple(torch.stack(column) for column in zip(*pairs, strict=True))


def in_batches():
    return data.BatchSampler(data.RandomSampler(PAIRS), 4, drop_last=False)


LOADERS = {
    "shuffled": lambda: data.DataLoader(PAIRS, 4, shuffle=True, collate_fn=collate_plain_pairs),
    "batch sampler": lambda: data.DataLoader(
        data.Subset(PAIRS, range(COUNT)), batch_sampler=in_batches()
    ),
    "lists of indices": lambda: data.DataLoader(PAIRS, None, sampler=in_batches()),
    "iterable": lambda: data.DataLoader(Stream(), 4),
}


@pytest.mark.filterwarnings("ignore:Your input ran out of data")  # as Keras 3.12 says at the end
@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_a_torch_loader(make):
    fit(numbered(make(), NAMES), ids=NAMES)


def test_a_torch_dataset_for_a_loader_of_ones_own():
    fit(data.DataLoader(numbered(PAIRS), 4, shuffle=True))


# JAX and Python 3.12 warn of any fork in a process that has threads.
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_loader_keeps_its_workers_and_its_order():
    def loader():
        generator = torch.Generator().manual_seed(0)
        return data.DataLoader(PAIRS, 4, True, num_workers=1, drop_last=True, generator=generator)

    for (x, y), (_, expected) in zip(numbered(loader()), loader(), strict=True):
        assert x["numbered_row"].tolist() == y.ravel().tolist() == expected.ravel().tolist()


def test_a_loader_whose_items_are_whole_batches_is_refused():
    with pytest.raises(ValueError, match="items are whole batches"):
        next(iter(numbered(data.DataLoader([(X, Y)], batch_size=None))))


def test_a_stream_with_fewer_examples_than_ids_is_refused():
    with pytest.raises(ValueError, match="22 examples for its 23 ids"):
        list(numbered(Stream(), np.arange(COUNT + 1)))


@pytest.mark.parametrize("ids", [None, NAMES])
def test_numbering_draws_none_of_the_random_numbers_of_a_seeded_run(ids):
    class Augmented(Batches):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + np.random.random() + random.random(), y

    keras.utils.set_random_seed(0)
    expected = np.random.random(), random.random()
    keras.utils.set_random_seed(0)
    numbered(Augmented(), ids).on_epoch_end()
    assert (np.random.random(), random.random()) == expected
