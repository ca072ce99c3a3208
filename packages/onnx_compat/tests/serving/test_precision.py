"""float16, int8 and int4 files, judged against the model."""

import json
import logging

import keras
import numpy as np
import onnx
import pytest
from keras import layers, ops
from onnxruntime.quantization import quantize_dynamic

from trainrig.onnx_compat import ExportWarning, VerificationError, export, verify
from trainrig.onnx_compat._check.agreement import BARS, Agreement
from trainrig.onnx_compat._cli import main
from trainrig.onnx_compat._quantize.search import choices

from ..helpers import Apply, integers, normal, op_types, run, sequential

X = normal(300, 64)


def perceptron():
    return sequential((64,), layers.Dense(256, "relu"), layers.Dense(64, "relu"), layers.Dense(8))


def cosine(first, second):
    first, second = np.ravel(first).astype(float), np.ravel(second).astype(float)
    return first @ second / np.linalg.norm(first) / np.linalg.norm(second)


@pytest.mark.parametrize(
    ("precision", "kind", "size"),
    [("float16", "Cast", 0.53), ("int8", "MatMulInteger", 0.31), ("int4", "MatMulNBits", 0.2)],
)
def test_report_gives_what_an_independent_run_finds(path, precision, kind, size):
    model, handlers = perceptron(), list(logging.root.handlers)
    report = export(model, path, X[:64], precision=precision)
    expected, (actual,) = model(X[:64]).numpy(), run(path, X[:64])
    assert actual.dtype == np.float32
    assert report.cosine == pytest.approx(cosine(expected, actual), abs=1e-6)
    assert report.top1_agreement == (expected.argmax(1) == actual.argmax(1)).mean()
    assert (report.precision, report.verified, report.float_layers) == (precision, True, ())
    assert f"cosine {report.cosine:.5f}, top-1 agreement" in str(report)
    assert kind in op_types(path)
    assert path.stat().st_size < size * 4 * model.count_params()
    assert [file.name for file in path.parent.iterdir()] == [path.name]
    assert logging.root.handlers == handlers

    assert verify(model, path, X).precision == precision
    with pytest.raises(VerificationError, match="has a cosine of"):
        verify(perceptron(), path, X)


def test_layer_that_loses_too_much_stays_in_float(path):
    # One huge feature leaves no levels for the others, though the layer after it ignores it.
    spike = Apply(lambda x: ops.concatenate([x, 1e4 + x[:, :1]], axis=1))
    fragile = layers.Dense(32, name="fragile")
    model = sequential((64,), layers.Dense(64), layers.Dense(31), spike, fragile, layers.Dense(8))
    fragile.kernel.assign(fragile.kernel * (np.arange(32) < 31)[:, None].astype("float32"))
    report = export(model, path, X, precision="int8")
    assert report.float_layers == ("fragile",)
    assert "float   fragile" in str(report)
    assert op_types(path).count("MatMulInteger") == 3
    assert cosine(run(path, X)[0], model(X)) > 0.995


def test_one_large_row_does_not_cost_an_embedding_its_precision(path):
    model = sequential((6,), words := layers.Embedding(500, 64), dtype="int32")
    table, ids = words.embeddings.numpy(), integers(1, 500, 9, 6)
    table[0] = 100
    words.embeddings.assign(table)
    assert export(model, path, ids, precision="int8").cosine > 0.9999
    assert path.stat().st_size < 0.3 * table.nbytes


def test_values_that_overflow_float16_stay_in_float(path):
    large = layers.Dense(16, kernel_initializer=keras.initializers.RandomNormal(0, 1e4), name="big")
    model = sequential((64,), layers.Dense(64), large, layers.Rescaling(1e-5), layers.Dense(4))
    assert export(model, path, X, precision="float16").float_layers == ("big",)


