"""Inputs unlike the sample that a file was exported with: empty, NaN, small, large or on a tie."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from trainrig.onnx_compat import ExportError, export

from ..helpers import assert_converts, function, normal, op_types, run, sequential


def assert_agrees(path, model, *inputs, rtol=1e-4, atol=1e-6):
    expected = keras.tree.flatten(model(*map(tf.constant, inputs)))
    for got, want in zip(run(path, *inputs), expected, strict=True):
        np.testing.assert_allclose(got, np.asarray(want), rtol=rtol, atol=atol, strict=True)


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_center_crop_enlarges_a_small_image(path, data_format):
    order = (0, 1, 2, 3) if data_format == "channels_last" else (0, 3, 1, 2)
    shape = [(None, None, None, 2)[axis] for axis in order]
    model = sequential(shape[1:], layers.CenterCrop(6, 8, data_format))
    export(model, path)
    for size in [(3, 20), (20, 7), (2, 2), (6, 8), (9, 13)]:
        assert_agrees(path, model, normal(2, *size, 2).transpose(order), atol=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: [layers.LSTM(4, return_sequences=True)],
        lambda: [layers.GRU(4, go_backwards=True)],
        lambda: [layers.SimpleRNN(4)],
        lambda: [layers.Masking(), layers.Bidirectional(layers.LSTM(2, return_sequences=True))],
    ],
)
def test_recurrent_layers_keep_nan_and_take_an_empty_batch(path, make):
    model = sequential((None, 3), *make())
    report = export(model, path)
    assert (0, 8, 3) in [shapes[0] for shapes in report.checked_shapes]
    x = normal(3, 5, 3)
    x[0, 2, 0], x[1, 3:] = np.nan, 0
    assert_agrees(path, model, x, atol=1e-5)
    assert len(run(path, x[:0])[0]) == 0


def test_nan_in_an_initial_state(path):
    x, state = keras.Input((4, 3)), keras.Input((2,))
    model = keras.Model([x, state], layers.GRU(2)(x, initial_state=state))
    export(model, path)
    inputs = normal(2, 4, 3), np.float32([[0, np.nan], [1, 2]])
    np.testing.assert_allclose(run(path, *inputs)[0], model(list(inputs)), atol=1e-5)


@pytest.mark.parametrize(
    "body",
    [
        tf.sigmoid,
        lambda x: tf.sigmoid(x) * tf.sigmoid(-x / 3),
        lambda x: tf.math.log(tf.sigmoid(x)) @ tf.ones([1, 2]),
    ],
)
def test_tail_of_a_sigmoid(path, body):
    model = function(body, [None, 1])
    export(model, path)
    assert_agrees(path, model, np.float32([[-60], [-30], [-17], [-9], [0]]), atol=0)


def test_sigmoid_of_a_gate_stays_one_node(path):
    export(sequential((4,), layers.Dense(4, "silu"), layers.Dense(2)), path)
    assert "Sigmoid" in op_types(path)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("sigma", "pads"), [(0.5, False), (0.1, True), (1.5, False)])
def test_soft_suppression(path, seed, sigma, pads):
    def suppress(boxes, scores):
        return tf.raw_ops.NonMaxSuppressionV5(
            boxes=boxes,
            scores=scores,
            max_output_size=9,
            iou_threshold=0.5,
            score_threshold=[0.1, -np.inf, 0.8][seed],
            soft_nms_sigma=sigma,
            pad_to_max_output_size=pads,
        )

    assert_converts(path, suppress, normal(25, 4, seed=seed), normal(25, seed=seed))


@pytest.mark.parametrize("size", [(3, 3), (1, 4)])
@pytest.mark.parametrize("method", ["nearest", "bilinear"])
def test_crops_between_pixels_and_off_the_image(path, method, size):
    boxes = np.float32([[1, 1, 5, 5], [-3, 2, 9, 20], [15, 16, 3, 0]]) / 16

    def crop(images, boxes):
        return tf.image.crop_and_resize(images, boxes, [0, 1, 0], size, method, 7.0)

    assert_converts(path, crop, normal(2, 9, 9, 2), boxes, dynamic=())


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "int64"])
def test_integers_wrap_round(path, dtype):
    def totals(x):
        return [tf.reduce_sum(x * 103, 1), tf.reduce_prod(x, 1), tf.reduce_prod(x), tf.cumsum(x, 1)]

    model = function(totals, [None, None], dtype=dtype)
    assert export(model, path).warnings == ()
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, (3, 7), dtype) | 1
    for got, want in zip(run(path, x), model(x), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_length_of_a_float_range(path):
    model = function(lambda end: tf.range(0.0, end, 0.1), [])
    export(model, path, np.float32(1.05))
    for end in (0.3, 0.6, 1.2, 0, 300):
        assert_agrees(path, model, np.array(end, "float32"), rtol=0, atol=0)


@pytest.mark.parametrize(
    "body",
    [
        lambda x: tf.reshape(tf.transpose(x), [2, 3, tf.shape(x)[0]]),
        lambda x: tf.reshape(x, [tf.shape(x)[0], -1, 2]),
        lambda x: tf.roll(x, 1, 0),
        lambda x: tf.reduce_mean(x, 0),
        lambda x: tf.split(tf.concat([x, tf.ones([2, 6])], 0), [1, -1], 0),
    ],
)
def test_empty_batch(path, body):
    model = function(body, [None, 6])
    export(model, path)
    for rows in (0, 4):
        assert_agrees(path, model, normal(rows, 6))


def test_output_whose_rank_depends_on_the_batch_size(path):
    model = function(lambda x: tf.squeeze(x[:, :1]), [None, 6])
    export(model, path, normal(4, 6))
    assert_agrees(path, model, normal(3, 6))


def test_cast_from_complex_to_bool_reads_the_real_part(path):
    real, imag = np.float32([0, 1, 0, 1]), np.float32([1, 0, 0, 1])
    assert_converts(path, lambda x, y: tf.cast(tf.complex(x, y), tf.bool), real, imag)


def test_refusal_names_an_op_of_tensorflow(path):
    def joined(x):
        parts = tf.TensorArray("float32", 2, infer_shape=False, element_shape=[None, 6])
        return parts.write(0, x).write(1, x[:1]).concat()

    with pytest.raises(ExportError) as caught:
        export(function(joined, [None, 6]), path)
    assert caught.value.op == "TensorListConcatV2"


def test_names_that_a_graph_does_not_allow(path):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2, name="é b")], name="my model")
    assert export(model, path).outputs[0].name == "é b"
    assert ops.shape(run(path, normal(1, 3))[0]) == (1, 2)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64"])
def test_shifts_by_too_many_places_or_too_few(path, dtype):
    def shifts(x, y):
        return [tf.bitwise.left_shift(x, y), tf.bitwise.right_shift(x, y)]

    x, y = np.meshgrid([-100, -1, 0, 1, 77], [-3, 0, 1, 7, 15, 31, 63, 100])
    assert_converts(path, shifts, x.astype(dtype), y.astype(dtype))
