import keras
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from trainrig.ipu_outfeed import Recorder, attach, numbered, read_shards

from ..keras_models import FAST, QUIET, assert_same_weights, noise, zero_model
from .sources import COUNT, NAMES, X, Y, fit

pytestmark = pytest.mark.slow

WIDE = np.arange(COUNT) * (2**40 + 1) - 2**41


@pytest.mark.parametrize("ids", [None, WIDE, NAMES], ids=["positions", "int64", "strings"])
def test_rows_follow_their_examples_through_shuffling(ids):
    order = fit(numbered(X, ids), Y, ids=ids, batch_size=4, shuffle=True)
    assert order[:COUNT].tolist() != list(range(COUNT))


def two_inputs():
    keras.utils.set_random_seed(0)
    inputs = [keras.Input((3,)), keras.Input((2,))]
    joined = keras.layers.Dropout(0.2)(keras.layers.Concatenate()(inputs))
    model = keras.Model(inputs, keras.layers.Dense(3, "softmax")(joined))
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"], **FAST)
    return model


def test_the_model_trains_and_predicts_as_without_numbers_with_or_without_a_callback():
    x, y = [noise(COUNT, 3), noise(COUNT, 2)], np.arange(COUNT) % 3
    options = {"batch_size": 8, "validation_split": 0.25, "class_weight": {0: 2}, "verbose": 0}
    plain, recorder = two_inputs(), Recorder("row", "x")
    history = plain.fit(x, y, **options).history
    for callbacks in ([], [recorder]):
        model = two_inputs()
        got = model.fit(numbered(x), y, callbacks=callbacks, **options).history
        assert_same_weights(model, plain)
        assert got["val_accuracy"] == history["val_accuracy"]

    assert np.concatenate(recorder.validation["row"]).tolist() == list(range(16, COUNT))
    assert_array_equal(recorder.train["x"][0][1], x[1][recorder.train["row"][0]])
    expected = plain.predict(x, verbose=0)
    assert_array_equal(model.predict(numbered(x), verbose=0), expected)
    with attach(model):
        assert_array_equal(model.predict(numbered(x), verbose=0), expected)


def test_a_model_that_fit_must_build_and_validation_data_without_numbers():
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse", **FAST)
    recorder = Recorder("row")
    for validation in ((X[:2], Y[:2]), (numbered(X[:2], ids=[7, 9]), Y[:2])):
        model.fit(numbered(X), Y, validation_data=validation, callbacks=[recorder], **QUIET)
    assert model.input_shape[1:] == (1,)
    without, with_ids = recorder.validation["row"]
    assert (without, with_ids.tolist()) == (None, [7, 9])


@pytest.mark.filterwarnings("ignore:Your input ran out of data")  # as Keras 3.12 says at the end
def test_a_generator_numbers_its_own_batches_and_strings_reach_the_shards(tmp_path):
    batches = ((numbered(X[i : i + 2], NAMES[i : i + 2]), Y[i : i + 2]) for i in range(0, COUNT, 2))
    model = zero_model()
    model.fit(X, Y, **QUIET)  # or Keras on torch spends the first batches on building
    model.fit(batches, callbacks=[Recorder("row", npz=tmp_path)], **QUIET)
    assert_array_equal(np.concatenate([s.values["row"] for s in read_shards(tmp_path)]), NAMES)
    assert len(list(tmp_path.iterdir())) == 1


def test_rows_of_data_without_numbers_are_refused():
    with pytest.raises(ValueError, match=r"pass numbered\(x\)"):
        fit(X, Y)


@pytest.mark.parametrize(
    ("x", "ids", "message"),
    [
        (X, [1, 2], "one item for each of the 22"),
        (X, np.arange(COUNT) / 2, "all strings or all integers"),
        (X[:2], np.array(["a", np.nan], object), "all strings or all integers"),
        (X[:1], np.array([2**63], np.uint64), "fit int64"),
        ([[1.0], [2.0]], None, r"numpy\.array\(x\)"),
        ([X, X[:2]], None, "one known number of examples"),
        (iter([X]), None, "cannot number a generator"),
    ],
)
def test_bad_arguments_are_named(x, ids, message):
    with pytest.raises((TypeError, ValueError), match=message):
        numbered(x, ids)


def test_numbering_twice_is_refused():
    with pytest.raises(ValueError, match="numbered already"):
        numbered(numbered(X))
