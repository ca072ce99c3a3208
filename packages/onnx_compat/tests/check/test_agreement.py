"""The bar for a reduced file, on outputs that are made up for it."""

import re

import numpy as np
import pytest

from trainrig.onnx_compat._check.reduced.agreement import BARS, Agreement

from ..helpers import normal

X = normal(300, 64)
NOISE = normal(300, 64, seed=1)


def loss(expected, actual, precision="int8", features=()):
    agreement = Agreement(["y"], in_detail=["y"], features=features)
    for rows in np.array_split(np.arange(len(expected)), 3):
        agreement.add([np.asarray(expected)[rows]], [np.asarray(actual, expected.dtype)[rows]])
    return agreement.worst(BARS[precision])


def softmax(logits):
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


ONE_LARGE_ROW = np.float32([1e4] + [1] * 299)[:, None]
CLOSE_CALLS = 10 * X[:, :1] + NOISE[:, :4]


@pytest.mark.parametrize(
    ("expected", "actual", "problem"),
    [
        (X, 1.5 * X, "times as large"),
        (X[0] + 1000, X[1] + 1000, "once its mean is taken out"),
        (X, np.where(X > 3, np.nan, X), "NaN or infinity"),
        (X.argmax(1), X.argmin(1), "differs in 100.0%"),
        (X[:, 0] * ONE_LARGE_ROW[:, 0], X[:, 0] * (ONE_LARGE_ROW[:, 0] - 1), "in the average row"),
        (CLOSE_CALLS, CLOSE_CALLS + 0.6 * X[:, 1:5], "another best class in .* of the rows"),
    ],
    ids=["scale", "offset", "nan", "labels", "rows", "classes"],
)
def test_what_a_cosine_alone_would_let_through(expected, actual, problem):
    share, text, _ = loss(expected, actual)
    assert share > 1
    assert re.search(problem, text)


@pytest.mark.parametrize("seed", range(30))
def test_each_column_is_judged_on_its_own_scale(seed):
    rng = np.random.default_rng(seed)
    shape = [(60, 5), (20, 4, 3), (20, 3, 2, 4)][seed % 3]
    axis = rng.integers(1, len(shape))
    scales = 10.0 ** rng.integers(-4, 5, shape[axis])
    scales = np.expand_dims(scales, [each for each in range(len(shape)) if each != axis])
    expected = (rng.standard_normal(shape) + rng.choice([0, 30])) * scales
    actual = expected + 0.002 * rng.standard_normal(shape) * scales
    assert loss(expected, actual).smooth_share < 0.01

    index = scales.argmin()
    column = np.moveaxis(actual, axis, 0)[index]
    column[...] = [0, -column, column.mean(), 2 * column][seed % 4]
    assert loss(expected, actual).smooth_share > 1


def test_small_errors_in_columns_without_a_scale_pass():
    unlikely = 4 * X - 30 * (np.arange(64) > 8)
    assert loss(softmax(unlikely), softmax(unlikely + 0.1 * NOISE)).share < 1
    rarely_on = np.float32(X - 2.5 * (np.arange(64) > 40))
    assert loss(np.maximum(rarely_on, 0), np.maximum(rarely_on + 0.02 * NOISE, 0)).share < 1
    assert loss(X[:3], X[:3] + 0.05 * NOISE[:3]).share <= 1


def test_largest_feature_of_an_embedding_may_flip_more_often_than_a_class():
    expected, actual = normal(600, 1000), normal(600, 1000) + 0.12 * normal(600, 1000, seed=1)
    assert loss(expected, actual).share > 1 > loss(expected, actual, features=["y"]).share
