"""Each column against a computation by hand from what a `Recorder` saw in the same run."""

import copy
import pickle

import keras
import numpy as np
import pytest
from keras import layers, losses
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from trainrig.ipu_outfeed import ExampleRanking, Recorder, numbered

from ..keras_models import FAST, MANY, assert_same_weights, counting, noise, zero_model

pytestmark = pytest.mark.slow

COUNT, EPOCHS = 22, 3
X = noise(COUNT, 4)
CLASSES = np.arange(COUNT) % 3
ONE_HOT = np.eye(3, dtype=np.float32)[CLASSES]
BINARY = CLASSES % 2
FIT = {"batch_size": 4, "epochs": EPOCHS, "verbose": 0}


def build(units, activation, loss, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), layers.Dense(units, activation)])
    options = FAST | {"steps_per_execution": min(MANY, 2)} | options
    model.compile(keras.optimizers.SGD(0.3), loss, **options)
    return model


def visits(model, x, y, ranking, **options):
    """Fit, and return the outputs and the losses as `[epoch, row, ...]`."""
    recorder = Recorder("row", "y_pred", "per_sample_loss")
    model.fit(numbered(x), y, callbacks=[ranking, recorder], **FIT, **options)
    rows, outputs, each_loss = map(np.concatenate, recorder.train.values())
    order = np.argsort(rows.reshape(EPOCHS, -1), axis=1) + len(x) * np.arange(EPOCHS)[:, None]
    return outputs[order].astype(np.float64), each_loss[order]


def margins_and_confidence(logits, labels):
    is_label = np.eye(logits.shape[-1], dtype=bool)[labels]
    own = np.where(is_label, logits, 0).sum(-1)
    return own - np.where(is_label, -np.inf, logits).max(-1), np.exp(own) / np.exp(logits).sum(-1)


def of_two(logit):
    return np.concatenate([np.zeros_like(logit), logit], axis=-1)


def own_loss(y_true, y_pred):
    return losses.sparse_categorical_crossentropy(y_true, y_pred, from_logits=True)


def same(x):
    return x


def of_probability(p):
    return of_two(np.log(p / (1 - p)))


def bare(activation):
    """Hide the logits that Keras attaches to the result of a softmax or a sigmoid."""
    return lambda x: 1.0 * activation(x)


SPARSE = losses.SparseCategoricalCrossentropy
# The head's width and activation, the loss, the labels as fed, and the way from outputs to logits.
KINDS = {
    "sparse": (3, "softmax", "sparse_categorical_crossentropy", CLASSES, np.log),
    "sparse column, logits": (3, None, SPARSE(from_logits=True), CLASSES[:, None], same),
    "one-hot": (3, bare(keras.ops.softmax), losses.CategoricalCrossentropy(), ONE_HOT, np.log),
    "binary": (1, bare(keras.ops.sigmoid), "binary_crossentropy", BINARY, of_probability),
    "binary logits": (
        1,
        None,
        losses.BinaryCrossentropy(from_logits=True),
        BINARY[:, None],
        of_two,
    ),
    "hinge": (1, None, "hinge", 2 * BINARY - 1, of_two),
    "own loss": (3, None, own_loss, CLASSES, same),
}


@pytest.mark.parametrize("kind", KINDS)
def test_classification(kind):
    units, activation, loss, y, to_logits = KINDS[kind]
    ranking = ExampleRanking(from_logits=True if loss is own_loss else None)
    outputs, each_loss = visits(build(units, activation, loss), X, y, ranking)
    labels = CLASSES if units == 3 else BINARY
    margins, confidence = margins_and_confidence(to_logits(outputs), labels)

    scores = ranking.scores()
    assert ranking.task == "classification"
    assert_array_equal(scores.pop("row"), np.arange(COUNT))
    assert_array_equal(scores.pop("label"), labels, strict=True)
    assert_array_equal(scores.pop("suggested_label") != labels, margins.mean(0) < 0)
    expected = {
        "aum": margins.mean(0),
        "mean_loss": each_loss.mean(0),
        "confidence": confidence.mean(0),
        "variability": confidence.std(0),
    }
    assert list(scores) == list(expected)
    for name, column in expected.items():
        assert_allclose(scores[name], column, atol=1e-4)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_the_weights_are_those_of_a_plain_fit(jit_compile, compiles_reference):
    x, y = X[:20], CLASSES[:20]  # whole batches only, as each other size is compiled again
    plain = build(*KINDS["sparse"][:3], jit_compile=jit_compile and compiles_reference)
    plain.fit(x, y, validation_split=0.2, **FIT)
    model, ranking = build(*KINDS["sparse"][:3], jit_compile=jit_compile), ExampleRanking()
    model.fit(numbered(x), y, validation_split=0.2, callbacks=[ranking], **FIT)
    assert_same_weights(model, plain)
    assert_array_equal(ranking.scores()["row"], np.arange(16))


