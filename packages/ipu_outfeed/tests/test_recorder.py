import copy
import csv
import gc
import itertools
import pickle
import threading
import weakref

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from trainrig import ipu_outfeed as outfeed
from trainrig.ipu_outfeed import OutfeedQueue, Recorder, read_shards
from trainrig.ipu_outfeed._keras.quantities import reading

from .keras_models import BACKEND, FAST, MANY, MSE, QUIET, counting, zero_model

pytestmark = pytest.mark.slow


def test_the_true_losses_where_keras_shows_running_means():
    shown, recorder = [], Recorder()
    log = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: shown.append(logs["loss"])
    )
    model = zero_model(steps_per_execution=1)
    model.fit(*counting(4), batch_size=1, callbacks=[recorder, log], **QUIET)
    assert_allclose(shown, [0, 0.5, 5 / 3, 3.5], rtol=1e-6)
    assert recorder.train["loss"] == [0, 1, 4, 9]
    assert {type(loss) for loss in recorder.train["loss"]} == {np.ndarray}


def test_loss_has_the_weights_and_per_sample_loss_does_not():
    queue, recorder = OutfeedQueue(), Recorder("loss", "per_sample_loss")
    model = zero_model(outfeed.wrap_loss_in_enqueuer(MSE, queue)(), loss_weights=0.5)
    weights = np.array([0, 2, 0, 0], np.float32)
    reported = model.evaluate(*counting(4), sample_weight=weights, callbacks=[recorder], verbose=0)
    assert recorder.validation["loss"] == [reported] == [0.25]
    assert np.mean(recorder.validation["per_sample_loss"]) == queue.dequeue().mean() == 3.5


def test_labels_arrive_as_fed():
    queue, recorder = OutfeedQueue(), Recorder("y_true")
    model = zero_model(outfeed.wrap_loss_in_label_enqueuer(MSE, queue)())
    model.evaluate(np.ones((1, 1)), np.array([16777217]), callbacks=[recorder], verbose=0)
    assert recorder.validation["y_true"][0].item() == 16777217
    assert queue.dequeue().item() == 16777216


def test_grad_norm_adds_up_repeated_rows_and_comes_before_clipping():
    embedding = keras.layers.Embedding(2, 1, embeddings_initializer="zeros")
    model = keras.Sequential([keras.Input((), dtype="int32"), embedding])
    model.compile(keras.optimizers.SGD(0.0, global_clipnorm=0.1), MSE(reduction="sum"), **FAST)
    recorder = Recorder("grad_norm")
    data = (np.array([0, 0, 1]), np.array([1.0, 0.5, 2.0]))
    model.fit(*data, validation_data=data, callbacks=[recorder], **QUIET)
    assert_allclose(recorder.train["grad_norm"], [5], rtol=1e-6)  # the rows' are -3 and -4
    with pytest.raises(KeyError, match="not recorded in this phase"):
        recorder.validation["grad_norm"]


def test_second_fit_new_compile_early_stopping_and_two_recorders():
    first, second, model = Recorder(), Recorder("loss", "y_true"), zero_model()
    x, y = counting(2)
    stop = keras.callbacks.EarlyStopping("loss", patience=1, restore_best_weights=True)
    model.fit(x, y, batch_size=1, epochs=9, callbacks=[stop, first], **QUIET)
    model.fit(x, y + 2, batch_size=1, callbacks=[first], **QUIET)
    model.fit(x, y + 9, batch_size=1, **QUIET)
    model.compile(keras.optimizers.SGD(0.0), "mae", **FAST)
    model.fit(x, y + 5, batch_size=1, callbacks=[first, second], **QUIET)
    assert first.train["loss"] == [0, 1, 0, 1, 4, 9, 5, 6]
    assert list(first.train) == ["loss"]
    assert second.train["loss"] == second.train["y_true"] == [5, 6]


# Keras 3.12 says this at the end of any data of unknown length.
@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_data_of_unknown_length():
    recorder, (x, y) = Recorder("y_true"), counting(67)
    batches = ((x[i : i + 2], y[i : i + 2]) for i in range(0, 67, 2))
    model = zero_model()
    model.fit(x[:2], y[:2], **QUIET)  # or Keras on torch spends the first batches on building
    model.fit(batches, callbacks=[recorder], **QUIET)
    assert_array_equal(np.concatenate(recorder.train["y_true"]), y)


