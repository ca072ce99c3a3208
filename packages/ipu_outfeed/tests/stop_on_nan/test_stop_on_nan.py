"""The run must end in the very state of one that was given only the steps before the bad one."""

import pickle

import keras
import numpy as np
import pytest
from keras import layers, ops
from numpy.testing import assert_allclose, assert_array_equal

from trainrig.ipu_outfeed import Recorder, StopOnNaN, attach, numbered

from ..custom_steps import Gan
from ..keras_models import BACKEND, FAST, MANY, QUIET, Spy, assert_same_weights, noise

pytestmark = pytest.mark.slow

BATCH, EXECUTION = 4, min(MANY, 4)
X, Y = np.abs(noise(10 * BATCH, 3)) + 0.1, noise(10 * BATCH, 1, seed=1)
FIT = {"batch_size": BATCH, **QUIET}


def dense(units, name):
    return layers.Dense(units, name=name, kernel_initializer=keras.initializers.GlorotUniform(0))


def build(*middle, optimizer="adam", loss="mse", first=(), **options):
    head = dense(1, "head")
    model = keras.Sequential([*first, *middle, head])
    model.compile(optimizer, loss, **(FAST | {"steps_per_execution": EXECUTION} | options))
    return model


def stateful():
    return dense(5, "hidden"), layers.BatchNormalization(), layers.Dropout(0.3, seed=1)


def spoilt(array, row, value=np.nan):
    array = array.copy()
    array[row] = value
    return array


def state(model):
    return [ops.convert_to_numpy(each) for each in model.variables + model.optimizer.variables]


MODES = {
    "compiled": {"jit_compile": True},
    "not compiled": {"jit_compile": False},
    "one step per execution": {"steps_per_execution": 1},
    "eager": {"run_eagerly": True, "jit_compile": False},
}


@pytest.mark.parametrize("mode", MODES)
def test_the_exact_step_is_undone_in_a_model_that_fit_builds(mode, capsys):
    stop, recorder, model = StopOnNaN(), Recorder(), build(*stateful(), **MODES[mode])
    data = numbered(spoilt(X, 22)), Y
    history = model.fit(*data, epochs=3, callbacks=[stop, recorder], **FIT).history
    # In the same mode, since TensorFlow's dropout draws other masks under XLA.
    reference = build(*stateful(), **MODES[mode])
    expected = reference.fit(X[:20], Y[:20], **FIT).history

    for got, kept in zip(state(model), state(reference), strict=True):
        assert_allclose(got, kept, rtol=1e-4, atol=1e-6)
    assert_allclose(history["loss"], expected["loss"], rtol=1e-5)
    assert np.isnan(recorder.train["loss"]).tolist() == [False] * 5 + [True]
    report = pickle.loads(pickle.dumps(stop.report))
    assert (report.epoch, report.batch, report.step) == (0, 5, 5)
    assert (report.stage, report.layer) == ("input", "hidden")
    assert (report.rows, report.batch_rows) == ([22], [20, 21, 22, 23])
    assert capsys.readouterr().out == f"{report}\n"


def test_each_place_in_an_execution_and_then_a_clean_run_as_if_nothing_had_happened(queue):
    stop, model = StopOnNaN(), build(Spy(queue), *stateful())
    reference = build(*stateful())
    with attach(model):
        for step in (0, 3, 4, 9):
            model.fit(spoilt(X, BATCH * step, np.inf), Y, callbacks=[stop], **FIT)
            assert (stop.report.step, stop.report.rows) == (step, None)
            assert len(queue.dequeue()) == step + 1
            if step:
                reference.fit(X[: BATCH * step], Y[: BATCH * step], **FIT)
    model.fit(X, Y, callbacks=[stop], **FIT)
    reference.fit(X, Y, **FIT)
    assert stop.report is None
    for got, expected in zip(model.get_weights(), reference.get_weights(), strict=True):
        assert_allclose(got, expected, rtol=1e-4, atol=1e-6)


def test_a_finite_run_has_the_weights_of_a_plain_one():
    models = []
    for callbacks in ([], [StopOnNaN()]):
        models.append(build(*stateful()))
        models[-1].fit(X, Y, epochs=2, callbacks=callbacks, **FIT)
    if BACKEND != "tensorflow":
        assert_same_weights(*models)
    # There, XLA fuses the update with the choice between new and old, which can change a last bit.
    for got, expected in zip(*map(state, models), strict=True):
        assert_allclose(got, expected, rtol=1e-4, atol=1e-7)


