"""Layers, metrics, the learning rate and masks, each against a computation by hand."""

import csv

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from trainrig import ipu_outfeed as outfeed
from trainrig.ipu_outfeed import Recorder

from ..custom_steps import Autoencoder, Gan
from ..keras_models import FAST, MSE, QUIET, assert_same_weights, counting, noise, zero_model

pytestmark = pytest.mark.slow


def nested_model(**options):
    keras.utils.set_random_seed(0)
    inner = keras.Sequential([keras.layers.Dense(4, "tanh", name="dense")], name="encoder")
    frozen = keras.layers.Dense(4, name="frozen", trainable=False)
    model = keras.Sequential([inner, frozen, keras.layers.Dense(2, name="head")])
    model.compile(keras.optimizers.SGD(0.1), "mse", metrics=["mae"], **(FAST | options))
    return model


def norm(arrays):
    return np.sqrt(sum(np.sum(np.square(array, dtype=np.float64)) for array in arrays))


@pytest.mark.parametrize("jit_compile", [False, True])
def test_layers_and_metrics_match_a_run_that_stops_after_each_step(jit_compile, compiles_reference):
    x, y = noise(4 * 34, 3), noise(4 * 34, 2, seed=1)
    model, recorder = nested_model(jit_compile=jit_compile), Recorder("layers", "mae", "grad_norm")
    model.fit(x, y, batch_size=4, callbacks=[recorder], **QUIET)  # the first step builds it
    plain = nested_model(jit_compile=jit_compile and compiles_reference)
    plain.fit(x, y, batch_size=4, **QUIET)
    assert_same_weights(model, plain)
    for name, running_mean in plain.history.history.items():
        assert_allclose(model.history.history[name], running_mean, rtol=1e-6)

    stepwise = nested_model(jit_compile=FAST["jit_compile"], steps_per_execution=1)
    stepwise.build((None, 3))
    layers = {"encoder/dense": stepwise.layers[0], "head": stepwise.layers[2]}
    for step, recorded in enumerate(recorder.train["layers"]):
        batch = slice(4 * step, 4 * step + 4)
        before = {name: layer.get_weights() for name, layer in layers.items()}
        _, error = stepwise.train_on_batch(x[batch], y[batch])
        assert_allclose(recorder.train["mae"][step], error, rtol=1e-4)
        stepwise.reset_metrics()
        assert list(recorded) == list(layers)
        for name, layer in layers.items():
            change = norm(map(np.subtract, layer.get_weights(), before[name]))
            expected = [change / 0.1, norm(before[name]), change / norm(before[name])]
            assert list(recorded[name]) == ["grad_norm", "weight_norm", "update_ratio"]
            assert_allclose(list(recorded[name].values()), expected, rtol=1e-3)
        total = norm(figures["grad_norm"] for figures in recorded.values())
        assert_allclose(recorder.train["grad_norm"][step], total, rtol=1e-5)
    assert step == 33


def test_norms_are_right_where_their_squares_leave_float32():
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", name="dense")
    model = keras.Sequential([keras.Input((2,)), dense])
    model.compile(keras.optimizers.SGD(0.0), "mse", **FAST)
    sizes = np.array([1e25, 1, 1e-25, 0], np.float32)
    recorder = Recorder("grad_norm", "layers")
    model.fit(np.outer(sizes, [3, 4]), np.ones(4), batch_size=1, callbacks=[recorder], **QUIET)
    assert_allclose(recorder.train["grad_norm"], 10 * sizes, rtol=1e-6)
    layers = [step["dense"] for step in recorder.train["layers"]]
    assert_allclose([each["grad_norm"] for each in layers], 10 * sizes, rtol=1e-6)
    assert [each["update_ratio"] for each in layers] == [0] * 4


def test_layers_are_without_the_loss_scale():
    model = zero_model()
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.5)), "mse", **FAST)
    recorder = Recorder("layers", "learning_rate", "iteration")
    model.fit(np.zeros((1, 1)), np.full(1, 3.0), callbacks=[recorder], **QUIET)
    (figures,) = recorder.train["layers"][0].values()
    assert figures == {"grad_norm": 6, "weight_norm": 0, "update_ratio": np.inf}
    assert (recorder.train["learning_rate"], recorder.train["iteration"]) == ([0.5], [0])


def test_the_rate_of_a_schedule_and_an_iteration_that_counts_on(tmp_path):
    model, file = zero_model(), tmp_path / "steps.csv"
    schedule = keras.optimizers.schedules.ExponentialDecay(1 / 64, 1, 0.5)
    model.compile(keras.optimizers.SGD(schedule), "mse", **FAST)
    for _ in range(2):
        recorder = Recorder("learning_rate", "iteration", csv=file)
        options = {"batch_size": 1, "validation_data": counting(1), **QUIET}
        model.fit(*counting(2), callbacks=[recorder], **options)
    rows = list(csv.DictReader(file.read_text().splitlines()))
    assert [row["iteration"] for row in rows] == ["0", "1", "", "2", "3", ""]
    rates = [float(row["learning_rate"]) for row in rows if row["phase"] == "train"]
    assert_allclose(rates, [1 / 64, 1 / 128, 1 / 256, 1 / 512])


