import gc
import weakref

import numpy as np

from trainrig.ipu_outfeed import OutfeedQueue
from trainrig.ipu_outfeed._core.entries import Chunk
from trainrig.ipu_outfeed._core.routes import find_sink
from trainrig.ipu_outfeed._core.tree import LEAF


def chunk_of(*numbers):
    return Chunk(LEAF, [[np.array(numbers)]], steps=len(numbers))


def test_two_enqueues_of_a_step_alternate_and_phases_merge_in_order(queue):
    queue._buffer.receive([chunk_of(0, 2), chunk_of(1, 3)], "train")
    queue._buffer.receive([chunk_of(4)], "validation")
    queue._buffer.receive([chunk_of(5, 6)], "train")
    assert list(queue) == list(range(7))


def test_a_queue_with_entries_is_freed_as_soon_as_nobody_uses_it():
    queue = OutfeedQueue()
    queue.enqueue(1)
    key, buffer = queue._sink.key, weakref.ref(queue._buffer)
    assert find_sink(key) is queue._sink
    gc.disable()
    try:
        del queue
        assert buffer() is None
        assert find_sink(key) is None
    finally:
        gc.enable()
