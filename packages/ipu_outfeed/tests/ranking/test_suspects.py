import keras
import matplotlib.figure
import numpy as np
import pytest
from sklearn.datasets import make_blobs

from trainrig.ipu_outfeed import ExampleRanking, numbered
from trainrig.ipu_outfeed._ranking import cut_off

from ..keras_models import FAST


@pytest.mark.slow
def test_planted_labels_are_found_corrected_and_drawn():
    x, truth = make_blobs(600, 8, centers=4, cluster_std=2, random_state=0)
    wrong = np.arange(0, 600, 20)
    y = truth.copy()
    y[wrong] = (y[wrong] + 1 + wrong // 20 % 3) % 4
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4, "softmax")])
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy", **FAST)
    ranking = ExampleRanking()
    model.fit(numbered(x / 5), y, batch_size=100, epochs=15, callbacks=[ranking], verbose=0)

    suspects = ranking.suspects()
    assert sorted(suspects) == wrong.tolist()
    assert ranking.suspects(5).tolist() == suspects[:5].tolist()
    assert ranking.scores()["suggested_label"].tolist() == truth.tolist()

    axes = matplotlib.figure.Figure().subplots()
    assert ranking.plot(axes) is axes
    assert [len(points.get_offsets()) for points in axes.collections] == [570, 30]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("share", "centre"), [(0.01, -5), (0.05, -4), (0.3, -2)])
def test_a_cluster_below_the_bulk_is_cut_off_wherever_it_lies(seed, share, centre):
    rng = np.random.default_rng(seed)
    wrong = rng.random(4000) < share
    aum = np.where(wrong, rng.normal(centre, 0.6, 4000), rng.logistic(2, 0.4, 4000))
    flagged = cut_off.of_classes(aum, aum, rng.integers(5, size=4000))
    assert (flagged & wrong).sum() >= 0.95 * max(flagged.sum(), wrong.sum())


@pytest.mark.parametrize("seed", range(5))
def test_a_long_tail_alone_is_not_taken_for_a_cluster(seed):
    rng = np.random.default_rng(seed)
    aum = rng.logistic(1, 0.8, 4000)
    assert (aum < 0).mean() > 0.2
    assert cut_off.of_classes(aum, aum, rng.integers(5, size=4000)).mean() < 0.01


@pytest.mark.parametrize("seed", range(5))
def test_a_cluster_within_one_class_is_found_though_the_others_tail_hides_it(seed):
    rng = np.random.default_rng(seed)
    labels, aum = rng.integers(10, size=5000), rng.logistic(2, 0.8, 5000)
    of_class = labels == 3
    wrong = of_class & (rng.random(5000) < 0.2)
    aum[of_class] = rng.normal(1.5, 0.4, of_class.sum())
    aum[wrong] = rng.normal(-1.2, 0.3, wrong.sum())
    assert np.array_equal(cut_off.of_classes(aum, aum, labels)[of_class], wrong[of_class])


def test_margins_that_trail_off_from_a_cluster_are_suspect_too():
    rng = np.random.default_rng(0)
    aum = np.r_[-2.4, -2.2, rng.normal(-5, 0.3, 100), rng.logistic(2, 0.5, 2000).clip(-1.9)]
    flagged = cut_off.of_classes(aum, aum, np.zeros(len(aum)))
    assert np.flatnonzero(flagged).tolist() == list(range(102))


@pytest.mark.parametrize(
    ("aum", "expected"),
    [([3], []), ([-4, 2, 2], [0]), ([-4] * 3 + [2] * 9, [0, 1, 2]), ([-4] * 4, [0, 1, 2, 3])],
)
def test_few_or_equal_scores(aum, expected):
    aum = np.array(aum, float)
    flagged = cut_off.of_classes(aum, aum, np.zeros(len(aum)))
    assert np.flatnonzero(flagged).tolist() == expected


@pytest.mark.parametrize("power", [1, 2])
def test_outliers_among_absolute_and_squared_errors(power):
    errors = np.abs(np.random.default_rng(0).standard_normal(2000))
    errors[:40] += 6
    assert np.flatnonzero(cut_off.of_losses(errors**power)).tolist() == list(range(40))


@pytest.mark.parametrize("share", [0, 0.05, 0.3, 0.4])
@pytest.mark.parametrize("seed", range(5))
def test_a_group_of_large_losses_is_counted_whatever_its_share(share, seed):
    errors = np.abs(np.random.default_rng(seed).standard_normal(1000))
    errors[: int(1000 * share)] += 20
    assert cut_off.count_apart(errors**2) == pytest.approx(1000 * share, abs=2)


@pytest.mark.slow
def test_too_many_wrong_values_for_the_cut_off_give_a_warning():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 1))
    y = 10 * x[:, 0] + 0.1 * rng.normal(size=200)
    y[:60] += np.resize([-3, 3], 60)
    model = keras.Sequential(
        [keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(10))]
    )
    model.compile(keras.optimizers.SGD(1e-3), "mse", **FAST)
    ranking = ExampleRanking()
    model.fit(numbered(x), y, epochs=8, callbacks=[ranking], verbose=0)
    with pytest.warns(RuntimeWarning, match=r"60 of 200 examples .* suspects\(60\)"):
        ranking.suspects()
    assert sorted(ranking.suspects(60)) == list(range(60))
