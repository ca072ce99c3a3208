"""Special functions keep their relative precision."""

import numpy as np
import pytest
import tensorflow as tf

from ...helpers import assert_converts

m = tf.math


@pytest.mark.slow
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
