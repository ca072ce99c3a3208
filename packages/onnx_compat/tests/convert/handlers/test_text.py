"""Lookup tables and strings."""

import numpy as np
import pytest
import tensorflow as tf

from trainrig.onnx_compat import ExportError, export

from ...helpers import assert_converts, run


def test_tables(path):
    def table(keys, values, default):
        return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)

    numbers = table(np.int64([2**40, -3, 2]), np.float32([0.5, 1.5, 2.5]), -1)
    names = table(np.int32([1, 2]), ["é", "b"], "?")
    ids = table(["é", "?"], np.int64([7, 8]), 0)

    def look_up(x):
        return numbers[x], ids[names[tf.cast(x, tf.int32)]], ids.size()

    assert_converts(path, look_up, np.int64([[2**40, -3, 2], [1, 0, 2]]))


def test_strings_compare_with_constants(path):
    def matches(words):
        return words == ["ant", "bee", "ant"], tf.strings.upper(words) != "BEE"

    words = np.array([["ant", "ant", "cat"], ["bee", "bee", "ant"]], object)
    export(tf.function(matches, autograph=False), path, words)
    equal, different = run(path, words)
    assert equal.tolist() == [[True, False, False], [False, True, True]]
    assert different.tolist() == [[True, True, True], [False, False, True]]


def test_comparison_of_two_unknown_strings_is_refused(path):
    function = tf.function(lambda words: words == words[::-1], autograph=False)
    with pytest.raises(ExportError, match="needs one side to be constant"):
        export(function, path, np.array([["ant"], ["bee"]], object))
