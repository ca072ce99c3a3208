import numpy as np
import pytest
import tensorflow as tf
from keras import ops

from ...helpers import SPECIALS, assert_converts, integers, normal

PAIRS = SPECIALS.T.repeat(8, 1), SPECIALS.repeat(8, 0)
m = tf.math


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "float32", "float64"])
def test_division_rounds_as_in_tensorflow(path, dtype):
    x, y = np.meshgrid(np.arange(-9, 10), [-4, -3, -1, 1, 3, 7])
    kinds = [m.floormod, m.floordiv, tf.truncatediv] + [tf.truncatemod] * (dtype != "int8")
    assert_converts(path, lambda x, y: [f(x, y) for f in kinds], x.astype(dtype), y.astype(dtype))


def test_a_cast_that_rounds_survives_the_next_cast(path):
    def chains(x, n):
        steps = [(x, "int32", "bool"), (x, "float16", "float64"), (x, "float16", "int32")]
        steps += [(n, "uint8", "bool"), (n, "float32", "int64"), (n, "int64", "float64")]
        return [tf.cast(tf.cast(value, middle), last) for value, middle, last in steps]

    x, n = np.float32([0.5, 2049.0, -0.25, 3.0]), np.int32([256, 2**24 + 1, 0, 7])
    assert_converts(path, chains, x, n, rtol=0, atol=0)


def test_large_integers_divide_exactly(path):
    x = np.int64([2**62 + 1, -(2**62) - 1, 2**53 + 1])
    assert_converts(path, lambda x: (x % 7, x // -7, tf.truncatemod(x, 7)), x)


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


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 3e-5), ("float64", 1e-10)])
@pytest.mark.parametrize(
    ("functions", "values"),
    [
        ([m.log1p, m.expm1], [-0.99, -1e-9, 1e-20, 1e-5, 0.7, 30]),
        ([m.erfc, m.erf], [-6, -0.5, 1e-9, 0.19, 0.21, 2, 5, 8.5]),
        ([m.lgamma, m.digamma], [-7.3, -0.5, 1e-6, 0.5, 3.3, 40, 1e6]),
        ([m.erfinv], [-0.9999, -0.5, 1e-4, 2e-3, 0.3, 0.99]),
        ([m.ndtri], [1e-30, 1e-4, 0.3, 0.6, 0.999]),
        ([m.bessel_i0, m.bessel_i1, m.bessel_i0e, m.bessel_i1e], [-20, -1, 1e-3, 0.5, 8, 70]),
    ],
)
def test_special_functions_keep_relative_precision(path, functions, values, dtype, rtol):
    x = np.array(values, dtype)
    assert_converts(path, lambda x: [f(x) for f in functions], x, rtol=rtol, atol=0)


def test_incomplete_gamma(path):
    a, x = np.meshgrid([0.01, 0.5, 1, 7, 90, 2000], [0, 1e-3, 1, 2.1, 8, 95, 1990, 2010])
    assert_converts(
        path, lambda a, x: (m.igamma(a, x), m.igammac(a, x)), a, x, rtol=1e-8, atol=1e-12
    )


@pytest.mark.parametrize("dtype", ["bool", "int16", "uint8", "int64", "float16", "float64"])
def test_select_at_every_dtype(path, dtype):
    x, y = integers(0, 3, 4, 3, dtype=dtype), integers(0, 2, 4, 3, dtype=dtype)

    def select(c, x, y):
        return tf.where(c, x, y), tf.compat.v1.where(c[:, 0], x, y)

    assert_converts(path, select, normal(4, 3) > 0, x, y)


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


@pytest.mark.parametrize("function", [m.cumprod, m.cumulative_logsumexp])
def test_running_reductions(path, function):
    def variants(x):
        return function(x, 1), function(x, -1, exclusive=True), function(x, 0, reverse=True)

    assert_converts(path, variants, normal(3, 9, 4).round(1), dynamic=(0, 1))


def test_bitwise_ops(path):
    b = tf.bitwise

    def bits(x, y):
        shifts = b.left_shift(x, y), b.right_shift(x, y)
        unary = b.invert(x), tf.raw_ops.PopulationCount(x=x), tf.bitcast(x, tf.uint32)
        return b.bitwise_and(x, y), b.bitwise_or(x, y), b.bitwise_xor(x, y), shifts, unary

    assert_converts(path, bits, integers(-99, 99, 4, 5), integers(0, 9, 4, 5))


def test_float64_ops_without_a_kernel(path):
    x = normal(2, 5, 5, 3, dtype="float64")
    kernel = normal(3, 3, 3, 2, dtype="float64")
    assert_converts(path, lambda x: tf.atan(tf.nn.conv2d(x, kernel, 1, "SAME")), x)


def test_cross_entropy_of_large_logits(path):
    def losses(x, labels):
        dense = tf.nn.softmax_cross_entropy_with_logits(tf.one_hot(labels, 5), x)
        return dense, tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x)

    assert_converts(path, losses, normal(3, 5) * 90, integers(0, 5, 3))


def test_hard_activations(path):
    assert_converts(
        path,
        lambda x: (ops.hard_silu(x), ops.hard_sigmoid(x), x * tf.nn.relu6(x + 3) / 6),
        normal(3, 9) * 3,
    )


@pytest.mark.parametrize("rows", [3, 1])
def test_large_integers_add_exactly(path, rows):
    def sums(x):
        options = [(1, False), ((0, -1), True), (None, False)]
        return [tf.reduce_sum(y, *option) for option in options for y in (x, x[1:])]

    assert_converts(path, sums, 2**57 + integers(0, 9, rows, 2, 4, dtype="int64"))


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


@pytest.mark.parametrize(
    ("dtype", "base"), [("uint8", 40), ("int32", 2**29), ("uint32", 2**29), ("int64", 2**57)]
)
def test_large_integers_keep_their_order(path, dtype, base):
    def results(x):
        other = x[:, ::-1]
        order = [x < other, x > other, x <= other, x >= other]
        return [*order, *m.top_k(x, 3), tf.sort(x), tf.add_n([x, other, x])]

    assert_converts(path, results, base + integers(0, 9, 4, 6, dtype=dtype))
