"""Dtypes that onnxruntime has no kernel for."""

import tensorflow as tf

from ...helpers import assert_converts, normal


def test_float64_ops_without_a_kernel(path):
    x = normal(2, 5, 5, 3, dtype="float64")
    kernel = normal(3, 3, 3, 2, dtype="float64")
    assert_converts(path, lambda x: tf.atan(tf.nn.conv2d(x, kernel, 1, "SAME")), x)
