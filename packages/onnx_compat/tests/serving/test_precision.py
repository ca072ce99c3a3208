"""float16, int8 and int4 files, judged against the model."""

import json
import logging
from contextlib import nullcontext

import keras
import numpy as np
import onnx
import pytest
from keras import layers, ops
from onnxruntime.quantization import quantize_dynamic

from trainrig.onnx_compat import ExportWarning, VerificationError, export, verify
from trainrig.onnx_compat._check.reduced import streams
from trainrig.onnx_compat._check.reduced.agreement import BARS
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
    [("float16", "Cast", 0.51), ("int8", "MatMulInteger", 0.28), ("int4", "MatMulNBits", 0.18)],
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
    # The rest of so small a file is mostly names, whose length depends on the models built before.
    stored = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    assert sum(array.nbytes for array in stored) < size * 4 * model.count_params()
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


@pytest.mark.parametrize(("precision", "opset"), [("int8", 13), ("int8", 18), ("int4", 18)])
def test_extreme_row_leaves_the_others_of_its_batch_alone(path, precision, opset):
    model = perceptron()
    report = export(model, path, X, precision=precision, opset=opset)
    assert f"in {precision}, the other rows of a batch that has a row of NaN" in report.covered
    (usual,) = run(path, X)
    for value in (9999, -1e30, np.inf, np.nan):
        spoiled = X.copy()
        spoiled[-1, 0] = value
        (actual,) = run(path, spoiled)
        np.testing.assert_array_equal(actual[:-1], usual[:-1])
    if precision == "int8":
        assert np.isnan(actual[-1]).all()


def test_lstm_that_an_extreme_value_can_reach_computes_in_float(path):
    frames, tokens = keras.Input((3, 128)), keras.Input((3,), dtype="int32")
    words = layers.Embedding(10, 128)(tokens)
    model = keras.Model([frames, tokens], layers.LSTM(128)(frames) + layers.LSTM(128)(words))
    x, ids = normal(20, 3, 128), integers(0, 10, 20, 3)
    export(model, path, [x, ids], precision="int8")
    assert {"LSTM", "DynamicQuantizeLSTM"} <= set(op_types(path))
    assert path.stat().st_size < 0.35 * 4 * model.count_params()
    x[0, 0, 0] = 9999
    assert cosine(run(path, x, ids)[0][1:], model([x, ids])[1:]) > 0.999


def test_small_column_beside_a_large_one(path):
    model = sequential((2,), layers.Dense(2, kernel_initializer="identity"))
    with pytest.warns(ExportWarning, match="not in int8.* in column 1 of axis 1"):
        export(model, path, normal(200, 2) * np.float32([1000, 1]), precision="int8")


@pytest.mark.parametrize("precision", ["float16", "int8", "int4"])
def test_weights_that_no_sample_reaches_are_compared(path, precision):
    words, head = layers.Embedding(2000, 64, name="words"), layers.Dense(40, name="head")
    model = sequential((6,), words, layers.GlobalAveragePooling1D(), head, dtype="int32")
    ids = integers(0, 100, 32, 6)
    report = export(model, path, ids, precision=precision)
    assert f"in {precision}, 2 of 2 weight matrices, to within rounding" in report.covered

    changes = [
        (words.embeddings, np.s_[1234], 1.05, "words"),
        (words.embeddings, np.s_[100:], -1, "words"),
        (head.kernel, np.s_[:2, 7], -1, "head"),
    ]
    for weight, place, factor, name in changes:
        before, after = weight.numpy(), weight.numpy()
        after[place] *= factor
        weight.assign(after)
        with pytest.raises(VerificationError) as caught:
            verify(model, path, ids, min_cosine=0.5)
        assert caught.value.layer == name
        weight.assign(before)


@pytest.mark.parametrize("precision", ["float16", "int8", "int4"])
def test_file_from_before_a_bias_changed_is_refused(path, precision):
    model, saved = sequential((64,), layers.Dense(64), layers.Dense(1)), path.with_name("m.keras")
    export(model, path, X, precision=precision, min_cosine=0.9)
    model.save(saved)
    assert verify(saved, path, X, min_cosine=0.9).verified
    model.layers[-1].bias.assign([0.01])
    with pytest.raises(VerificationError, match=r"from other weights .* export it again"):
        verify(model, path, X, min_cosine=0.9)


