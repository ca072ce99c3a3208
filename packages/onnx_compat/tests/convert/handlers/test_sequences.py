"""Sequences as raw ops. Recurrent layers are in tests/convert/test_layers.py."""

import numpy as np
import pytest
import tensorflow as tf

from ...helpers import assert_converts, normal


@pytest.mark.parametrize(("blank", "merge"), [(0, True), (2, False), (-1, True)])
def test_ctc_blank_index(path, blank, merge):
    def decode(x, lengths):
        (path,), score = tf.nn.ctc_greedy_decoder(tf.transpose(x, [1, 0, 2]), lengths, merge, blank)
        return tf.sparse.to_dense(path, -1), score

    assert_converts(path, decode, normal(3, 12, 4), np.int32([12, 5, 9]))


def test_tensor_array_that_grows_has_zeros_in_its_gaps(path):
    def filled(x):
        items = tf.TensorArray(tf.float32, 1, dynamic_size=True, element_shape=[3])
        items = items.write(3, x[0]).write(1, x[1])
        return items.stack(), items.size(), items.read(2)

    assert_converts(path, filled, normal(2, 3), dynamic=())
