import numpy as np
import pytest
import tensorflow as tf
from keras import ops

from ..helpers import assert_converts, normal


def test_switch_reaches_every_branch_and_the_default(path):
    weight = tf.Variable(normal(40, 40))

    def switch(x, index):
        branches = [lambda: x @ weight, lambda: -x, lambda: x * x]
        return [tf.switch_case(index[i], branches) for i in range(4)]

    assert_converts(path, switch, normal(4, 40), np.int32([0, 1, 2, 9]), dynamic=())


def test_weights_inside_nested_loops_and_branches(path):
    weight, table = tf.Variable(normal(40, 40) / 7), tf.Variable(normal(50, 40))

    def step(i, x):
        x = tf.cond(i % 2 == 0, lambda: x @ weight, lambda: x + tf.gather(table, i))
        return i + 1, tf.tanh(ops.fori_loop(0, 2, lambda _, y: y @ weight, x))

    def loop(x):
        return tf.while_loop(lambda i, _: i < tf.shape(x)[0] + 2, step, (0, x))

    assert_converts(path, loop, normal(2, 40))


def test_loop_that_ends_on_the_data(path):
    def halve(x):
        return tf.while_loop(
            lambda y: tf.reduce_max(y) > 0.1, lambda y: [y / 2], [x], maximum_iterations=4
        )

    assert_converts(path, halve, normal(3, 4))


@pytest.mark.slow
def test_scans(path):
    def scans(x):
        steps = tf.transpose(x, [1, 0, 2])
        total = tf.scan(lambda a, b: a * 0.5 + b, steps, steps[0])
        return total, tf.map_fn(tf.linalg.inv, x), tf.foldl(tf.add, steps)

    assert_converts(path, scans, normal(2, 3, 3))


def test_scans_that_do_not_write_in_order(path):
    def scans(x):
        return tf.scan(lambda a, b: a * 0.5 + b, x), tf.scan(tf.add, x, x[0], reverse=True)

    assert_converts(path, scans, normal(4, 3))


@pytest.mark.slow
def test_keras_scan(path):
    assert_converts(
        path, lambda x: ops.scan(lambda c, y: (c + y, c * y), x[0], x), normal(4, 3), dynamic=()
    )


def test_tensor_array_outside_a_loop(path):
    def collect(x):
        array = tf.TensorArray(tf.float32, size=0, dynamic_size=True)
        return array.write(0, x).write(1, x * 2).stack()

    assert_converts(path, collect, normal(4, 3))


def test_loop_that_stops_early_leaves_zeros_in_its_array(path):
    def decode(x):
        def step(i, y, array):
            return i + 1, y / 2, array.write(i, y)

        start = 0, tf.abs(x), tf.TensorArray(tf.float32, size=9)
        return tf.while_loop(lambda i, y, _: (i < 9) & (y[0, 0] > 0.1), step, start)[2].stack()

    assert_converts(path, decode, np.float32([[1, 2], [3, 4]]))
