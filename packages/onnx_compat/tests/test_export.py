"""What `export` takes, what it keeps, and how it fails."""

import collections
import concurrent.futures
import subprocess
import sys

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from keras import layers, ops
from tf2onnx import tfonnx

from trainrig.onnx_compat import ExportError, ExportWarning, export
from trainrig.onnx_compat._convert import weights

from .helpers import Apply, integers, normal, op_types, run, sequential


def dense():
    return sequential((40,), layers.Dense(40, "gelu"), layers.Dense(3, name="scores"))


def names(tensors):
    return [tensor.name for tensor in tensors]


def test_report_describes_the_file(path):
    model, x = dense(), normal(7, 40)
    report = export(model, path, x)
    assert (report.path, report.opset, report.verified, report.warnings) == (path, 18, True, ())
    assert report.inputs == (("x", "float32", ("batch", 40)),)
    assert report.outputs == (("scores", "float32", ("batch", 3)),)
    assert {shapes[0][0] for shapes in report.checked_shapes} == {1, 5, 7}
    assert np.abs(run(path, x)[0] - model(x)).max() <= report.max_error < 1e-5
    assert [file.name for file in path.parent.iterdir()] == [path.name]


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
    assert len({shapes[1][1] for shapes in report.checked_shapes}) == 3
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


def test_half_precision_leaves_the_root_logger_alone(path, caplog):
    export(sequential((4,), layers.Dense(2, bias_initializer="ones", dtype="mixed_float16")), path)
    assert "root" not in {record.name for record in caplog.records}


def test_saved_model_that_draws_random_numbers_is_refused_by_scope(tmp_path, path):
    noise = layers.GaussianNoise(1.0, name="jitter")
    archive = keras.export.ExportArchive()
    archive.track(noise)
    archive.add_endpoint("serve", lambda x: noise(x, training=True), [tf.TensorSpec([None, 2])])
    archive.write_out(str(tmp_path / "saved"), verbose=False)
    with pytest.raises(ExportError, match=r"jitter.*random seed"):
        export(tmp_path / "saved", path)


def test_sequential_without_an_input_layer(path):
    model = keras.Sequential([layers.Dense(2)])
    assert export(model, path, normal(4, 3)).inputs[0].shape == ("batch", 3)


def test_token_ids_in_a_float_input_are_guessed(path):
    assert export(sequential((5,), layers.Embedding(30, 4)), path).warnings == ()


def test_tf_function_with_a_signature(path):
    scale, pair = tf.Variable(2.0), collections.namedtuple("pair", "low high")

    @tf.function(input_signature=[tf.TensorSpec([None, 3], name="points")], jit_compile=True)
    def bounds(x):
        return {"low": tf.reduce_min(x, 1) * scale, "high": pair(x, -x).high}

    report = export(bounds, path)
    assert (names(report.inputs), names(report.outputs)) == (["points"], ["high", "low"])


def test_tf_function_around_a_recurrent_model_still_works_afterward(path):
    model, x = (
        sequential((5, 3), layers.LSTM(2, return_sequences=True), layers.GRU(2)),
        normal(2, 5, 3),
    )
    function = tf.function(lambda x: model(x), autograph=False)
    export(function, path, x)
    assert "LSTM" in op_types(path)
    np.testing.assert_allclose(
        function.get_concrete_function(tf.TensorSpec([None, 5, 3]))(x), model(x), atol=1e-6
    )


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
@pytest.mark.parametrize("name", ["a.keras", "a.h5", "renamed.bin", "saved"])
def test_files(tmp_path, path, name):
    stack = (
        layers.Normalization(mean=[1, 2, 3], variance=[2, 2, 1]),
        layers.LSTM(20),
        layers.Dense(2, "gelu"),
    )
    model, file, x = sequential((None, 3), *stack), tmp_path / name, normal(3, 4, 3)
    if name == "saved":
        model(x)
        model.export(
            file, input_signature=[tf.TensorSpec([None, None, 3], name="x")], verbose=False
        )
    elif name == "renamed.bin":
        model.save(tmp_path / "a.keras")
        (tmp_path / "a.keras").rename(file)
    else:
        model.save(file)
    assert names(export(file, path).inputs) == ["x"]
    np.testing.assert_allclose(run(path, x)[0], model(x), atol=1e-5)


