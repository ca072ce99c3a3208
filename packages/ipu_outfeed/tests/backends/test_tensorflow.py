import subprocess
import sys
import threading

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal

from trainrig.ipu_outfeed import OutfeedFullError, OutfeedQueue

each_mode = pytest.mark.parametrize("xla", [False, True], ids=["graph", "xla"])


def counter(queue, xla=True):
    @tf.function(jit_compile=xla)
    def count(start, stop):
        for i in tf.range(start, stop):
            queue.enqueue(i)

    return lambda start, stop: count(tf.constant(start), tf.constant(stop))


@each_mode
@pytest.mark.slow
def test_a_training_loop_delivers_each_step(queue, xla):
    weight = tf.Variable(8.0)

    @tf.function(jit_compile=xla)
    def train(steps):
        for step in tf.range(steps):
            with tf.GradientTape() as tape:
                loss = weight * weight
                queue.enqueue({"loss": loss, "rest": (step, weight, 7)})
            weight.assign_sub(0.25 * tape.gradient(loss, weight))

    train(tf.constant(3))
    train(tf.constant(1))
    got = queue.dequeue()
    assert_array_equal(got["loss"], [64, 16, 4, 1])
    assert_array_equal(got["rest"], [[0, 1, 2, 0], [8, 4, 2, 1], [7] * 4])


@each_mode
@pytest.mark.parametrize("unknown", [False, True], ids=["known shapes", "unknown shapes"])
@pytest.mark.slow
def test_every_dtype_arrives_bit_for_bit(queue, xla, unknown):
    integers = ["bool", "int8", "uint16", "int64"]
    names = [*integers, "float16", "bfloat16", "float32", "float64", "complex64"]
    rng = np.random.default_rng(0)
    arrays = [np.zeros((0, 3), np.float32), np.array([-0.0, np.inf, np.nan, 1e-45], np.float32)]
    for name in names:
        arrays.append(
            (rng.random((3, 2)) * 100 - 20).clip(0).astype(tf.as_dtype(name).as_numpy_dtype)
        )
    signature = (
        [[tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in arrays]] if unknown else None
    )
    send = tf.function(lambda xs: queue.enqueue(xs), jit_compile=xla, input_signature=signature)
    send([tf.constant(x) for x in arrays])
    for got, sent in zip(next(iter(queue)), arrays, strict=True):
        assert (got.dtype, got.shape, got.tobytes()) == (sent.dtype, sent.shape, sent.tobytes())


@each_mode
def test_unknown_shapes_and_branches(queue, xla):
    @tf.function(jit_compile=xla, input_signature=[tf.TensorSpec([None], tf.int32)])
    def step(x):
        if x[0] >= 0:
            queue.enqueue(x)

    for batch in ([0, 1, 2], [-1], [3]):
        step(batch)
    assert_array_equal(queue.dequeue(concatenate=True), range(4))


def test_shapes_that_depend_on_the_data(queue):
    step = tf.function(lambda x: queue.enqueue(x[x > 0]), jit_compile=True)
    step(tf.constant([1, -1, 2]))
    step(tf.constant([-1, -1, 3]))
    assert [list(entry) for entry in queue] == [[1, 2], [3]]


def test_eager_graph_and_xla_entries_stay_in_order(queue):
    counter(queue)(0, 2)
    counter(queue, xla=False)(2, 4)
    counter(queue)(4, 6)
    queue.enqueue(tf.constant(6))
    assert_array_equal(queue.dequeue(), range(7))


def test_the_ring_wraps_and_reports_what_it_lost():
    queue = OutfeedQueue(device_bytes=1030)  # 32 records of 32 bytes, and a gap
    count = counter(queue)
    for start in range(0, 200, 25):
        count(start, start + 25)
        assert_array_equal(queue.dequeue(), range(start, start + 25))
    count(0, 100)
    with pytest.raises(OutfeedFullError, match=r"68 entries.*attach\(model\).*device_bytes"):
        queue.dequeue()
    assert_array_equal(queue.dequeue(), range(68, 100))
    assert queue.dropped == 68