def test_stale_file_of_another_tool_is_refused_however_far_its_kernels_moved(path):
    model, other = perceptron(), path.with_name("other.onnx")
    export(model, path)
    quantize_dynamic(path, other)
    kernel = model.layers[1].kernel
    before = kernel.numpy()
    for share in (0.01, 0.03, 0.1):
        kernel.assign(before + share * before.std() * normal(*before.shape))
        with pytest.raises(VerificationError, match="its copy of a weight differs") as caught:
            verify(model, other, X, precision="int8", min_cosine=0.9)
        assert caught.value.layer == model.layers[1].name


def test_regressor_whose_outputs_all_tie(path):
    steps = layers.Dense(24)
    model = sequential((64,), steps)
    steps.kernel.assign(normal(64, 1) + 0.002 * normal(64, 24))
    with pytest.warns(ExportWarning, match="if it has no classes, pass min_cosine"):
        export(model, path, X, precision="int8")
    report = export(model, path, X, precision="int8", min_cosine=0.99)
    assert (report.precision, report.float_layers) == ("int8", ())


def test_samples_that_were_scaled_for_a_model_that_scales_them_itself(path):
    stack = layers.Rescaling(1 / 255), layers.Conv2D(8, 3), layers.GlobalAveragePooling2D()
    images = np.random.default_rng(0).uniform(0, 1, (32, 6, 6, 3)).astype("float32")
    with pytest.warns(ExportWarning, match="no sample is over 1, so the file clips real images"):
        export(sequential((6, 6, 3), *stack), path, images, precision="int8", min_cosine=0.9)


def test_model_that_keras_has_quantized(path):
    model = perceptron()
    model.quantize("int8")
    report = export(model, path, X, precision="int8")
    assert (report.precision, report.warnings) == ("int8", ())
    assert report.cosine > 0.9999

    model = perceptron()
    model.quantize("int4")
    with pytest.warns(ExportWarning, match=r"int4 in Keras.* in float32, at [5-8]\.\d times"):
        export(model, path)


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
    assert ("Sum" in op_types(path)) == (precision != "float16")
    assert cosine(run(path, ids[:3, :7])[0], model(ids[:3, :7])) > BARS[precision].cosine


@pytest.mark.slow
@pytest.mark.parametrize(("samples", "kind"), [(True, "QuantizeLinear"), (False, "ConvInteger")])
def test_convolutions_are_calibrated_on_real_samples_only(path, samples, kind):
    convs = [layers.Conv2D(16, 3, activation="relu", bias_initializer="ones") for _ in range(2)]
    model = sequential(
        (12, 12, 3), *convs, layers.MaxPooling2D(), layers.Flatten(), layers.Dense(5)
    )
    images = normal(40, 12, 12, 3)
    with nullcontext() if samples else pytest.warns(ExportWarning, match="even constant"):
        report = export(model, path, images if samples else None, precision="int8")
    assert kind in op_types(path)
    assert any("calibrated" in line for line in report.not_covered) == samples
    images[0, 0, 0] = 9999
    assert cosine(run(path, images)[0][1:], model(images)[1:]) > 0.999


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float16", "int8"])
def test_state_and_loops(path, precision, monkeypatch):
    stack = layers.LSTM(16, stateful=True, return_sequences=True), layers.SimpleRNN(4, "gelu")
    model = keras.Sequential(
        [keras.Input(batch_shape=(2, 10, 8)), layers.MaxPooling1D(), *stack, layers.Dense(3)]
    )
    monkeypatch.setattr(streams, "_STEPS", 40)
    report = export(model, path, normal(2, 10, 8), precision=precision)
    assert (report.precision, report.float_layers) == (precision, ())
    assert f"in {precision}, 8 chunks in a row (40 steps)" in "".join(report.covered)


