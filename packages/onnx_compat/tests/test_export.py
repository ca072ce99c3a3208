"""What `export` takes, what it keeps, and how it fails."""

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

from .helpers import Apply, normal, op_types, run, sequential


def dense():
    return sequential((40,), layers.Dense(40, "gelu"), layers.Dense(3, name="scores"))


def test_report_describes_the_file(path):
    model, x = dense(), normal(7, 40)
    report = export(model, path, x)
    assert (report.path, report.opset, report.verified, report.warnings) == (path, 18, True, ())
    assert report.inputs == (("x", "float32", ("batch", 40)),)
    assert report.outputs == (("scores", "float32", ("batch", 3)),)
    assert {shapes[0][0] for shapes in report.checked_shapes} >= {0, 1, 5, 7}
    assert np.abs(run(path, x)[0] - model(x)).max() <= report.max_error < 1e-5
    assert [file.name for file in path.parent.iterdir()] == [path.name]


def test_half_precision_leaves_the_root_logger_alone(path, caplog):
    export(sequential((4,), layers.Dense(2, bias_initializer="ones", dtype="mixed_float16")), path)
    assert "root" not in {record.name for record in caplog.records}


def test_token_ids_in_a_float_input_are_guessed(path):
    assert export(sequential((5,), layers.Embedding(30, 4)), path).warnings == ()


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
        ({"opset": 7}, ValueError, "from 13 to 23, not 7"),
        ({"opset": "18"}, ValueError, "from 13 to 23"),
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
