"""Elementwise ops follow TensorFlow in signs, zeros, NaN and infinity."""

import numpy as np
import pytest
import tensorflow as tf
from keras import ops

from trainrig.onnx_compat import ExportError, export

from ...helpers import SPECIALS, assert_converts, integers, normal, op_types

# Every pair of special values.
PAIRS = SPECIALS.T.repeat(8, 1), SPECIALS.repeat(8, 0)
m = tf.math


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "float32", "float64"])
def test_division_rounds_as_in_tensorflow(path, dtype):
    x, y = np.meshgrid(np.arange(-9, 10), [-4, -3, -1, 1, 3, 7])
    kinds = [m.floormod, m.floordiv, tf.truncatediv] + [tf.truncatemod] * (dtype != "int8")
    assert_converts(path, lambda x, y: [f(x, y) for f in kinds], x.astype(dtype), y.astype(dtype))


def test_large_integers_divide_exactly(path):
    x = np.int64([2**62 + 1, -(2**62) - 1, 2**53 + 1])
    assert_converts(path, lambda x: (x % 7, x // -7, tf.truncatemod(x, 7)), x)


def test_a_cast_that_rounds_survives_the_next_cast(path):
    def chains(x, n):
        steps = [(x, "int32", "bool"), (x, "float16", "float64"), (x, "float16", "int32")]
        steps += [(n, "uint8", "bool"), (n, "float32", "int64"), (n, "int64", "float64")]
        return [tf.cast(tf.cast(value, middle), last) for value, middle, last in steps]

    x, n = np.float32([0.5, 2049.0, -0.25, 3.0]), np.int32([256, 2**24 + 1, 0, 7])
    assert_converts(path, chains, x, n, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        m.atan2,
        m.divide_no_nan,
        m.multiply_no_nan,
        m.xlogy,
        m.xdivy,
        m.xlog1py,
        tf.maximum,
        ops.fmin,
    ],
)
def test_binary_ops_on_special_values(path, function):
    assert_converts(path, function, *PAIRS)


@pytest.mark.slow
def test_unary_ops_on_special_values(path):
    kinds = [m.log1p, m.expm1, m.erfc, m.is_inf, m.is_finite, m.lgamma, m.digamma, m.erfinv, m.sign]
    kinds += [ops.nan_to_num, m.softplus, m.bessel_i0e, tf.nn.relu]
    assert_converts(path, lambda x: [f(x) for f in kinds], SPECIALS)


def test_negative_zero_has_its_sign_bit(path):
    assert_converts(path, ops.signbit, SPECIALS[:, 1:], opset=13)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_next_after_is_exact(path, dtype):
    x = np.array([1, -1, 2, 0.3, -1e30, 1.9999999, np.inf], dtype)
    assert_converts(
        path, lambda x: (m.nextafter(x, x * 0 + 5), m.nextafter(x, -x)), x, rtol=0, atol=0
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bool", "int16", "uint8", "int64", "float16", "float64"])
def test_select_at_every_dtype(path, dtype):
    x, y = integers(0, 3, 4, 3, dtype=dtype), integers(0, 2, 4, 3, dtype=dtype)

    def select(c, x, y):
        return tf.where(c, x, y), tf.compat.v1.where(c[:, 0], x, y)

    assert_converts(path, select, normal(4, 3) > 0, x, y)


def test_bitwise_ops(path):
    b = tf.bitwise

    def bits(x, y):
        shifts = b.left_shift(x, y), b.right_shift(x, y)
        unary = b.invert(x), tf.raw_ops.PopulationCount(x=x), tf.bitcast(x, tf.uint32)
        return b.bitwise_and(x, y), b.bitwise_or(x, y), b.bitwise_xor(x, y), shifts, unary

    assert_converts(path, bits, integers(-99, 99, 4, 5), integers(0, 9, 4, 5))


def test_hard_activations(path):
    assert_converts(
        path,
        lambda x: (ops.hard_silu(x), ops.hard_sigmoid(x), x * tf.nn.relu6(x + 3) / 6),
        normal(3, 9) * 3,
    )


def test_fake_quantization(path):
    q = tf.quantization

    def quantized(x):
        return [
            q.fake_quant_with_min_max_args(x, -1, 1),
            q.fake_quant_with_min_max_args(x, 0, 15, num_bits=4),
            q.fake_quant_with_min_max_vars(x, 0.3, 2.0, num_bits=4, narrow_range=True),
            q.fake_quant_with_min_max_vars(x, 0.0, 0.0),
            q.fake_quant_with_min_max_vars_per_channel(x, [-1.0, -3, -2], [2.0, -1, 6], num_bits=3),
        ]

    assert_converts(path, quantized, np.vstack([2 * normal(40, 3), np.float32([[0.5, 2.5, 0]])]))


def test_rarely_used_ops(path):
    def results(x, n):
        close = tf.raw_ops.ApproximateEqual(x=x, y=x * x, tolerance=0.5)
        return close, tf.raw_ops.Inv(x=x), tf.raw_ops.Round(x=n), tf.raw_ops.Mod(x=n, y=n * 0 + 4)

    assert_converts(path, results, normal(3, 4), integers(-9, 9, 3, 4))


def test_near_misses_of_an_activation_keep_their_own_meaning(path):
    def near_misses(x, y):
        return (
            0.5 * x * m.erfc(-y * 0.5**0.5),
            0.5 * x * m.erfc(-x * 0.8),
            0.4 * x * m.erfc(-x * 0.5**0.5),
            tf.nn.relu6(x + 2) / 6,
            x * tf.nn.relu(x + 3) / 6,
        )

    assert_converts(path, near_misses, normal(3, 9) * 3, normal(3, 9, seed=1))
    assert not {"Erf", "HardSigmoid"} & set(op_types(path))


@pytest.mark.parametrize("mask", [None, 1 << 30])
def test_bits_of_a_float_are_refused(path, mask):
    def bits(x):
        as_integers = tf.bitcast(x, tf.int32)
        return as_integers if mask is None else as_integers & mask

    with pytest.raises(ExportError, match="reads the bits of float32 as int32"):
        export(tf.function(bits, autograph=False), path, normal(2, 3))