def test_regression_is_ranked_by_loss_and_a_weight_of_zero_does_not_count():
    y = np.abs(noise(COUNT)) + 1
    y[[4, 9, 15]] = 300, 900, 500
    weights = (np.arange(COUNT) != 15).astype(np.float32)
    ranking = ExampleRanking()
    visits(zero_model(), X[:, :1], y, ranking, sample_weight=weights)
    scores = ranking.scores()
    assert ranking.task == "regression"
    assert ranking.suspects().tolist() == [9, 4]
    assert_allclose(scores["mean_loss"], np.where(weights, y**2, np.nan), rtol=1e-6)
    assert_allclose(scores["label"], np.where(weights, y, np.nan))
    assert np.isnan(scores["aum"]).all()
    assert len(ranking.suspects(99)) == COUNT - 1
    assert ranking.plot().get_ylabel() == "mean loss"


def test_weights_that_went_nan_behind_a_finite_loss_are_reported():
    hide_nan = layers.Lambda(lambda x: keras.ops.where(keras.ops.isnan(x), 0.0, x))
    model = keras.Sequential([keras.Input((4,)), layers.Dense(5), hide_nan, layers.Dense(3)])
    model.compile("sgd", losses.SparseCategoricalCrossentropy(from_logits=True), **FAST)
    x, ranking = X.copy(), ExampleRanking()
    x[5, 1] = np.nan
    history = model.fit(numbered(x), CLASSES, callbacks=[ranking], **FIT).history
    assert np.isfinite(history["loss"]).all()
    with pytest.warns(RuntimeWarning, match="weights went NaN"):
        pickle.loads(pickle.dumps(ranking)).scores()


def test_a_regression_that_is_far_from_its_labels_says_so():
    ranking = ExampleRanking()
    zero_model().fit(numbered(X[:, :1]), 1000 + X[:, 1], callbacks=[ranking], **FIT)
    with pytest.warns(RuntimeWarning, match="unreliable.*standardise the labels"):
        assert ranking.suspects().tolist() == []


@pytest.mark.parametrize("shape", [(COUNT,), (COUNT, 1)])
def test_counts_are_ranked_by_their_distance_from_a_perfect_poisson_loss(shape):
    y = np.arange(COUNT, dtype=np.float32) % 3 + 4
    y[[3, 8]] = 60, 0
    bias = keras.initializers.Constant(5)
    dense = layers.Dense(1, kernel_initializer="zeros", bias_initializer=bias)
    model, ranking = keras.Sequential([keras.Input((4,)), dense]), ExampleRanking()
    model.compile(keras.optimizers.SGD(0.0), "poisson", **FAST)
    model.fit(numbered(X), y.reshape(shape), callbacks=[ranking], **FIT)
    expected = 5 - y + y * np.log(np.maximum(y, 1) / 5)
    assert_allclose(ranking.scores()["mean_loss"], expected, atol=1e-4)
    assert ranking.suspects(2).tolist() == [3, 8]


def test_a_label_that_is_none_of_the_classes_is_named_and_never_trusted():
    def lenient(y_true, y_pred):  # as Keras's own is on JAX
        return own_loss(keras.ops.clip(y_true, 0, 2), y_pred)

    y, ranking = CLASSES.copy(), ExampleRanking(from_logits=True)
    y[[5, 6]] = 3, -1
    build(3, None, lenient).fit(numbered(X), y, callbacks=[ranking], shuffle=False, **FIT)
    with pytest.warns(RuntimeWarning, match="row 5 has the label 3, which is none"):
        scores = ranking.scores()
    assert np.flatnonzero(np.isnan(scores["confidence"])).tolist() == [5, 6]


