"""Sums, extremes, scans and losses."""

import numpy as np
import pytest
import tensorflow as tf

from ...helpers import assert_converts, integers, normal

m = tf.math


def test_extremes_return_nan(path):
    x = normal(3, 4, 5)
    x[0, 1, 2], x[1, 0, 0], x[1, 1, 0] = np.nan, np.inf, -np.inf

    def extremes(x):
        return [
            f(x, a, k)
            for f in (tf.reduce_max, tf.reduce_min)
            for a, k in ((1, True), ([0, -1], False), (None, False))
        ]

    assert_converts(path, extremes, x)


@pytest.mark.parametrize("rows", [3, 1])
def test_large_integers_add_exactly(path, rows):
    def sums(x):
        options = [(1, False), ((0, -1), True), (None, False)]
        return [tf.reduce_sum(y, *option) for option in options for y in (x, x[1:])]

    assert_converts(path, sums, 2**57 + integers(0, 9, rows, 2, 4, dtype="int64"))


@pytest.mark.parametrize("function", [m.cumprod, m.cumulative_logsumexp])
def test_running_reductions(path, function):
    def variants(x):
        return function(x, 1), function(x, -1, exclusive=True), function(x, 0, reverse=True)

    assert_converts(path, variants, normal(3, 9, 4).round(1), dynamic=(0, 1))


def test_cross_entropy_of_large_logits(path):
    def losses(x, labels):
        dense = tf.nn.softmax_cross_entropy_with_logits(tf.one_hot(labels, 5), x)
        return dense, tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x)

    assert_converts(path, losses, normal(3, 5) * 90, integers(0, 5, 3))


def test_l2_loss_and_a_scan_that_is_exclusive_and_reversed(path):
    def results(x):
        return tf.nn.l2_loss(x), m.cumprod(x, 1, exclusive=True, reverse=True)

    assert_converts(path, results, normal(2, 5))
