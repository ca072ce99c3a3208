import copy
import pickle
import types
import zipfile

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from trainrig import ipu_outfeed as outfeed
from trainrig.ipu_outfeed import OutfeedQueue

from ..keras_models import FAST, MSE, QUIET, Spy, counting, zero_model


@keras.saving.register_keras_serializable("tests")
class Scaled(keras.losses.Loss):
    def __init__(self, factor=1.0, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def call(self, y_true, y_pred):
        return self.factor * keras.ops.abs(y_true - y_pred)[:, 0]

    def get_config(self):
        return super().get_config() | {"factor": self.factor}


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.slow
def test_no_phantom_entry_from_building_and_no_row_lost_to_retracing(attached):
    labels, inputs = OutfeedQueue(), OutfeedQueue()
    model = zero_model(outfeed.wrap_loss_in_label_enqueuer(MSE, labels)(), [Spy(inputs)])
    assert not labels.enqueued and not inputs.enqueued
    if attached:
        outfeed.attach(model)
    model.fit(*counting(67), batch_size=2, validation_data=counting(3), **QUIET)
    for queue in (labels, inputs):
        assert_array_equal(queue.dequeue(concatenate=True)[:, 0], [*range(67), *range(3)])


def test_a_foreign_queue_sees_no_phantom_either():
    entries = []
    queue = types.SimpleNamespace(enqueue=entries.append)
    loss = outfeed.wrap_loss_in_label_enqueuer(MSE, queue)()
    zero_model(loss, run_eagerly=True, jit_compile=False).evaluate(*counting(2), verbose=0)
    assert_array_equal([keras.ops.convert_to_numpy(x) for x in entries], [[[0], [1]]])


def test_wrapping_twice_feeds_each_queue_once():
    inner, outer = OutfeedQueue(), OutfeedQueue()
    loss = outfeed.wrap_loss_in_enqueuer(outfeed.wrap_loss_in_enqueuer(Scaled, inner), outer)
    assert issubclass(loss, Scaled)
    assert loss(2.0, reduction="sum")(counting(3)[1], np.zeros((3, 1))) == 6
    assert_array_equal([inner.dequeue(), outer.dequeue()], [[[0, 2, 4]]] * 2)


@pytest.mark.parametrize(("batch_size", "accumulation"), [(1, None), (2, 2), (4, None)])
@pytest.mark.slow
def test_graphcores_mean_is_3_5_for_every_split(batch_size, accumulation):
    queue = OutfeedQueue()
    model = zero_model()
    optimizer = keras.optimizers.SGD(0.0, gradient_accumulation_steps=accumulation)
    model.compile(optimizer, outfeed.wrap_loss_in_allreduce_enqueuer(MSE, queue, 1)(), **FAST)
    outfeed.attach(model)
    model.fit(*counting(4), batch_size=batch_size, **QUIET)
    means = queue.dequeue()
    assert (means.shape, means.mean()) == ((4 // batch_size,), 3.5)


def test_a_wrong_number_of_replicas_is_refused():
    loss = outfeed.wrap_loss_in_allreduce_enqueuer(MSE, OutfeedQueue(), 2)()
    with pytest.raises(ValueError, match="num_replicas is 2, but the step runs on 1"):
        loss(*counting(2))


def test_metrics_enqueue_each_batch_alone_and_keep_their_running_value():
    errors, pooled, counts = OutfeedQueue(), OutfeedQueue(), OutfeedQueue()
    rmse = outfeed.wrap_metric_in_enqueuer(keras.metrics.RootMeanSquaredError, errors)
    rmse = outfeed.wrap_metric_in_allreduce_enqueuer(rmse, pooled, 1)
    misses = outfeed.wrap_metric_in_enqueuer(keras.metrics.FalseNegatives, counts)
    model = zero_model(metrics=[rmse(), misses()])
    outfeed.attach(model)
    logs = model.fit(*counting(4), batch_size=2, **QUIET).history
    assert_allclose(logs["root_mean_squared_error"], [3.5**0.5], rtol=1e-6)
    assert_allclose([errors.dequeue(), pooled.dequeue()], np.sqrt([[0.5, 6.5]] * 2), rtol=1e-6)
    assert_array_equal(counts.dequeue(), [1, 2])


class Listing(keras.metrics.Metric):
    def reset_state(self):
        self.labels = []

    def update_state(self, y_true, y_pred):
        self.labels.append(y_true)


def test_a_metric_that_keeps_its_state_in_python_is_refused():
    metric = outfeed.wrap_metric_in_enqueuer(Listing, OutfeedQueue())()
    metric.reset_state()
    with pytest.raises(TypeError, match="Listing has no variables"):
        metric.update_state(1, 0)
    assert metric.labels == [1]


@pytest.mark.parametrize(("number", "error"), [(0, ValueError), (2.0, TypeError)])
def test_the_number_of_replicas_is_a_positive_integer(number, error):
    with pytest.raises(error, match="num_replicas must be"):
        outfeed.wrap_loss_in_allreduce_enqueuer(MSE, OutfeedQueue(), number)


@pytest.mark.parametrize("base", [MSE, Scaled])
@pytest.mark.slow
def test_a_saved_model_has_the_plain_loss_and_no_trace_of_this_package(base, tmp_path):
    queue = OutfeedQueue()
    loss = outfeed.wrap_loss_in_pred_enqueuer(outfeed.wrap_loss_in_enqueuer(base, queue), queue)
    metric = outfeed.wrap_metric_in_enqueuer(keras.metrics.MeanAbsoluteError, queue)
    model = zero_model(loss(reduction="sum"), metrics=[metric()])
    outfeed.attach(model)
    model.fit(*counting(2), **QUIET)
    model.save(path := tmp_path / "model.keras")
    with zipfile.ZipFile(path) as archive:
        assert b"trainrig" not in archive.read("config.json")
    copies = [
        keras.models.load_model(path),
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model),
    ]
    plain = [one.loss for one in copies]
    plain += [copy.deepcopy(model.loss), pickle.loads(pickle.dumps(model.loss))]
    assert {(type(one), one.reduction) for one in plain} == {(base, "sum")}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((MSE(), OutfeedQueue()), "pass the class itself"),
        (("mse", OutfeedQueue()), "pass the class itself"),
        ((keras.metrics.Mean, OutfeedQueue()), "expected a Keras Loss class"),
        ((MSE, []), "enqueue method"),
        ((MSE, OutfeedQueue), "enqueue method"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(TypeError, match=message):
        outfeed.wrap_loss_in_enqueuer(*arguments)