def scale():
    """A trainable layer whose output is 0 only where its input is."""
    return layers.Dense(3, use_bias=False, kernel_initializer="ones", name="scale")


def in_a_block(function):
    return keras.Sequential([layers.Lambda(function, name="culprit")], name="block")


def masked_softmax():
    mask = layers.Lambda(lambda x: x + ops.array([0, 0, -np.inf], "float32"), name="mask")
    return mask, layers.Softmax(), layers.Lambda(lambda x: x[:, :2])


def accumulating():
    return keras.optimizers.SGD(1e-3, gradient_accumulation_steps=4)


class RunawayRate(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return ops.where(ops.less(step, 5), 0.01, np.inf)


# The model, its data, and the stage, layer and rows that must be reported.
CAUSES = {
    "forward": (
        lambda: build(scale(), in_a_block(ops.log)),
        (spoilt(X, 21, -1), Y),
        ("forward", "block/culprit", [21]),
    ),
    "past a harmless infinity": (
        lambda: build(*masked_softmax(), in_a_block(lambda x: ops.log(x - 1e-6))),
        (spoilt(X, 21, [0, 50, 0]), Y),
        ("forward", "block/culprit", [21]),
    ),
    "backward": (
        lambda: build(scale(), in_a_block(ops.sqrt)),
        (spoilt(X, 21, 0), Y),
        ("backward", "block/culprit", [21]),
    ),
    "label": (lambda: build(scale()), (X, spoilt(Y, 23)), ("loss", None, [23])),
    "loss": (lambda: build(scale()), (X, spoilt(Y, 20, 1e30)), ("loss", None, [20])),
    "update": (
        lambda: build(scale(), optimizer=keras.optimizers.SGD(RunawayRate())),
        (X, Y),
        ("update", "scale", [20, 21, 22, 23]),
    ),
    "accumulated": (
        lambda: build(scale(), in_a_block(ops.sqrt), optimizer=accumulating()),
        (spoilt(X, 21, 0), Y),
        ("backward", "block/culprit", [21]),
    ),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_the_first_bad_layer_and_the_rows(cause):
    make, (x, y), expected = CAUSES[cause]
    model, stop = make(), StopOnNaN()
    model.fit(numbered(x), y, callbacks=[stop], **FIT)
    report = stop.report
    assert (report.step, report.stage, report.layer, report.rows) == (5, *expected)
    assert all(np.isfinite(value).all() for value in state(model))


def test_large_and_small_weights_are_undone_together():
    model, stop = build(dense(6000, "wide"), first=[keras.Input((3,))]), StopOnNaN()
    model.fit(X[:BATCH], Y[:BATCH], callbacks=[stop], **FIT)
    before = [value.copy() for value in state(model)]
    model.fit(spoilt(X[:BATCH], 1), Y[:BATCH], callbacks=[stop], **FIT)
    assert stop.report.step == 0
    for got, kept in zip(state(model), before, strict=True):
        assert_array_equal(got, kept, strict=True)


def test_weights_that_were_bad_from_the_start():
    model, stop = build(scale(), first=[keras.Input((3,))]), StopOnNaN()
    model.layers[-1].bias.assign([np.nan])
    model.fit(X, Y, callbacks=[stop], **FIT)
    assert (stop.report.step, stop.report.stage, stop.report.layer) == (0, "weights", "head")


class FixedMask(layers.Layer):
    def build(self, shape):
        start = keras.initializers.Constant(-np.inf)
        self.floor = self.add_weight(shape=(), initializer=start, trainable=False)

    def call(self, x):
        return ops.maximum(x, self.floor)


def test_no_stop_for_a_fixed_infinity_or_a_step_that_loss_scaling_skips():
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01), 2.0**126)
    model = build(FixedMask(), first=[keras.Input((3,))], optimizer=optimizer)
    stop, recorder = StopOnNaN(), Recorder("grad_norm")
    model.fit(X, Y + 9, callbacks=[stop, recorder], **FIT)
    assert not np.isfinite(recorder.train["grad_norm"][0])
    assert (stop.report, len(recorder.train["grad_norm"])) == (None, 10)


@pytest.mark.parametrize("step", [0, 2])
def test_a_gan_loses_the_critics_update_too_when_the_generators_fails(step):
    x = np.full((5, 1), 4.0)
    model, stop = Gan(steps_per_execution=EXECUTION), StopOnNaN()
    model.fit(numbered(spoilt(x, step, -4)), batch_size=1, callbacks=[stop], **QUIET)
    report = stop.report
    assert (report.step, report.stage, report.layer, report.rows) == (
        step,
        "forward",
        "root",
        [step],
    )
    critic, momentum = (2, 0) if step == 0 else (-0.5, -1.5)
    assert_array_equal(model.critic.get_weights()[0], [[critic]])
    assert_array_equal(ops.convert_to_numpy(model.d_optimizer.momentums[0]), [[momentum]])
    assert int(model.d_optimizer.iterations.numpy()) == step


