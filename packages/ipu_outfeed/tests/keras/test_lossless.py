"""Exactly once, in order, bit for bit, and with the weights of a run without capture."""

import keras
import numpy as np
import pytest
from keras import ops
from numpy.testing import assert_allclose, assert_array_equal

from trainrig import ipu_outfeed as outfeed
from trainrig.ipu_outfeed import OutfeedQueue, Recorder

from ..keras_models import BACKEND, FAST, MANY, MSE, QUIET, assert_same_weights, noise

pytestmark = pytest.mark.slow

EVERYTHING = ("loss", "per_sample_loss", "grad_norm", "x", "y_true", "y_pred", "sample_weight")
SAMPLES, BATCH, STEPS = 4 * 34 + 3, 4, 35  # a full execution, a part of one, and a ragged batch
EXECUTIONS = {1: "single", MANY: "most"}  # one case only where Keras takes no more than one step


class Witness(keras.layers.Layer):
    """Notes the first value of each training batch in a weight, by Keras's own means."""

    def build(self, shape):
        self.seen = self.add_weight(shape=(2 * STEPS,), initializer="zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.seen.assign(ops.concatenate([self.seen[1:], ops.stop_gradient(x[0, :1])]))
        return x


def mlp(loss, **options):
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(8, activation="tanh"), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((3,)), *hidden, Witness()])
    model.compile(keras.optimizers.SGD(0.05, momentum=0.9), loss, **options)
    return model


@pytest.mark.parametrize("steps_per_execution", EXECUTIONS, ids=EXECUTIONS.get)
@pytest.mark.parametrize("jit_compile", [False, True])
def test_fit_and_validation(jit_compile, steps_per_execution, compiles_reference):
    options = {"jit_compile": jit_compile, "steps_per_execution": steps_per_execution}
    x, y, weights = noise(SAMPLES, 3), noise(SAMPLES, 2, seed=1), abs(noise(SAMPLES, seed=2))
    fit = {"batch_size": BATCH, "epochs": 2, "sample_weight": weights, **QUIET}
    fit["validation_data"] = (x[:8], y[:8])
    reference = mlp(MSE(), **options | {"jit_compile": jit_compile and compiles_reference})
    expected = reference.fit(x, y, **fit).history

    losses, preds, labels = OutfeedQueue(), OutfeedQueue(), OutfeedQueue()
    loss = outfeed.wrap_loss_in_enqueuer(MSE, losses)
    loss = outfeed.wrap_loss_in_pred_enqueuer(loss, preds)
    loss = outfeed.wrap_loss_in_label_enqueuer(loss, labels)
    model, recorder = mlp(loss(), **options), Recorder(*EVERYTHING)
    with outfeed.attach(model):
        model.fit(x, y, callbacks=[recorder], **fit)
    assert_same_weights(model, reference)

    train = recorder.train
    assert {len(values) for values in train.values()} == {2 * STEPS}
    assert_array_equal([p[0, 0] for p in train["y_pred"]], reference.get_weights()[-1], strict=True)
    for name, fed in (("x", x), ("y_true", y), ("sample_weight", weights)):
        assert_array_equal(np.concatenate(train[name]), np.concatenate([fed, fed]), strict=True)
    for name, queue in (("per_sample_loss", losses), ("y_pred", preds), ("y_true", labels)):
        for phase, recorded in (("validation", recorder.validation), ("train", train)):
            got = queue.dequeue(phase=phase, concatenate=True)
            assert_array_equal(got, np.concatenate(recorded[name]), strict=True)
        assert list(queue) == []
    pairs = zip(train["per_sample_loss"], train["sample_weight"], strict=True)
    assert_allclose(train["loss"], [np.mean(each * weight) for each, weight in pairs], rtol=1e-5)
    means = np.reshape(recorder.validation["loss"], (2, 2)).mean(axis=1)
    assert_allclose(means, expected["val_loss"], rtol=1e-6)


def fit_beside_reference(build, x, y, *names):
    """Fit a model with a recorder and its twin without; return the recorder's training steps."""
    models, recorder = [], Recorder(*names)
    for callbacks in ([], [recorder]):
        keras.utils.set_random_seed(0)
        models.append(build())
        logs = models[-1].fit(x, y, batch_size=BATCH, callbacks=callbacks, **QUIET).history
    assert_same_weights(*models)
    assert_allclose(np.mean(recorder.train["loss"]), logs["loss"][0], rtol=1e-5)
    return recorder.train


