import copy
import pickle
import threading

import keras
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from trainrig import ipu_outfeed as outfeed
from trainrig.ipu_outfeed import OutfeedFullError, OutfeedQueue, attach

from ..keras_models import BACKEND, FAST, MANY, MSE, QUIET, Spy, SpyCell, counting, zero_model

pytestmark = pytest.mark.slow


def labelled(queue, **options):
    return zero_model(outfeed.wrap_loss_in_label_enqueuer(MSE, queue)(), **options)


def rows(queue, **options):
    return queue.dequeue(concatenate=True, **options)[:, 0].tolist()


def test_every_entry_point_has_its_phase():
    queue = OutfeedQueue()
    model = zero_model(layers=[Spy(queue)])
    x, y = counting(66)
    attach(model)
    model.fit(x[:2], y[:2], **QUIET)
    model.evaluate(x[2:4], y[2:4], verbose=0)
    assert_array_equal(model.predict(x, batch_size=2, verbose=0), 0 * y)
    model.fit(x[4:6], y[4:6], **QUIET)
    assert rows(queue, phase="validation") == [2, 3]
    assert [batch[0, 0] for batch in queue.steps(phase="train")] == [0, 4]
    assert rows(queue, phase="predict") == list(range(66))
    assert list(queue) == []


def test_single_batches_a_new_compile_and_detaching():
    queue = OutfeedQueue()
    model = labelled(queue, steps_per_execution=1)
    x, y = counting(2)
    before = set(vars(model))
    with attach(model):
        attach(model).detach()  # the other handle still holds
        model.train_on_batch(x, y)
        model.compile("sgd", model.loss, jit_compile=FAST["jit_compile"])
        model.train_on_batch(x, y + 2)
        model.test_on_batch(x, y + 4)
    assert rows(queue, phase="train") == [0, 1, 2, 3]
    model.test_on_batch(x, y + 6)
    assert rows(queue, phase="validation") == [4, 5]
    assert rows(queue) == [6, 7]
    assert not [name for name in set(vars(model)) - before if "step" in name or "make" in name]


def test_closing_twice_leaves_another_handle_in_place():
    queue = OutfeedQueue()
    model = labelled(queue)
    first, second = attach(model), attach(model)
    first.close()
    first.close()
    first.detach()
    model.fit(*counting(2), **QUIET)
    assert rows(queue, phase="train") == [0, 1]
    second.close()
    assert "make_train_function" not in vars(model)


def test_entries_from_before_attach_get_no_phase():
    queue = OutfeedQueue()
    model = labelled(queue)
    x, y = counting(2)
    model.evaluate(x, y + 2, verbose=0)
    attach(model)
    model.fit(x, y, **QUIET)
    assert rows(queue, phase="train") == [0, 1]
    assert rows(queue) == [2, 3]


def test_a_callback_finds_each_executions_entries_waiting():
    queue, sizes = OutfeedQueue(), []
    model = labelled(queue)
    drain = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: sizes.append(len(queue.dequeue()))
    )
    attach(model)
    model.fit(*counting(2 * MANY), batch_size=1, callbacks=[drain], **QUIET)
    assert sizes == [MANY, MANY]


def test_another_thread_drains_during_fit():
    queue, got, done = OutfeedQueue(), [], threading.Event()
    model = labelled(queue)

    def drain():
        while not done.wait(0.001):
            got.extend(queue)

    thread = threading.Thread(target=drain)
    thread.start()
    try:
        with attach(model):
            model.fit(*counting(64), batch_size=1, epochs=3, **QUIET)
    finally:
        done.set()
        thread.join()
    assert np.ravel(got + list(queue)).tolist() == list(range(64)) * 3


def test_a_full_queue_stops_fit_with_nothing_lost_and_the_model_intact():
    queue = OutfeedQueue(max_bytes=40 * 260)
    model = labelled(queue)
    attach(model)
    for _ in range(2):  # the second fit takes no step
        with pytest.raises(OutfeedFullError, match="max_bytes"):
            model.fit(*counting(128), batch_size=1, **QUIET)
    steps = int(keras.ops.convert_to_numpy(model.optimizer.iterations))
    assert 40 < steps <= 40 + MANY
    assert rows(queue) == list(range(steps))
    model.fit(*counting(32), batch_size=1, **QUIET)
    assert rows(queue) == list(range(32))


