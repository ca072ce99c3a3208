"""Resizing, projective transforms and colour spaces."""

import numpy as np
import pytest
import tensorflow as tf

from ...helpers import assert_converts, integers, normal

METHODS = "bilinear nearest bicubic area lanczos3 lanczos5 gaussian mitchellcubic".split()  # noqa: SIM905


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [(0,), (0, 1, 2)])
@pytest.mark.parametrize("method", METHODS)
def test_every_resize_method(path, method, dynamic):
    def resized(x):
        sizes = [((3, 21), False), ((4, 5), True), ((20, 28), False)]
        return [tf.image.resize(x, size, method, antialias=smooth) for size, smooth in sizes]

    assert_converts(path, resized, normal(2, 10, 14, 3), dynamic=dynamic)


@pytest.mark.slow
def test_resize_of_bytes_to_a_computed_size(path):
    def resized(x):
        size = tf.shape(x)[1:3] * 3 // 2
        return [tf.image.resize(x, size, method) for method in METHODS[:5]]

    x = integers(0, 256, 2, 6, 7, 3, dtype="uint8")
    assert_converts(path, resized, x, dynamic=(0, 1, 2), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("align_corners", [False, True])
def test_legacy_resize(path, align_corners):
    def resized(x):
        return [tf.compat.v1.image.resize(x, (9, 4), m, align_corners) for m in range(4)]

    assert_converts(path, resized, normal(2, 5, 7, 2))


@pytest.mark.slow
@pytest.mark.parametrize("interpolation", ["NEAREST", "BILINEAR"])
@pytest.mark.parametrize("fill_mode", ["CONSTANT", "REFLECT", "WRAP", "NEAREST"])
def test_projective_transform(path, interpolation, fill_mode):
    def transformed(x, t):
        return tf.raw_ops.ImageProjectiveTransformV3(
            images=x,
            transforms=t,
            output_shape=[9, 8],
            fill_value=0.5,
            interpolation=interpolation,
            fill_mode=fill_mode,
        )

    t = normal(3, 8) * np.float32([2, 1, 4, 1, 2, 4, 0.01, 0.01])
    assert_converts(path, transformed, normal(3, 5, 6, 2), t, atol=1e-4)


@pytest.mark.slow
def test_colour_spaces(path):
    def colours(x):
        i = tf.image
        return i.rgb_to_hsv(x), i.hsv_to_rgb(x), i.adjust_hue(x, -0.3), i.adjust_saturation(x, 1.5)

    assert_converts(path, colours, integers(0, 4, 2, 9, 9, 3, dtype="float32") / 3)


@pytest.mark.parametrize("kernel", ["box", "lanczos1"])
def test_translation_off_the_image(path, kernel):
    def moved(x):
        return tf.raw_ops.ScaleAndTranslate(
            images=x, size=[6, 5], scale=[0.7, 1.3], translation=[2.2, -1.4], kernel_type=kernel
        )

    assert_converts(path, moved, normal(2, 7, 6, 2))