def test_the_ring_can_drop_the_oldest_or_keep_the_last():
    dropping = OutfeedQueue(device_bytes=1024, when_full="drop_oldest")
    last = OutfeedQueue("last", device_bytes=1024)
    counter(dropping)(0, 100)
    counter(last)(0, 100)
    with pytest.warns(RuntimeWarning, match="drops its oldest"):
        assert_array_equal(dropping.dequeue(), range(68, 100))
    assert (dropping.dropped, last.dequeue()) == (68, 99)


@pytest.mark.parametrize("mode", ["all", "last"])
def test_an_entry_larger_than_the_ring_is_reported(mode):
    queue = OutfeedQueue(mode, device_bytes=1024)
    send = tf.function(queue.enqueue, jit_compile=True)
    send(tf.ones(2))
    send(tf.ones(1000))
    with pytest.raises(OutfeedFullError, match="1 entries"):
        queue.dequeue()
    assert queue.dequeue().size == 2


@each_mode
@pytest.mark.slow
def test_another_thread_drains_while_the_loop_runs(xla):
    queue, got = OutfeedQueue(device_bytes=1 << 20), []
    count = counter(queue, xla)
    writer = threading.Thread(target=lambda: [count(i, i + 10) for i in range(0, 1000, 10)])
    writer.start()
    while writer.is_alive():
        writer.join(0.001)
        got += queue
    assert_array_equal(got + list(queue), range(1000))


@pytest.mark.parametrize("compile", [lambda f: f, tf.function, tf.function(jit_compile=True)])
@pytest.mark.slow
@pytest.mark.parametrize("constant", [None, 3.0, np.float32(3)], ids=["tensor", "number", "numpy"])
def test_recompute_grad_enqueues_once(queue, compile, constant):
    @tf.recompute_grad
    def square(x):
        queue.enqueue(x if constant is None else constant)
        return x * x

    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = square(x)
        return tape.gradient(y, x)

    assert compile(gradient)(tf.constant(3.0)) == 6
    assert_array_equal(queue.dequeue(), [3])


def test_vectorized_map_is_refused(queue):
    with pytest.raises(NotImplementedError, match="enqueue it outside"):
        tf.vectorized_map(lambda x: queue.enqueue(x) or x, tf.range(2))


@pytest.mark.parametrize("make", [lambda: tf.constant("a"), lambda: tf.ragged.constant([[1], []])])
def test_strings_and_ragged_tensors_are_refused(queue, make):
    with pytest.raises(TypeError, match="dense tensors"):
        tf.function(lambda: queue.enqueue(make()), autograph=False)()
    with pytest.raises(TypeError, match="dense tensors"):
        queue.enqueue(make())


def test_leaving_a_with_block_reports_what_the_ring_lost():
    with pytest.raises(OutfeedFullError, match="68 entries"), OutfeedQueue(device_bytes=1024) as q:
        counter(q)(0, 100)
    q.close()
    assert_array_equal(q.dequeue(), range(68, 100))


@pytest.mark.parametrize("mode", ["all", "last"])
def test_entries_can_come_out_as_tensors(mode):
    queue = OutfeedQueue(mode, return_tensors="tf")
    for step in range(2):
        queue.enqueue({"loss": tf.constant([step, 2], tf.float16)})
    loss = queue.dequeue()["loss"]
    assert isinstance(loss, tf.Tensor)
    assert loss.dtype == tf.float16
    assert loss.numpy().tolist() == ([[0, 2], [1, 2]] if mode == "all" else [1, 2])
    if mode == "all":
        queue.enqueue(3)
        assert [isinstance(entry, tf.Tensor) for entry in queue] == [True]


ON_TWO_DEVICES = """
import tensorflow as tf
from trainrig.ipu_outfeed import OutfeedQueue

(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
queue = OutfeedQueue()
make_step = lambda: tf.function(lambda x: queue.enqueue(2 * x), jit_compile=True, autograph=False)
with tf.device("CPU:1"):
    step = make_step()
    step(tf.constant(1.0)), step(tf.constant(2.0))
try:
    with tf.device("CPU:0"):
        make_step()(tf.constant(3.0))  # TensorFlow itself refuses the same one, with no new trace
except NotImplementedError as error:
    print("a queue for each device" in str(error), queue.dequeue())
"""


@pytest.mark.slow
def test_xla_entries_come_from_any_one_device():
    done = subprocess.run([sys.executable, "-c", ON_TWO_DEVICES], capture_output=True, text=True)
    assert done.stdout == "True [2. 4.]\n", done.stderr