def test_attach_needs_no_buffer_on_the_device():
    queue = OutfeedQueue(device_bytes=1024)
    model = labelled(queue)
    if BACKEND == "tensorflow":
        model.evaluate(*counting(600), batch_size=300, verbose=0)
        with pytest.raises(OutfeedFullError, match=r"attach\(model\)"):
            queue.dequeue()
    attach(model)
    model.evaluate(*counting(600), batch_size=300, verbose=0)
    assert rows(queue) == list(range(600))


class Looping(Spy):
    def call(self, x):
        def body(i, x):
            self.send(i)
            return i + 1, x

        start = keras.ops.zeros((), "int32")
        return keras.ops.while_loop(lambda i, x: i < 3, body, (start, x))[1]


def test_a_layer_enqueues_from_its_own_loop():
    queue = OutfeedQueue()
    model = zero_model(layers=[Looping(queue)])
    attach(model)
    model.evaluate(*counting(2), batch_size=1, verbose=0)
    assert_array_equal(queue.dequeue(phase="validation"), [0, 1, 2] * 2)


def test_entries_in_and_out_of_a_loop_keep_their_order_or_are_refused():
    queue = OutfeedQueue()
    model = zero_model(layers=[Spy(queue), Looping(queue)])
    attach(model)
    if BACKEND == "torch":
        model.evaluate(*counting(1), verbose=0)
        assert [entry.ndim for entry in queue] == [2, 0, 0, 0]
    else:
        with pytest.raises(RuntimeError, match="use a queue for each"):
            model.evaluate(*counting(1), verbose=0)


@pytest.mark.parametrize("unroll", [False, True])
@pytest.mark.parametrize("stacked", [False, True])
def test_a_recurrent_cell_enqueues_once_per_time_step(unroll, stacked):
    queue, cell = OutfeedQueue(), SpyCell(1)
    cell.send = queue.enqueue
    cells = [cell, keras.layers.GRUCell(1)] if stacked else cell
    model = keras.Sequential([keras.Input((3, 1)), keras.layers.RNN(cells, unroll=unroll)])
    model.compile("sgd", "mse", **FAST)
    attach(model)
    model.fit(counting(6)[0].reshape(2, 3, 1), np.ones(2), batch_size=1, **QUIET)
    assert rows(queue, phase="train") == list(range(6))


@pytest.mark.parametrize("version", ["3.11.3", "2.15.0", "4.0.0"])
def test_an_unsupported_keras_is_refused(monkeypatch, version):
    monkeypatch.setattr(keras, "__version__", version)
    with pytest.raises(RuntimeError, match=rf"Keras {version} is not supported.*keras>=3\.12"):
        attach(zero_model())


def test_a_keras_whose_internals_moved_is_refused():
    model = zero_model()
    del vars(model)["_compile_loss"]
    with pytest.raises(RuntimeError, match="has no _compile_loss"):
        attach(model)


def test_attach_needs_a_compiled_model():
    with pytest.raises(ValueError, match="compile"):
        attach(keras.Sequential())
    with pytest.raises(TypeError, match=r"expected a keras\.Model"):
        attach(keras.layers.Dense(1))


def test_a_copy_of_a_live_attachment_is_a_closed_one():
    model = zero_model()
    with attach(model) as handle:
        for twin in pickle.loads(pickle.dumps(handle)), copy.deepcopy(handle), copy.copy(handle):
            twin.close()
        model.make_train_function()
        assert model.train_function.attached


if BACKEND == "torch":

    def test_entries_from_a_helper_thread_keep_their_place(queue):
        class Threaded(Spy):
            def call(self, x):
                self.send(1)
                if not x.is_meta:  # as the backward pass does on an accelerator
                    helper = threading.Thread(target=self.send, args=[-1])
                    helper.start()
                    helper.join()
                return x

            def compute_output_shape(self, shape):
                return shape

        model = zero_model(layers=[Threaded(queue)])
        with attach(model):
            model.fit(*counting(2), batch_size=1, **QUIET)
        assert queue.dequeue(phase="train").tolist() == [1, -1, 1, -1]
