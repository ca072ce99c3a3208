"""Windows over raw ops. Keras's own layers are in tests/convert/test_layers.py."""

import pytest
import tensorflow as tf

from ...helpers import assert_converts, normal


def test_patches(path):
    def patches(x):
        extract = tf.image.extract_patches
        same = extract(x, [1, 3, 2, 1], [1, 2, 3, 1], [1, 1, 1, 1], "SAME")
        return same, extract(x, [1, 2, 2, 1], [1, 1, 1, 1], [1, 2, 1, 1], "VALID")

    assert_converts(path, patches, normal(2, 8, 7, 3), dynamic=(0, 1))


def test_same_padding_that_onnxruntime_cannot_work_out(path):
    kernel = normal(2, 2, 3, 2)

    def windows(x):
        return (
            tf.raw_ops.Conv2D(input=x, filter=kernel, strides=[1, 3, 3, 1], padding="SAME"),
            tf.nn.depthwise_conv2d(x, kernel, [1, 3, 3, 1], "SAME"),
            tf.nn.max_pool2d(x, 2, 3, "SAME"),
            tf.nn.avg_pool2d(x, 2, 3, "SAME"),
        )

    assert_converts(path, windows, normal(2, 7, 9, 3), dynamic=(0, 1, 2))


@pytest.mark.parametrize(
    ("padding", "size"), [("VALID", 9), ("SAME", 7), ([[0, 0], [1, 0], [0, 1], [0, 0]], 7)]
)
def test_transposed_convolution_is_cropped_or_extended(path, padding, size):
    def transposed(x):
        return tf.nn.conv2d_transpose(x, normal(2, 2, 4, 3), [2, size, size, 4], 3, padding)

    assert_converts(path, transposed, normal(2, 3, 3, 3), dynamic=())