def test_file_that_no_choice_of_layers_saves(path):
    with pytest.warns(ExportWarning, match="not in int4, as every layer loses too much"):
        report = export(perceptron(), path, X, precision="int4", min_cosine=0.999999)
    assert (report.precision, len(report.float_layers)) == (None, 3)
    assert report.max_error < 1e-5
    with pytest.warns(ExportWarning, match="no layer has weights that int8 can take"):
        export(sequential((4, 8), layers.GRU(8)), path, precision="int8")


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float16", "int8", "int4"])
def test_attention_of_opset_23_survives(path, precision):
    tokens = keras.Input((None,), dtype="int32")
    x = layers.LayerNormalization()(layers.Embedding(200, 64, mask_zero=True)(tokens))
    x = layers.LayerNormalization()(layers.Add()([x, layers.MultiHeadAttention(2, 32)(x, x)]))
    model, ids = keras.Model(tokens, x), integers(0, 200, 16, 12)
    report = export(model, path, ids, opset=23, precision=precision, external_data=True)
    assert (report.opset, report.float_layers) == (23, ())
    assert op_types(path).count("Attention") == 1
    assert cosine(run(path, ids[:3, :7])[0], model(ids[:3, :7])) > BARS[precision].cosine


@pytest.mark.slow
@pytest.mark.parametrize(("samples", "kind"), [(True, "QuantizeLinear"), (False, "ConvInteger")])
def test_convolutions_are_calibrated_on_real_samples_only(path, samples, kind):
    convs = [layers.Conv2D(16, 3, activation="relu", bias_initializer="ones") for _ in range(2)]
    model = sequential(
        (12, 12, 3), *convs, layers.MaxPooling2D(), layers.Flatten(), layers.Dense(5)
    )
    images = normal(40, 12, 12, 3)
    export(model, path, images if samples else None, precision="int8")
    assert kind in op_types(path)
    assert cosine(run(path, images)[0], model(images)) > 0.99


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float16", "int8"])
def test_state_and_loops(path, precision):
    stack = layers.LSTM(16, stateful=True, return_sequences=True), layers.SimpleRNN(4, "gelu")
    model = keras.Sequential([keras.Input(batch_shape=(2, 5, 8)), *stack, layers.Dense(3)])
    report = export(model, path, precision=precision)
    assert report.precision == precision
    assert "4 chunks in a row, with the state carried over" in report.covered


def test_file_that_another_tool_quantized(path):
    model, other = perceptron(), path.with_name("other.onnx")
    export(model, path)
    quantize_dynamic(path, other)
    with pytest.raises(VerificationError):
        verify(model, other, X)
    assert verify(model, other, X, precision="int8").cosine > 0.995


def test_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    perceptron().save("m.keras")
    assert main(["export", "m.keras", "m.onnx", "--precision", "int8", "--no-verify", "-q"]) == 0
    assert "int8    not judged" in capsys.readouterr().out
    assert main(["verify", "m.keras", "m.onnx", "--json", "-q"]) == 0
    fields = json.loads(capsys.readouterr().out)
    assert fields["precision"] == "int8" and fields["cosine"] > 0.995
    assert onnx.load("m.onnx").graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT


@pytest.mark.parametrize(
    "options", [{"precision": "int2"}, {"min_cosine": 0.9}, {"precision": "int8", "min_cosine": 2}]
)
def test_bad_arguments(path, options):
    with pytest.raises(ValueError, match="precision"):
        export(perceptron(), path, **options)


@pytest.mark.parametrize(
    ("expected", "actual", "problem"),
    [
        (X, 1.5 * X, "times as large"),
        (X[0] + 1000, X[1] + 1000, "once its mean is taken out"),
        (X, np.where(X > 3, np.nan, X), "NaN or infinity"),
        (X.argmax(1), X.argmin(1), "differs in 100.0%"),
    ],
    ids=["scale", "offset", "nan", "labels"],
)
def test_what_a_cosine_alone_would_let_through(expected, actual, problem):
    agreement = Agreement(["y"])
    agreement.add([expected], [actual])
    loss, text = agreement.worst(BARS["int8"])
    assert loss > 1 and problem in text


@pytest.mark.parametrize("seed", range(20))
def test_search_finds_a_few_bad_layers_in_few_trials(seed):
    rng = np.random.default_rng(seed)
    losses = dict(enumerate(rng.uniform(0, 0.005, 100)))
    bad = set(rng.choice(100, 3).tolist())
    losses.update(dict.fromkeys(bad, 2.0))
    trials = []

    def loss_of(group):
        trials.append(group)
        return sum(losses[layer] for layer in group)

    chosen = next(group for group in choices(list(losses), loss_of) if loss_of(group) <= 1)
    assert set(losses) - set(chosen) == bad
    assert len(trials) < 50