def test_steps_per_epoch_takes_the_same_batches_as_without_a_recorder():
    def fit(*callbacks):
        model = zero_model(steps_per_execution=min(MANY, 2))
        options = {"batch_size": 1, "steps_per_epoch": 4, "epochs": 2, **QUIET}
        return model.fit(*counting(9), callbacks=list(callbacks), **options).history

    assert fit(recorder := Recorder("y_true")) == fit()
    assert recorder.train["y_true"] == list(range(8))


def test_streaming_gives_every_step_to_each_target_and_keeps_none(tmp_path):
    steps, originals, threads = [], [], set(threading.enumerate())

    def on_step(step):
        steps.append(copy.deepcopy(step))
        originals.extend(weakref.ref(array.base) for array in step.values.values())

    files = {"csv": tmp_path / "steps.csv", "npz": tmp_path / "npz", "tensorboard": tmp_path / "tb"}
    recorder = Recorder("loss", "y_true", on_step=on_step, **files)
    fit = {"batch_size": 1, "epochs": 2, "validation_data": counting(1), **QUIET}
    model = zero_model()
    model.fit(*counting(34), callbacks=[recorder], **fit)
    gc.collect()
    assert not [ref for ref in originals if ref() is not None]
    assert not [t for t in set(threading.enumerate()) - threads if "tensorboard" in t.__module__]
    expected = []
    for epoch in range(2):
        expected += [("train", epoch, i, 34 * epoch + i, i * i) for i in range(34)]
        expected += [("validation", epoch, 0, epoch, 0)]
    assert [(*step[:4], step.values["loss"]) for step in steps] == expected
    assert_equal(list(read_shards(files["npz"])), steps)
    with files["csv"].open() as file:
        assert [(r[0], *map(float, r[1:])) for r in list(csv.reader(file))[1:]] == expected
    assert sorted(path.name for path in files["tensorboard"].iterdir()) == ["train", "validation"]
    with pytest.raises(RuntimeError, match="keep=True"):
        _ = recorder.train


def test_an_interrupted_fit_keeps_its_steps_and_leaves_no_recorder_behind(tmp_path):
    def interrupt(step):
        if step.number == 31:
            raise KeyboardInterrupt

    recorder, model = Recorder(on_step=interrupt, npz=tmp_path, keep=True), zero_model()
    with pytest.raises(KeyboardInterrupt):
        model.fit(*counting(64), batch_size=1, callbacks=[recorder], **QUIET)
    model.fit(*counting(64), batch_size=1, **QUIET)
    assert [step.values["loss"] for step in read_shards(tmp_path)] == recorder.train["loss"]
    assert recorder.train["loss"] == [i * i for i in range(32)]