@pytest.mark.parametrize("nest", [dict, list])
def test_several_inputs_and_outputs(nest):
    def pack(a, b):
        return {"a": a, "b": b} if nest is dict else [a, b]

    def build():
        left, right = keras.Input((3,), name="left"), keras.Input((3,), name="right")
        hidden = keras.layers.Dense(4, kernel_regularizer="l2")(left + right)
        a, b = keras.layers.Dense(1, name="a")(hidden), keras.layers.Dense(2, name="b")(hidden)
        model = keras.Model({"left": left, "right": right}, pack(a, b))
        model.compile("sgd", pack("mse", "mae"), loss_weights=pack(0.5, 2.0), **FAST)
        return model

    x = {"left": noise(128, 3), "right": noise(128, 3, seed=1)}
    y = pack(noise(128, 1, seed=2), noise(128, 2, seed=3))
    train = fit_beside_reference(build, x, y, *EVERYTHING)
    b = "b" if nest is dict else 1
    assert_array_equal(np.concatenate([step["right"] for step in train["x"]]), x["right"])
    assert_array_equal(np.concatenate([step[b] for step in train["y_true"]]), y[b])
    errors = abs(train["y_pred"][5][b] - train["y_true"][5][b]).mean(axis=1)
    assert_allclose(train["per_sample_loss"][5]["b"], errors, rtol=1e-5)
    assert train["sample_weight"] == [None] * 32


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision(policy):
    start = []

    def build():
        keras.config.set_dtype_policy(policy)
        try:
            model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, use_bias=False)])
        finally:
            keras.config.set_dtype_policy("float32")
        model.compile("sgd", "mse", **FAST)
        assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer) == ("_f" in policy)
        start[:] = model.get_weights()
        return model

    x, y = noise(128, 3) / 4, noise(128, 1, seed=1) / 4
    train = fit_beside_reference(build, x, y, "loss", "y_pred", "grad_norm")
    assert train["y_pred"][0].dtype.name == policy.removeprefix("mixed_")
    gradient = 2 / BATCH * x[:BATCH].T @ (x[:BATCH] @ start[0] - y[:BATCH])
    assert_allclose(train["grad_norm"][0], np.linalg.norm(gradient), rtol=0.03)


def test_dropout_normalisation_masks_and_sparse_gradients():
    def build():
        layers = [
            keras.layers.Embedding(5, 4, mask_zero=True),
            keras.layers.Dropout(0.3, seed=1),
            keras.layers.BatchNormalization(),
            keras.layers.Dense(5),
        ]
        model = keras.Sequential([keras.Input((6,), dtype="int32"), *layers])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(0.1, global_clipnorm=1.0), loss, **FAST)
        return model

    tokens = np.random.default_rng(0).integers(5, size=(128, 6), dtype=np.int32)
    train = fit_beside_reference(build, tokens, tokens, "loss", "per_sample_loss", "grad_norm")
    unmasked = train["per_sample_loss"][0][tokens[:BATCH] != 0]
    assert_allclose(train["loss"][0], unmasked.mean(), rtol=1e-5)


class OwnStep(keras.Sequential):
    """Takes the gradient itself, as Keras's guides do on each back end."""

    def train_step(self, *args):
        return getattr(self, f"step_in_{BACKEND}")(*args)

    def step_in_tensorflow(self, data):
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=data[1], y_pred=self(data[0]))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.metrics[0].update_state(loss)
        return {"loss": self.metrics[0].result()}

    def step_in_torch(self, data):
        import torch

        self.zero_grad()
        loss = self.compute_loss(y=data[1], y_pred=self(data[0]))
        loss.backward()
        with torch.no_grad():
            weights = self.trainable_weights
            self.optimizer.apply([weight.value.grad for weight in weights], weights)
        self.metrics[0].update_state(loss.detach())
        return {"loss": self.metrics[0].result()}

    def step_in_jax(self, state, data):
        import jax

        trainable, fixed, slots, metrics = state

        def objective(trainable):
            y_pred, _ = self.stateless_call(trainable, fixed, data[0])
            return self.compute_loss(y=data[1], y_pred=y_pred)

        loss, grads = jax.value_and_grad(objective)(trainable)
        trainable, slots = self.optimizer.stateless_apply(slots, grads, trainable)
        metrics = self.metrics[0].stateless_update_state(metrics, loss)
        logs = {"loss": self.metrics[0].stateless_result(metrics)}
        return logs, (trainable, fixed, slots, metrics)


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_a_custom_train_step(run_eagerly):
    def build():
        model = OwnStep([keras.Input((3,)), keras.layers.Dense(2)])
        options = FAST | ({"run_eagerly": True, "jit_compile": False} if run_eagerly else {})
        model.compile("sgd", "mse", **options)
        return model

    x, y = noise(128, 3), noise(128, 2, seed=1)
    train = fit_beside_reference(build, x, y, "loss", "y_true", "per_sample_loss", "grad_norm")
    assert_array_equal(np.concatenate(train["y_true"]), y)
    assert_allclose(np.mean(train["per_sample_loss"], axis=1), train["loss"], rtol=1e-5)
    assert np.min(train["grad_norm"]) > 0
