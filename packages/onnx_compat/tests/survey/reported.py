"""Export failures reported in tf2onnx's tracker, each rebuilt as a small case."""

import tensorflow as tf
from keras import layers, ops

from .case import Case, Spec, in_layer
from .cases import IMG, NAT, RGB, SEQ, SPD, TEXT, TOKENS, VEC, WAVE

TRACKER = "https://github.com/onnx/tensorflow-onnx"


def report(name: str, thread: str, connect, *inputs: Spec) -> Case:
    return Case(name, connect, inputs, url=f"{TRACKER}/{thread}")


def plain_convnet(x):
    return layers.Dense(2)(layers.Flatten()(layers.Conv2D(2, 3)(x)))


def conv_after_tile(row, image):
    stacked = ops.concatenate([image, ops.tile(row, (1, 8, 1, 1))], axis=-1)
    return layers.Conv2D(3, 3)(stacked)


def masked_lstm(tokens):
    return layers.LSTM(2)(layers.Embedding(10, 3, mask_zero=True)(tokens))


def spectrum_parts(x):
    spectrum = tf.signal.rfft(x)
    return tf.math.real(spectrum) - tf.math.imag(spectrum)


def guarded_ratio(x):
    ratio = 1 / tf.round(x)
    return tf.where(tf.math.is_inf(ratio), 0.0, ratio)


def resize(**options):
    return in_layer(lambda x: tf.image.resize(x, (3, 5), **options))


CASES = [
    report("plain_convnet", "issues/2448", plain_convnet, IMG),
    report("exact_gelu", "pull/2463", lambda x: layers.Dense(2, "gelu")(x), VEC),
    report("conv_after_tile", "issues/2412", conv_after_tile, Spec((1, 8, 2)), IMG),
    report("lstm_as_loop", "issues/1851", lambda x: layers.LSTM(2)(x), SEQ),
    report("gru_as_loop", "issues/1684", lambda x: layers.GRU(2)(x), SEQ),
    report("masked_lstm_as_loop", "issues/1871", masked_lstm, TOKENS),
    report("rfft_real_imag", "issues/2155", in_layer(spectrum_parts), WAVE),
    report("matrix_inverse", "issues/2125", in_layer(tf.linalg.inv), SPD),
    report(
        "string_lookup",
        "issues/1867",
        lambda x: layers.StringLookup(vocabulary=["ant", "dog"])(x),
        TEXT,
    ),
    report("bitwise_and", "issues/1864", in_layer(tf.bitwise.bitwise_and), NAT, NAT),
    report("resize_antialias", "pull/2241", resize(antialias=True), RGB),
    report("where_is_inf", "pull/2411", in_layer(guarded_ratio), VEC),
]