def test_after_another_callbacks_error_the_shards_have_its_runs_steps_only(tmp_path):
    class Failing(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if batch == 32:
                raise FloatingPointError

    recorder, model = Recorder(npz=tmp_path), zero_model()
    with pytest.raises(FloatingPointError):
        model.fit(*counting(64), batch_size=1, callbacks=[recorder, Failing()], **QUIET)
    model.fit(*counting(64), batch_size=1, **QUIET)
    assert [step.values["loss"] for step in read_shards(tmp_path)] == [i * i for i in range(32)]


def test_leaving_a_with_block_after_an_error_releases_the_files_and_the_model(tmp_path):
    class Failing(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if batch == 32:
                raise FloatingPointError

    model, threads = zero_model(), set(threading.enumerate())
    model.make_train_function()
    plain = model.train_function
    files = {"npz": tmp_path / "npz", "tensorboard": tmp_path / "tb"}
    with pytest.raises(FloatingPointError), Recorder(keep=True, **files) as recorder:
        model.fit(*counting(64), batch_size=1, callbacks=[recorder, Failing()], **QUIET)
    assert model.train_function is plain
    assert not [t for t in set(threading.enumerate()) - threads if "tensorboard" in t.__module__]
    with np.load(files["npz"] / "steps-000000.npz") as shard:
        assert shard["loss"].tolist() == [i * i for i in range(32)]

    recorder.close()
    model.fit(*counting(2), callbacks=[recorder], **QUIET)
    assert recorder.train["loss"][31:] == [31 * 31, 0.5]


def test_closing_a_recorder_leaves_an_attachment_in_place(queue):
    model = zero_model(outfeed.wrap_loss_in_label_enqueuer(MSE, queue)())
    with outfeed.attach(model), Recorder() as recorder:
        recorder.close()  # before it has a model
        model.fit(*counting(2), callbacks=[recorder], **QUIET)
        recorder.close()
        assert model.train_function.attached
    assert queue.dequeue(phase="train").ravel().tolist() == [0, 1]


def test_a_batch_that_another_callback_runs_does_not_replace_the_step():
    class Probing(keras.callbacks.Callback):
        def on_test_batch_begin(self, batch, logs=None):
            self.model.test_on_batch(np.ones((1, 1)), np.full((1, 1), 9.0))

    recorder, model = Recorder(), zero_model(steps_per_execution=1)
    model.evaluate(*counting(3), batch_size=1, callbacks=[recorder, Probing()], verbose=0)
    assert recorder.validation["loss"] == [0, 1, 4]


def test_an_interrupt_while_steps_are_read_loses_none(monkeypatch):
    per_step, calls = reading.per_step, itertools.count()

    def interrupted_once(*args, **options):
        if next(calls) == 1:  # after the first step's loss, and before its label
            raise KeyboardInterrupt
        return per_step(*args, **options)

    monkeypatch.setattr(reading, "per_step", interrupted_once)
    recorder = Recorder("loss", "y_true")
    with pytest.raises(KeyboardInterrupt):
        zero_model().evaluate(*counting(3), batch_size=1, callbacks=[recorder], verbose=0)
    assert recorder.validation == {"loss": [0, 1, 4], "y_true": [0, 1, 2]}


def test_a_copied_recorder_has_the_steps_so_far_and_goes_on_alone():
    recorder, model = copy.deepcopy(Recorder()), zero_model()
    model.fit(*counting(2), batch_size=1, callbacks=[recorder], **QUIET)
    for other in copy.deepcopy(recorder), pickle.loads(pickle.dumps(recorder)):
        model.fit(*counting(2), batch_size=1, callbacks=[other], **QUIET)
        assert other.train["loss"] == [0, 1, 0, 1]
    assert recorder.train["loss"] == [0, 1]


def test_on_step_can_stop_training():
    model = zero_model()
    recorder = Recorder(on_step=lambda _: setattr(model, "stop_training", True), keep=True)
    model.fit(*counting(64), batch_size=1, epochs=2, callbacks=[recorder], **QUIET)
    assert len(recorder.train["loss"]) == MANY


class Twice(keras.Sequential):
    def test_step(self, *args):
        super().test_step(*args)
        return super().test_step(*args)


def test_a_step_that_computes_two_losses_records_both():
    recorder = Recorder()
    zero_model(model_class=Twice).evaluate(
        *counting(3), batch_size=1, callbacks=[recorder], verbose=0
    )
    assert recorder.validation["loss"] == [[0, 0], [1, 1], [4, 4]]


class Idle(keras.Sequential):
    def test_step(self, *args):
        logs = {"nothing": keras.ops.zeros(())}
        return (logs, args[0]) if BACKEND == "jax" else logs


def test_a_step_that_computes_no_loss_is_an_error():
    with pytest.raises(RuntimeError, match=r"cannot record 'loss'.*compute_loss"):
        zero_model(model_class=Idle).evaluate(*counting(1), callbacks=[Recorder()], verbose=0)


def test_predict_is_refused():
    with pytest.raises(ValueError, match="fit and evaluate"):
        zero_model().predict(counting(1)[0], callbacks=[Recorder()], verbose=0)


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["epoch"], {}, "pass any of loss"),
        ([["loss"]], {}, "pass any of loss"),
        (["y_pred"], {"csv": "a.csv"}, "use npz"),
        ([], {"keep": False}, "discard every step"),
        ([], {"csv": "s3://bucket/a.csv"}, "csv must be a local path"),
        ([], {"tensorboard": "gs://bucket/logs"}, "tensorboard must be a local path"),
    ],
)
def test_bad_arguments_are_named(names, options, message):
    with pytest.raises(ValueError, match=message):
        Recorder(*names, **options)


def linear(**options):
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((2,)), dense])
    model.compile(keras.optimizers.SGD(0.1), "mse", **(FAST | {"steps_per_execution": 1} | options))
    return model


ONES = {"x": np.ones((8, 2)), "y": np.ones(8), "batch_size": 2, **QUIET}


