"""Which inputs and outputs a file gets, and their names, shapes and dtypes."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from trainrig.onnx_compat import export
from trainrig.onnx_compat._model.source import resolve

from ..helpers import integers, names, normal, run, sequential


def test_dicts_keep_their_names(path):
    inputs = {
        "tokens": keras.Input((None,), dtype="int32", name="tokens"),
        "größe 1": keras.Input((2,), name="größe 1"),
    }
    pooled = layers.GlobalAveragePooling1D()(layers.Embedding(7, 2)(inputs["tokens"]))
    model = keras.Model(inputs, {"sum": pooled + inputs["größe 1"], "alone": pooled})
    report = export(model, path)
    assert names(report.inputs) == ["größe 1", "tokens"]
    assert names(report.outputs) == ["alone", "sum"]
    assert len({shapes[1][1] for shapes in report.checked_shapes}) > 3
    assert export(model, path, {"tokens": [[1, 2, 3]], "größe 1": normal(1, 2)}).verified


def test_repeated_outputs_and_unused_inputs(path):
    a, b = keras.Input((2,), name="a"), keras.Input((3,), name="b")
    y = layers.Dense(2, name="y")(a)
    report = export(keras.Model([a, b], [y, y, b]), path, {"b": normal(2, 3), "a": normal(2, 2)})
    assert (names(report.inputs), names(report.outputs)) == (["a", "b"], ["y", "y_1", "b_1"])


class Scorer(keras.Model):
    def __init__(self):
        super().__init__()
        self.embed, self.drop = layers.Embedding(9, 4), layers.Dropout(0.5)

    def call(self, tokens, weights, training=True):
        return ops.sum(self.drop(self.embed(tokens), training=training) * weights[..., None], 1)


def test_subclassed_model_with_two_arguments(path):
    samples = [integers(0, 9, 3, 5), normal(3, 5, dtype="float64")]
    report = export(Scorer(), path, samples)
    assert [(x.name, x.dtype, x.shape[1]) for x in report.inputs] == [
        ("tokens", "int32", 5),
        ("weights", "float32", 5),
    ]
    specs = [tf.TensorSpec([None, None], "int32"), tf.TensorSpec([None, None])]
    export(Scorer(), path, samples, input_signature=specs)
    assert run(path, integers(0, 9, 1, 11), normal(1, 11))[0].shape == (1, 4)
    model = Scorer()
    model(*samples)
    with pytest.raises(ValueError, match="shapes of all its inputs; pass sample_inputs"):
        export(model, path)


def test_subclassed_model_without_samples(path):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2)

        def call(self, x):
            return self.dense(x)

    model = Net()
    with pytest.raises(ValueError, match="has not been built"):
        export(model, path)
    model(normal(4, 3))
    assert export(model, path).inputs == (("x", "float32", ("batch", 3)),)


class Reader(keras.Model):
    def build(self, x_shape, shift_shape):
        pass

    def call(self, x, scale=None, shift=None):
        return (x if scale is None else x * scale) + (0 if shift is None else shift)


def test_optional_arguments_of_a_subclassed_model(path):
    model, x, other = Reader(), normal(2, 3), normal(2, 3, seed=1)
    model(x, shift=other)
    for samples, name, want in [
        (None, "shift", x + other),
        ({"shift": other, "x": x}, "shift", x + other),
        ([x, other], "scale", x * other),
    ]:
        assert names(export(model, path, samples).inputs) == ["x", name]
        np.testing.assert_allclose(run(path, x, other)[0], want, atol=1e-6)


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
def test_unnamed_input_has_the_same_name_after_saving(tmp_path, path):
    model = keras.Model(x := keras.Input((2,)), layers.ReLU()(x))
    model.save(tmp_path / "a.keras")
    for form in (model, tmp_path / "a.keras"):
        assert names(export(form, path).inputs) == [model.layers[0].name]


def test_plain_shapes_change_some_inputs_and_keep_their_dtypes(path):
    ids, x = keras.Input((None,), dtype="int32", name="ids"), keras.Input((2,), name="x")
    model = keras.Model([ids, x], [ids * 2, -x])
    first, second = export(model, path, input_signature={"ids": (None, 7)}).inputs
    assert (first.dtype, first.shape[1], second.shape[1]) == ("int32", 7, 2)
    with pytest.raises(ValueError, match="name its input"):
        export(model, path, input_signature=(1, 7))


def test_sequential_without_an_input_layer(path):
    model = keras.Sequential([layers.Dense(2)])
    assert export(model, path, normal(4, 3)).inputs[0].shape == ("batch", 3)


def test_tf_function_with_a_signature(path):
    scale, pair = tf.Variable(2.0), collections.namedtuple("pair", "low high")

    @tf.function(input_signature=[tf.TensorSpec([None, 3], name="points")], jit_compile=True)
    def bounds(x):
        return {"low": tf.reduce_min(x, 1) * scale, "high": pair(x, -x).high}

    report = export(bounds, path)
    assert (names(report.inputs), names(report.outputs)) == (["points"], ["high", "low"])


class Doubler(keras.Model):
    def build(self, x_shape):
        pass

    def call(self, x):
        return x * 2


def test_order_of_precedence():
    def spec(model, samples=None, signature=None):
        (only,) = resolve(model, samples, signature).inputs
        return only.shape.as_list(), only.dtype.name

    built, sample = Doubler(), integers(0, 9, 2, 7)
    built(normal(4, 3))
    declared = sequential((None,), layers.ReLU())
    assert spec(built) == ([None, 3], "float32")
    assert spec(built, sample) == ([None, 7], "int32")
    assert spec(declared, sample) == ([None, None], "float32")
    for model in (built, declared):
        assert spec(model, sample, tf.TensorSpec([2, None], "int64")) == ([2, None], "int64")
    assert spec(built, sample, (1, None)) == ([1, None], "int32")

    any_rank = tf.function(lambda x: -x, input_signature=[tf.TensorSpec(None)], autograph=False)
    assert spec(any_rank, sample) == ([None, None], "float32")
    with pytest.raises(ValueError, match="unknown rank"):
        spec(any_rank)


def test_sample_of_a_subclassed_model_may_be_nested_lists(path):
    assert export(Doubler(), path, [[1.5, 2.5]]).inputs == (("x", "float32", ("batch", 2)),)


def test_output_whose_rank_tracing_leaves_open(path):
    def either(x):
        return tf.cond(tf.size(x) > 0, lambda: -x, lambda: tf.constant(0.0))

    function = tf.function(either, input_signature=[tf.TensorSpec([None, 3])], autograph=False)
    assert function.get_concrete_function().outputs[0].shape.rank is None
    assert len(export(function, path, verify=False).outputs[0].shape) == 2