@pytest.mark.slow
def test_error_that_builds_up_in_a_state(path):
    lstm = layers.LSTM(32, stateful=True, return_sequences=True, name="memory")
    model = keras.Sequential([keras.Input(batch_shape=(1, None, 4)), lstm, layers.Dense(3)])
    kernel, recurrent, bias = lstm.get_weights()
    bias[32:64] = 6  # It forgets next to nothing.
    lstm.set_weights([kernel, recurrent, bias])
    report = export(model, path, normal(1, 8, 4), precision="int8")
    assert report.float_layers == ("memory",)
    assert "in int8, error that builds up in the state over more than 1024 steps" in (
        report.not_covered
    )


def test_second_export_with_external_data_in_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = perceptron()
    export(model, "m.onnx", external_data=True)
    export(model, "m.onnx", X, precision="int8", external_data=True)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    assert cosine(run("m.onnx", X)[0], model(X)) > 0.999


def test_convolution_that_was_merged_with_its_normalization_keeps_its_name(path):
    conv = layers.Conv2D(4, 3, use_bias=False, name="stem")
    model = sequential((6, 6, 3), conv, layers.BatchNormalization(), layers.ReLU())
    with pytest.warns(ExportWarning, match="not in float16"):
        report = export(model, path, 1e6 * normal(4, 6, 6, 3), precision="float16")
    assert "Mul" not in op_types(path)
    assert report.float_layers == ("stem",)


def test_file_that_another_tool_quantized(path):
    model, other = perceptron(), path.with_name("other.onnx")
    export(model, path)
    quantize_dynamic(path, other)
    with pytest.raises(VerificationError):
        verify(model, other, X)
    with pytest.warns(ExportWarning, match="a row 10000 times as large, which spoils their other"):
        report = verify(model, other, X, precision="int8")
    assert report.cosine > 0.995
    assert "in int8, 3 of 3 weight matrices, to within rounding" in report.covered


def test_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    perceptron().save("m.keras")
    assert main(["export", "m.keras", "m.onnx", "--precision", "int8", "--no-verify", "-q"]) == 0
    assert "int8    not judged" in capsys.readouterr().out
    assert main(["verify", "m.keras", "m.onnx", "--json", "-q"]) == 0
    fields = json.loads(capsys.readouterr().out)
    assert fields["precision"] == "int8" and fields["cosine"] > 0.995
    assert fields["warnings"][0].endswith("even constant; pass --inputs")
    assert onnx.load("m.onnx").graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT


@pytest.mark.parametrize(
    "options", [{"precision": "int2"}, {"min_cosine": 0.9}, {"precision": "int8", "min_cosine": 2}]
)
def test_bad_arguments(path, options):
    with pytest.raises(ValueError, match="precision"):
        export(perceptron(), path, **options)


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


def with_missing_values(rows):
    samples = X.copy()
    samples[:rows, 3] = np.nan
    return samples


def linear():
    return sequential((64,), layers.Dense(64), layers.Dense(3))


@pytest.mark.parametrize("precision", ["float16", "int8"])
def test_samples_without_a_finite_result_cannot_judge_a_file(path, precision):
    model, samples = linear(), with_missing_values(len(X))
    with pytest.raises(ValueError, match="only NaN or infinity"):
        export(model, path, samples, precision=precision)
    assert not path.exists()
    export(model, path, X, precision=precision)
    with pytest.raises(ValueError, match="only NaN or infinity"):
        verify(model, path, samples)


@pytest.mark.parametrize("precision", [None, "int8"])
@pytest.mark.parametrize("rows", [7, 200])
def test_rows_without_a_finite_result_are_not_called_covered(path, precision, rows):
    gap = f"{rows} of 300 rows of the samples"
    with pytest.warns(ExportWarning, match=gap) if rows > 150 else nullcontext():
        report = export(linear(), path, with_missing_values(rows), precision=precision)
    assert any(gap in line for line in report.not_covered)
    assert not any("rows of the samples" in line for line in report.covered)


@pytest.mark.parametrize("samples", [np.zeros_like(X), X[:1], with_missing_values(len(X))])
def test_samples_with_one_result_give_a_warning(path, samples):
    hide_nan = Apply(lambda x: ops.where(ops.isnan(x), 0.0, x))
    model = sequential((64,), layers.Dense(64), hide_nan, layers.Dense(3, bias_initializer="ones"))
    with pytest.warns(ExportWarning) as caught:
        export(model, path, samples, precision="int8")
    assert any("the same result" in str(warning.message) for warning in caught)