def test_on_step_can_read_and_write_the_model(tmp_path):
    model, weights = linear(), []

    def on_step(step):
        weights.append(model.get_weights()[0][0, 0])
        if step.number == 0:
            model.save(tmp_path / "model.keras")
            assert_allclose(model.predict(np.ones((1, 2)), verbose=0), 0.4)
        if step.number == 1:
            model.optimizer.learning_rate.assign(0.0)
        if step.number == 2:
            model.set_weights([np.ones((2, 1))])

    model.fit(callbacks=[Recorder(on_step=on_step)], **ONES)
    assert_allclose(weights, [0.2, 0.32, 0.32, 1], rtol=1e-6)
    assert_allclose(keras.models.load_model(tmp_path / "model.keras").get_weights()[0], 0.2)


@pytest.mark.parametrize(
    ("steps_per_epoch", "shuffle"), [(None, True), (4, True), (None, "batch"), (None, False)]
)
def test_streaming_trains_on_the_same_batches_as_a_plain_fit(steps_per_epoch, shuffle):
    def fit(*callbacks):
        model = linear(steps_per_execution=min(MANY, 2))
        x = np.random.default_rng(0).random((19, 2))
        options = {"batch_size": 2, "epochs": 2, "steps_per_epoch": steps_per_epoch, "verbose": 0}
        keras.utils.set_random_seed(0)
        model.fit(x, x[:, 0], shuffle=shuffle, callbacks=list(callbacks), **options)
        return model.get_weights()[0]

    assert_array_equal(fit(Recorder(on_step=lambda _: None)), fit())


class Augmenting(keras.utils.PyDataset):
    """Draws from NumPy's global generator whenever a batch is read."""

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return np.random.normal(size=(1, 2)).astype("float32"), np.ones(1, "float32")


if BACKEND == "jax":  # where the host reads arrays ahead while it waits for the steps

    def test_streaming_reads_a_data_set_just_when_a_plain_fit_would():
        def fit(*callbacks):
            keras.utils.set_random_seed(0)
            model = linear(steps_per_execution=2)
            draws = keras.callbacks.LambdaCallback(
                on_train_batch_end=lambda batch, logs: np.random.random()
            )
            model.fit(Augmenting(), callbacks=[draws, *callbacks], **QUIET)
            return model.get_weights()[0]

        assert_array_equal(fit(Recorder(on_step=lambda _: None)), fit())


def test_a_resumed_run_comes_after_the_failed_one(tmp_path):
    class Crash(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if batch == 2:
                raise OSError("the disk is gone")

    model, first = linear(), Recorder(npz=tmp_path)
    with pytest.raises(OSError, match="is gone"):
        model.fit(callbacks=[Crash(), first], **ONES)
    model.fit(epochs=2, initial_epoch=1, callbacks=[Recorder(npz=tmp_path)], **ONES)
    assert [step.epoch for step in read_shards(tmp_path)] == [0, 0, 1, 1, 1, 1]


def test_an_evaluation_of_another_model_in_mid_epoch_leaves_the_fit_as_it_was():
    model, other, steps = linear(), zero_model(), []
    recorder = Recorder(on_step=steps.append)

    class Validate(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == 1:
                labels = np.full((1, 1), 3.0)
                other.evaluate(np.ones((1, 1)), labels, callbacks=[recorder], verbose=0)

    model.fit(
        callbacks=[recorder, Validate()], validation_data=(np.zeros((1, 2)), np.ones(1)), **ONES
    )
    other.evaluate(*counting(1), callbacks=[recorder], verbose=0)
    assert [(step.epoch, step.batch) for step in steps if step.phase == "train"] == [
        (0, batch) for batch in range(4)
    ]
    validation = [(step.epoch, step.values["loss"]) for step in steps if step.phase != "train"]
    assert validation == [(0, 9), (0, 1), (None, 0)]


@pytest.mark.parametrize("change", ["rate", "stop"])
def test_what_on_step_changes_holds_from_the_very_next_execution(change):
    model = linear(steps_per_execution=min(MANY, 2))

    def on_step(step):
        if step.number == 3 and change == "rate":
            model.optimizer.learning_rate.assign(0.0)
        if step.number == 3 and change == "stop":
            model.stop_training = True

    recorder = Recorder(on_step=on_step, keep=True)
    model.fit(np.ones((12, 2)), np.ones(12), batch_size=1, callbacks=[recorder], **QUIET)
    later = [0.36**4] * 8 if change == "rate" else []
    assert_allclose(recorder.train["loss"], [1, 0.36, 0.36**2, 0.36**3, *later], rtol=1e-5)
    assert_allclose(model.get_weights()[0], (1 - 0.6**4) / 2, rtol=1e-5)
