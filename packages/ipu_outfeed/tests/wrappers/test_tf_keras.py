import copy
import pickle
import sys
import types

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from numpy.testing import assert_array_equal

from trainrig import ipu_outfeed as outfeed
from trainrig.ipu_outfeed import OutfeedQueue

pytestmark = pytest.mark.slow

X, Y = np.ones((5, 1), np.float32), np.arange(5, dtype=np.float32)[:, None]
MSE = tf_keras.losses.MeanSquaredError


def zero_model(loss, **options):
    model = tf_keras.Sequential([tf_keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(tf_keras.optimizers.legacy.SGD(0.0), loss, **options)
    return model


@pytest.mark.parametrize("xla", [False, True])
def test_all_wrappers_deliver_without_attach(xla):
    losses, means, preds, labels, errors, mean_errors = (OutfeedQueue() for _ in range(6))
    loss = outfeed.wrap_loss_in_enqueuer(MSE, losses)
    loss = outfeed.wrap_loss_in_allreduce_enqueuer(loss, means, 1)
    loss = outfeed.wrap_loss_in_pred_enqueuer(loss, preds)
    loss = outfeed.wrap_loss_in_label_enqueuer(loss, labels)
    metric = outfeed.wrap_metric_in_enqueuer(tf_keras.metrics.MeanAbsoluteError, errors)
    metric = outfeed.wrap_metric_in_allreduce_enqueuer(metric, mean_errors, 1)
    model = zero_model(loss(), metrics=[metric()], jit_compile=xla, steps_per_execution=3)
    history = model.fit(X, Y, batch_size=2, shuffle=False, verbose=0).history
    assert history == {"loss": [6], "mean_absolute_error": [2]}
    assert_array_equal(losses.dequeue(concatenate=True), [0, 1, 4, 9, 16])
    assert_array_equal(means.dequeue(), [0.5, 6.5, 16])
    assert_array_equal(preds.dequeue(concatenate=True), 0 * Y)
    assert_array_equal(labels.dequeue(concatenate=True), Y)
    assert_array_equal([errors.dequeue(), mean_errors.dequeue()], [[0.5, 2.5, 4]] * 2)


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
def test_the_model_loads_with_the_plain_loss(queue, tmp_path, name):
    loss = outfeed.wrap_loss_in_enqueuer(MSE, queue)()
    model = zero_model(loss)
    model.build((None, 1))
    model.save(tmp_path / name)
    assert type(tf_keras.models.load_model(tmp_path / name).loss) is MSE
    assert type(pickle.loads(pickle.dumps(loss))) is type(copy.deepcopy(loss)) is MSE


def test_attach_says_that_it_is_not_needed():
    with pytest.raises(TypeError, match="without attach"):
        outfeed.attach(zero_model("mse"))


def test_graphcore_sum_and_queue_are_used_where_present(monkeypatch):
    # A stand-in, as no build of Graphcore's TensorFlow can be installed: a second replica that
    # holds two samples with a total loss of 13.
    other = iter([13.0, 2.0])
    ops = types.SimpleNamespace(cross_replica_sum=lambda x: x + next(other))
    ipu = types.SimpleNamespace(cross_replica_ops=ops)
    monkeypatch.setitem(sys.modules, "tensorflow.python.ipu", ipu)
    entries = []
    queue = types.SimpleNamespace(enqueue=entries.append)
    outfeed.wrap_loss_in_allreduce_enqueuer(MSE, queue, 2)()(tf.constant(Y[:2]), tf.zeros((2, 1)))
    assert entries == [3.5]