def two_heads(losses, **options):
    x = keras.Input((1,))
    heads = [keras.layers.Dense(1, name=name, kernel_initializer="zeros")(x) for name in "ab"]
    model = keras.Model(x, heads)
    model.compile(keras.optimizers.SGD(0.0), losses, **options, **FAST)
    return model


def test_each_outputs_loss_and_metrics_and_a_wrapped_metric_that_enqueues_once(queue):
    wrapped = outfeed.wrap_metric_in_enqueuer(keras.metrics.MeanAbsoluteError, queue)
    metrics = [[wrapped(name="error")], [keras.metrics.RootMeanSquaredError(name="root")]]
    model, recorder = two_heads(["mse", "mae"], metrics=metrics), Recorder("a_loss", "b_root")
    x, y = counting(3)
    options = {"batch_size": 1, "validation_data": (x[1:], [y[1:], y[1:]]), **QUIET}
    model.fit(x, [y, 3 * y], callbacks=[recorder], **options)
    assert recorder.train == {"a_loss": [0, 1, 4], "b_root": [0, 3, 6]}
    assert recorder.validation == {"a_loss": [1, 4], "b_root": [1, 2]}
    assert queue.dequeue().tolist() == [0, 1, 2, 1, 2]


def test_per_sample_loss_is_never_filed_under_another_output():
    class Symmetric(MSE):
        def __call__(self, y_true, y_pred, sample_weight=None):
            return super().__call__(y_true, y_pred) + super().__call__(y_pred, y_true)

    class Direct(keras.losses.Loss):
        def __call__(self, y_true, y_pred, sample_weight=None):
            return keras.ops.mean(keras.ops.abs(y_true - y_pred))

    recorder, one = Recorder("per_sample_loss"), np.ones((1, 1))
    two_heads([Symmetric(), Direct()]).evaluate(
        one, [3 * one, one], callbacks=[recorder], verbose=0
    )
    assert recorder.validation["per_sample_loss"] == [{"a": [9, 9], "b": None}]


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"cannot record 'mea'.*'mae'"):
        zero_model(metrics=["mae"]).fit(*counting(1), callbacks=[Recorder("mea")], **QUIET)


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_a_vae_gives_true_values_by_its_trackers_names_and_by_those_of_its_logs(run_eagerly):
    options = {"run_eagerly": True, "jit_compile": False} if run_eagerly else {}
    recorder = Recorder("loss", "total_loss", "kl_loss", "twice", "row", "grad_norm")
    x, _ = counting(4)
    model = Autoencoder(**options)
    history = model.fit(outfeed.numbered(x), batch_size=1, callbacks=[recorder], **QUIET).history
    assert recorder.train == {
        "loss": [0, 2, 6, 12],
        "total_loss": [0, 2, 6, 12],
        "kl_loss": [0, 1, 2, 3],
        "twice": [0, 4, 12, 24],
        "row": [0, 1, 2, 3],
        "grad_norm": [0, 2, 8, 18],
    }
    assert history["loss"] == [5]


def test_a_gan_gives_each_optimizers_values_and_all_its_layers():
    recorder = Recorder("d_loss", "generator_loss", "learning_rate", "iteration", "layers")
    Gan().fit(np.array([[4.0], [16.0]]), batch_size=1, callbacks=[recorder], **QUIET)
    train = recorder.train
    assert (train["d_loss"], train["generator_loss"]) == ([8, 16], [2, 4])
    assert train["learning_rate"] == [{"d_optimizer": 0.25, "g_optimizer": 0}] * 2
    assert train["iteration"][1] == {"d_optimizer": 1, "g_optimizer": 1}
    assert train["layers"][0] == {
        "critic": {"grad_norm": 4, "weight_norm": 2, "update_ratio": 0.5},
        "generator": {"grad_norm": 1, "weight_norm": 1, "update_ratio": 0},
    }


def test_the_mask_says_which_losses_count():
    layers = [keras.layers.Embedding(5, 4, mask_zero=True), keras.layers.Dense(5, "softmax")]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *layers])
    model.compile("sgd", "sparse_categorical_crossentropy", **FAST)
    tokens = np.array([[1, 2, 0], [3, 0, 0]], np.int32)
    recorder = Recorder("mask", "per_sample_loss", "loss")
    model.fit(tokens, tokens, callbacks=[recorder], **QUIET)
    (mask,), (losses,), (loss,) = recorder.train.values()
    assert_array_equal(mask, tokens != 0, strict=True)
    assert_allclose(losses[mask].mean(), loss, rtol=1e-5)

    unmasked = Recorder("mask")
    zero_model().evaluate(*counting(1), callbacks=[unmasked], verbose=0)
    assert unmasked.validation["mask"] == [None]