@pytest.mark.parametrize("opset", [13, 15, 17])
def test_older_opsets(path, opset):
    model = sequential(
        (6, 6, 2),
        layers.Resizing(4, 4, "bicubic"),
        layers.Dense(2, "gelu"),
        Apply(lambda x: ops.max(x, 1)),
    )
    assert (
        export(model, path, opset=opset).opset == onnx.load(path).opset_import[0].version == opset
    )


def test_op_that_needs_a_newer_opset(path):
    model = sequential((3,), Apply(ops.bitwise_not, name="flip"), dtype="int32")
    with pytest.raises(ExportError, match=r"'flip'.*needs opset 18"):
        export(model, path, opset=15)


@pytest.mark.parametrize("verify", [True, False])
def test_refusal_names_the_innermost_layer_and_leaves_the_old_file(path, verify):
    inner = sequential(
        (3, 3), layers.Dense(3), Apply(lambda x: ops.svd(x, compute_uv=False), name="spectrum")
    )
    path.write_bytes(b"old")
    with pytest.raises(ExportError, match=r"layer 'spectrum' \(Apply\): its op Svd") as caught:
        export(sequential((3, 3), inner, layers.Dense(1)), path, verify=verify)
    assert (caught.value.layer, caught.value.op) == ("spectrum", "Svd")
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_bfloat16_inside_a_model(path):
    model = sequential((4,), layers.Dense(8, dtype="mixed_bfloat16"), layers.Dense(2))
    with pytest.warns(ExportWarning, match="float32 for bfloat16"):
        assert export(model, path).verified


def test_external_data_is_chosen_past_the_limit(path, monkeypatch):
    model, x = dense(), normal(2, 40)
    assert export(model, path).external_data is None
    monkeypatch.setattr(weights, "_PROTOBUF_LIMIT", 5000)
    data = export(model, path).external_data
    assert (data.name, data.stat().st_size) == ("model.onnx.data", 40 * 40 * 4)
    np.testing.assert_allclose(run(path, x)[0], model(x), atol=1e-5)


def test_patches_end_with_the_call(path):
    def state():
        return [dict(vars(owner)) for owner in (tfonnx, keras.Operation, layers.LSTM, layers.RNN)]

    before = state()
    export(dense(), path)
    with pytest.raises(ExportError):
        export(sequential((3,), layers.Hashing(3), dtype="int32"), path)
    assert state() == before


def test_threads(tmp_path):
    models, x = [dense() for _ in range(3)], normal(2, 40)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        reports = list(pool.map(export, models, [tmp_path / f"{i}.onnx" for i in range(3)]))
    for model, report in zip(models, reports, strict=True):
        np.testing.assert_allclose(run(report.path, x)[0], model(x), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"opset": 7}, ValueError, "from 13 to 18, not 7"),
        ({"opset": "18"}, ValueError, "from 13 to 18"),
        ({"tolerance": float("nan")}, ValueError, "tolerance"),
        ({"sample_inputs": normal(40)}, ValueError, "add the batch axis"),
        ({"sample_inputs": normal(0, 40)}, ValueError, "empty"),
        ({"sample_inputs": {"y": normal(1, 40)}}, ValueError, r"keys \['y'\].*\['x'\]"),
        ({"sample_inputs": [normal(1, 40)] * 2}, ValueError, "2 entries"),
        ({"sample_inputs": np.full((1, 40), "a")}, ValueError, "takes float32"),
        ({"sample_inputs": iter([normal(1, 40)])}, TypeError, "inputs of one batch"),
        ({"input_signature": "1,40"}, TypeError, "expected tf.TensorSpecs"),
        ({"model": object()}, TypeError, "expected a Keras 3 model"),
        ({"model": "absent.keras"}, FileNotFoundError, "does not exist"),
        ({"path": "absent/model.onnx"}, FileNotFoundError, "no folder"),
        ({"path": "absent/"}, IsADirectoryError, "is a folder"),
        ({"path": "model.keras"}, ValueError, "name of a Keras"),
        ({"path": "saved_model.pb"}, ValueError, "name of a Keras"),
        ({"path": "."}, IsADirectoryError, "is a folder"),
    ],
)
def test_bad_arguments(tmp_path, monkeypatch, options, error, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        export(**{"model": dense(), "path": "model.onnx", **options})
    assert not list(tmp_path.iterdir())


def test_import_loads_no_framework():
    code = "import sys, trainrig.onnx_compat; print({'tensorflow', 'onnx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