# Keras 3.16 says this of a recurrent layer, which does use the mask.
@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_a_recurrent_layer_with_a_mask():
    first = [keras.Input((3,), dtype="int32"), layers.Embedding(4, 2, mask_zero=True, name="words")]
    tokens = np.tile([1, 2, 0], (len(Y), 1)).astype(np.int32)
    tokens[21, 0] = 3
    huge = layers.Lambda(lambda x: ops.exp(x), mask=lambda _, mask: mask, name="culprit")
    model, stop = build(huge, layers.SimpleRNN(2, "relu"), first=first), StopOnNaN()
    model.layers[0].set_weights([np.array([[0, 0], [0, 1], [1, 0], [200, 0]])])
    model.fit(numbered(tokens), Y, callbacks=[stop], **FIT)
    assert (stop.report.step, stop.report.layer, stop.report.rows) == (5, "culprit", [21])


if BACKEND != "torch":

    def test_a_step_that_cannot_run_uncompiled_still_stops_and_says_why():
        def only_traced(x):
            if "Eager" in type(x).__name__ or "ArrayImpl" in type(x).__name__:
                raise NotImplementedError("no eager kernel")
            return x

        layer = layers.Lambda(only_traced, output_shape=(3,))
        model, stop = build(layer, first=[keras.Input((3,))]), StopOnNaN()
        model.fit(numbered(spoilt(X, 22)), Y, callbacks=[stop], **FIT)
        assert (stop.report.step, stop.report.stage) == (5, "unknown")
        assert "no eager kernel" in str(stop.report)
        assert stop.report.rows == [20, 21, 22, 23]


@pytest.mark.parametrize("row", [9, 39])
def test_an_overflow_in_the_optimizer_s_state_alone_is_undone(row):
    """The loss and the weights stay finite in this step, and the next one would be blamed."""
    stop, model = StopOnNaN(), build(loss="mae")
    model.fit(numbered(spoilt(X, row, 1e25)), Y, callbacks=[stop], **FIT)
    assert (stop.report.stage, stop.report.step) == ("optimizer", row // BATCH)
    assert row in stop.report.rows
    assert "head_kernel_velocity' overflowed" in str(stop.report)

    model.fit(numbered(X), Y, callbacks=[stop], **FIT)
    assert stop.report is None
    assert all(np.isfinite(values).all() for values in state(model))


def test_an_optimizer_that_was_spoilt_before_is_not_blamed_on_the_batch():
    stop, model = StopOnNaN(), build(loss="mae")
    model.fit(spoilt(X, 39, 1e25), Y, **FIT)
    model.fit(numbered(X), Y, callbacks=[stop], **FIT)
    assert (stop.report.stage, stop.report.step) == ("optimizer", 0)
    assert "before the step" in stop.report.note


@pytest.mark.parametrize("row", [0, 9])
def test_the_weights_are_not_replaced_by_their_averages_after_a_stop(row):
    model = build(optimizer=keras.optimizers.Adam(0.1, use_ema=True))
    model.fit(spoilt(X, row), Y, callbacks=[StopOnNaN()], **FIT)
    reference = build(optimizer=keras.optimizers.Adam(0.1))
    reference.build(X.shape)
    if good_rows := row // BATCH * BATCH:
        reference.fit(X[:good_rows], Y[:good_rows], **FIT)
    assert_allclose(model.get_weights()[0], reference.get_weights()[0], rtol=1e-4)

    # The next fit ends as Keras's do.
    model.fit(X, Y, callbacks=[StopOnNaN()], **FIT)
    average = next(each for each in model.optimizer.variables if "kernel_average" in each.path)
    assert_array_equal(model.get_weights()[0], ops.convert_to_numpy(average))


def test_a_gradient_that_no_loss_scale_mends_stops_the_run():
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**-12)
    stop, model = StopOnNaN(), build(scale(), in_a_block(ops.sqrt), optimizer=optimizer)
    model.fit(numbered(spoilt(X, slice(1, None, BATCH), 0)), Y, callbacks=[stop], **FIT)
    report = stop.report
    assert (report.step, report.stage, report.layer) == (3, "backward", "block/culprit")
    assert report.rows == [13]
    assert "scale is used up" in report.note