@pytest.mark.parametrize("by", ["mask", "ignore_class", "sample_weight"])
def test_padding_does_not_count(by):
    tokens = np.random.default_rng(0).integers(1, 5, (COUNT, 4)).astype(np.int32)
    real = np.arange(4) <= np.arange(COUNT)[:, None] % 4
    tokens *= real
    labels = np.where(real, tokens % 3, -1 if by == "ignore_class" else 0)
    keras.utils.set_random_seed(0)
    embedding = layers.Embedding(5, 3, "random_normal", mask_zero=by == "mask")
    model = keras.Sequential([keras.Input((4,), dtype="int32"), embedding])
    ignored = -1 if by == "ignore_class" else None
    model.compile("sgd", losses.SparseCategoricalCrossentropy(True, ignored), **FAST)

    ranking = ExampleRanking()
    weights = real.astype(np.float32) if by == "sample_weight" else None
    logits, each_loss = visits(model, tokens, labels, ranking, sample_weight=weights)
    margins, confidence = margins_and_confidence(logits, labels)
    scores = ranking.scores()
    assert_allclose(scores["aum"], margins.min(-1, where=real, initial=np.inf).mean(0), atol=1e-5)
    assert_allclose(scores["confidence"], confidence.mean((0, 2), where=real), atol=1e-5)
    assert_allclose(scores["mean_loss"], each_loss.mean((0, 2), where=real), atol=1e-5)


def test_of_many_binary_labels_the_worst_counts():
    ranking = ExampleRanking()
    model = build(3, None, losses.BinaryCrossentropy(from_logits=True))
    logits, _ = visits(model, X, ONE_HOT, ranking)
    assert_allclose(
        ranking.scores()["aum"], (logits * (2 * ONE_HOT - 1)).min(-1).mean(0), atol=1e-5
    )


def test_one_ranking_for_each_output():
    x = keras.Input((4,))
    heads = {
        "kind": layers.Dense(3, "softmax", name="kind")(x),
        "size": layers.Dense(1, name="size")(x),
    }
    model = keras.Model(x, heads)
    model.compile("sgd", {"kind": "sparse_categorical_crossentropy", "size": "mse"}, **FAST)
    data = numbered(X), {"kind": CLASSES, "size": X[:, 0]}
    with pytest.raises(ValueError, match=r"\['kind', 'size'\].*output="):
        model.fit(*data, callbacks=[ExampleRanking()], **FIT)
    kind, size = ExampleRanking(output="kind"), ExampleRanking(output="size")
    model.fit(*data, callbacks=[kind, size], **FIT)
    assert_array_equal(kind.scores()["label"], CLASSES)
    assert_array_equal(size.scores()["label"], X[:, 0])


def test_a_copy_has_the_scores_and_a_short_run_and_changed_labels_are_flagged():
    model, ranking, (x, y) = zero_model(), ExampleRanking(), counting(4)
    data = numbered(x, ["d", "c", "b", "a"])
    model.fit(data, y, callbacks=[ranking], verbose=0)
    for twin in copy.deepcopy(ranking), pickle.loads(pickle.dumps(ranking)):
        assert_equal(twin.scores(), ranking.scores())
    with pytest.warns(RuntimeWarning, match="fewer than 3 times"):
        assert ranking.suspects(2).tolist() == ["a", "b"]

    model.fit(data, y + (y == 1), callbacks=[ranking], verbose=0)
    with pytest.warns(RuntimeWarning, match="row 'c' came with two different labels"):
        ranking.scores()


def test_what_cannot_be_ranked_is_refused():
    with pytest.raises(RuntimeError, match="seen no example"):
        ExampleRanking().suspects()
    with pytest.raises(ValueError, match=r"pass numbered\(x\)"):
        zero_model().fit(*counting(2), callbacks=[ExampleRanking()], verbose=0)
    x, y = counting(2)
    model = zero_model(lambda y_true, y_pred: keras.ops.mean(y_true - y_pred))
    with pytest.raises(ValueError, match="a value for each example"):
        model.fit(numbered(x), y, callbacks=[ExampleRanking()], verbose=0)
