import collections
import copy
import dataclasses
import enum
import pickle
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from trainrig.ipu_outfeed import OutfeedFullError, OutfeedMode, OutfeedQueue

Pair = collections.namedtuple("Pair", "left right")
ENTRY = 1000 + 256  # what one `kilobyte` counts as


def kilobyte(number):
    return np.full(1000, number, np.uint8)


def filled(values, *args, **options):
    queue = OutfeedQueue(*args, **options)
    for value in values:
        queue.enqueue(value)
    return queue


def test_dequeue_keeps_the_structure_and_adds_a_step_axis():
    queue = filled({"z": Pair(i, [np.ones(2) * i, None]), "a": (i > 0,)} for i in range(3))
    got = queue.dequeue()
    assert list(got) == ["z", "a"]
    assert type(got["z"]) is Pair
    assert_array_equal(got["z"].left, [0, 1, 2])
    assert_array_equal(got["z"].right[0], [[0, 0], [1, 1], [2, 2]])
    assert got["z"].right[1] is None
    assert_array_equal(got["a"][0], np.array([False, True, True]), strict=True)


def test_a_drained_queue_gives_zero_steps():
    queue = filled([{"a": np.ones((2, 3), np.int16)}])
    queue.dequeue()
    assert queue.enqueued
    assert_array_equal(queue.dequeue()["a"], np.empty((0, 2, 3), np.int16), strict=True)
    assert queue.dequeue(concatenate=True)["a"].shape == (0, 3)


def test_a_queue_that_was_never_used_says_so():
    queue = OutfeedQueue()
    assert not queue.enqueued
    assert list(queue) == []
    with pytest.raises(ValueError, match="nothing was ever enqueued"):
        queue.dequeue()


def test_a_ragged_batch_is_not_lost_to_the_error():
    queue = filled([np.array([0, 1]), np.array([2, 3]), np.array([4])])
    with pytest.raises(ValueError, match="concatenate=True"):
        queue.dequeue()
    assert_array_equal(queue.dequeue(concatenate=True), range(5))


@pytest.mark.parametrize("other", [np.ones((1, 3)), np.ones((1, 2), np.int8), [np.ones((1, 2))]])
def test_entries_that_cannot_be_joined_can_be_iterated(other):
    queue = filled([np.ones((1, 2)), other])
    with pytest.raises(ValueError, match="iterate"):
        queue.dequeue(concatenate=True)
    assert_array_equal(list(queue)[1], other, strict=True)


def test_iteration_removes_only_what_it_yields():
    queue = filled(range(4))
    assert next(iter(queue)) == 0
    assert_array_equal(queue.dequeue(), [1, 2, 3])


def test_an_entry_is_a_copy():
    array = np.zeros(2)
    queue = filled([array])
    array += 1
    assert_array_equal(queue.dequeue(), [[0, 0]])


GraphcoreMode = enum.Enum("IPUOutfeedMode", {"ALL": "all", "LAST": "get_last"})


@pytest.mark.parametrize("mode", [OutfeedMode.LAST, "get_last", "last", GraphcoreMode.LAST])
def test_last_keeps_the_latest_entry_only(mode):
    queue = filled(map(kilobyte, range(9)), mode, max_bytes=2 * ENTRY)
    for _ in range(2):
        assert_array_equal(queue.dequeue(), kilobyte(8))
    assert queue.dropped == 0
    with pytest.raises(ValueError, match="LAST"):
        iter(queue)


def test_a_full_queue_raises_and_keeps_its_entries():
    queue = filled(map(kilobyte, range(3)), max_bytes=3 * ENTRY)
    with pytest.raises(OutfeedFullError, match="max_bytes"):
        queue.enqueue(kilobyte(3))
    assert_array_equal(queue.dequeue()[:, 0], [0, 1, 2])
    queue.enqueue(kilobyte(3))
    assert_array_equal(queue.dequeue()[:, 0], [3])


def test_dropping_the_oldest_warns_once_and_counts():
    with pytest.warns(RuntimeWarning, match="drops its oldest") as caught:
        queue = filled(map(kilobyte, range(10)), max_bytes=3 * ENTRY, when_full="drop_oldest")
    assert (len(caught), queue.dropped) == (1, 7)
    assert_array_equal(queue.dequeue()[:, 0], [7, 8, 9])


@pytest.mark.parametrize("drain", [list, lambda queue: list(queue.dequeue())])
def test_another_thread_drains_each_entry_once_and_in_order(drain):
    queue, got = filled([0]), []
    writer = threading.Thread(target=lambda: [queue.enqueue(i) for i in range(1, 3000)])
    writer.start()
    while writer.is_alive():
        got += drain(queue)
    assert_array_equal(got + drain(queue), range(3000))


def test_a_phase_needs_attach():
    queue = filled([1])
    with pytest.raises(ValueError, match=r"attach\(model\)"):
        queue.dequeue(phase="train")
    with pytest.raises(ValueError, match="phase must be"):
        queue.dequeue(phase="val")
    with pytest.raises(ValueError, match="phase must be"):
        queue.steps(phase="val")
    assert_array_equal(queue.dequeue(), [1])


def test_a_size_in_words_is_named():
    with pytest.raises(TypeError, match="max_bytes must be a number of bytes, got '1GB'"):
        OutfeedQueue(max_bytes="1GB")


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_queue_says_that_it_cannot_be_copied(duplicate):
    with pytest.raises(TypeError, match="OutfeedQueue cannot be copied"):
        duplicate(OutfeedQueue())


@pytest.mark.parametrize(
    "options",
    [{"outfeed_mode": "first"}, {"max_bytes": 0}, {"when_full": "block"}, {"device_bytes": 8}],
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        OutfeedQueue(**options)


@pytest.mark.parametrize("value", ["text", object(), {1, 2}])
def test_only_numbers_can_be_enqueued(value):
    with pytest.raises(TypeError, match="dense tensors"):
        OutfeedQueue().enqueue({"a": value})


def test_a_closed_queue_keeps_its_entries_and_takes_more():
    with OutfeedQueue() as queue:
        queue.enqueue(1)
    queue.close()
    queue.enqueue(2)
    assert_array_equal(queue.dequeue(), [1, 2])


@dataclasses.dataclass(frozen=True)
class Checked:
    loss: float

    def __post_init__(self):
        assert np.ndim(self.loss) == 0


def test_a_dataclass_arrives_as_itself(queue):
    queue.enqueue(Checked(1.0))
    queue.enqueue(Checked(2.0))
    got = queue.dequeue()
    assert (type(got), got.loss.tolist()) == (Checked, [1, 2])
