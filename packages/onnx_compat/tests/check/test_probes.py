"""Files that are right on ordinary inputs and wrong on others. The probes must find those."""

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from keras import layers, ops

from trainrig.onnx_compat import ExportWarning, VerificationError, export, verify
from trainrig.onnx_compat._convert.handlers import HANDLERS
from trainrig.onnx_compat._model.source import Source

from ..helpers import Apply, function, integers, normal, sequential


class Positions(layers.Layer):
    def build(self, _):
        self.table = self.add_weight(shape=(512, 3), initializer="random_normal")

    def call(self, x):
        return x + self.table[: ops.shape(x)[1]]


def assert_told_apart(path, exported, other, sample=None, match="differs|has shape"):
    export(exported, path, sample)
    with pytest.raises(VerificationError, match=match):
        verify(other, path, sample)


def change_rows(weight, rows):
    values = weight.numpy()
    values[rows] += 0.1
    weight.assign(values)


def length(x):
    return tf.shape(x)[1]


SPECIAL_CASES = {
    "large values": lambda x: tf.minimum(x, 25.0),
    "a far threshold": lambda x: tf.where(x > 5000, 0.0, x),
    "one exact value": lambda x: tf.where(tf.equal(x, -999.0), 0.0, x),
    "small values": lambda x: tf.where(tf.abs(x) < 1e-4, 1.0, x),
    "a length of one": lambda x: x * tf.cast(tf.minimum(length(x), 2), "float32") / 2,
    "a long sequence": lambda x: x[:, :700],
    "a branch on the length": lambda x: tf.cond(length(x) == 77, lambda: -x, lambda: x),
    "a branch on the batch": lambda x: tf.cond(tf.shape(x)[0] > 300, lambda: -x, lambda: x),
    "a branch on the values": lambda x: tf.cond(tf.reduce_mean(x) < -40, lambda: -x, lambda: x),
}


@pytest.mark.parametrize("where", ["model", "file"])
@pytest.mark.parametrize("case", SPECIAL_CASES)
def test_special_case_that_only_one_side_has(path, case, where):
    special, plain = (function(body, [None, None]) for body in (SPECIAL_CASES[case], tf.identity))
    assert_told_apart(path, *((plain, special) if where == "model" else (special, plain)))


def test_sample_without_negative_values(path):
    plain, rectified = sequential((4,), layers.Identity()), sequential((4,), layers.ReLU())
    assert_told_apart(path, plain, rectified, np.abs(normal(3, 4)))


@pytest.mark.parametrize("batch_size", [None, 4])
def test_every_sample_is_run(path, batch_size):
    samples = normal(5003, 2)
    samples[-1] = 123.0, 456.0
    plain = function(tf.identity, [batch_size, 2])
    special = function(lambda x: x * tf.abs(tf.sign(x[:, :1] - x[:, 1:] + 333)), [batch_size, 2])
    if batch_size:
        samples = samples[-21:]
    report = export(plain, path, samples)
    assert f"all {len(samples)} rows of the samples" in report.covered
    with pytest.raises(VerificationError, match="differs in 2 of"):
        verify(special, path, samples)


def test_samples_whose_nan_hides_everything(path):
    samples = normal(4, 8)
    samples[:, 3] = np.nan
    with pytest.warns(ExportWarning, match="4 of 4 rows of the samples"):
        assert_told_apart(path, *(sequential((8,), layers.Dense(3)) for _ in range(2)), samples)


@pytest.mark.parametrize("rows", [0, 12345, 29999, slice(2, None)])
def test_every_row_of_a_vocabulary_beside_a_small_table(path, rows):
    tokens, segments = (keras.Input((8,), dtype="int32") for _ in range(2))
    words = layers.Embedding(30000, 4)
    model = keras.Model([tokens, segments], words(tokens) + layers.Embedding(2, 4)(segments))
    export(model, path)
    change_rows(words.embeddings, rows)
    with pytest.raises(VerificationError) as caught:
        verify(model, path)
    assert caught.value.layer == words.name


def test_table_that_the_file_holds_in_another_form_is_read_whole(path):
    table = normal(20000, 2)
    doubled = 2 * table
    doubled[777] = 0
    exported = function(lambda ids: tf.gather(doubled, ids) / 2, [None, 3], dtype="int32")
    model = function(lambda ids: tf.gather(table, ids), [None, 3], dtype="int32")
    assert_told_apart(path, exported, model)


def test_every_word_of_a_lookup(path):
    words = [f"w{number}" for number in range(3000)]
    swapped = [*words[:-2], words[-1], words[-2]]
    lookups = (layers.StringLookup(vocabulary=each) for each in (words, swapped))
    assert_told_apart(path, *(sequential((2,), each, dtype="string") for each in lookups))


@pytest.mark.parametrize("rows", [511, slice(16, None)])
def test_table_of_positions_is_read_to_its_end(path, rows):
    model = sequential((None, 3), positions := Positions())
    assert max(shapes[0][1] for shapes in export(model, path).checked_shapes) == 512
    change_rows(positions.table, rows)
    with pytest.raises(VerificationError):
        verify(model, path)


def test_weight_behind_a_unit_that_no_probe_switches_on(path):
    model = sequential((6,), hidden := layers.Dense(16, "relu"), last := layers.Dense(4))
    hidden.bias.assign(np.eye(16)[5] * -1e4)
    export(model, path)
    change_rows(last.kernel, 5)
    with pytest.raises(VerificationError, match=r"in 4 of its 64 values, first at \[5, 0\]") as got:
        verify(model, path)
    assert got.value.layer == last.name
    with pytest.warns(ExportWarning, match="within the tolerance, but its copy"):
        verify(model, path, tolerance=1e-3)


def test_scaled_channel_is_damage_where_the_model_has_no_factor_to_merge(path):
    hidden = layers.Dense(12, "relu", bias_initializer=keras.initializers.Constant(-1e4))
    model = sequential((8,), layers.Dense(8), hidden)
    with pytest.warns(ExportWarning, match="do not depend on the inputs"):
        export(model, path)
    hidden.kernel.assign(hidden.kernel * np.float32([1.1] + [1] * 11))
    with pytest.raises(VerificationError, match="differs from the model's in 8 of its 96 values"):
        verify(model, path)


def test_numbers_beside_a_failed_cholesky_are_not_compared(path, monkeypatch):
    run_here, rng = Source.run_here, np.random.default_rng(0)

    def with_other_memory(source, arrays):
        (factors,) = run_here(source, arrays)
        failed = np.isnan(factors[:, :1, :1])
        return [factors + np.float32(failed * np.triu(rng.random(factors.shape), 1))]

    monkeypatch.setattr(Source, "run_here", with_other_memory)
    roots = normal(4, 3, 3)
    samples = roots @ roots.swapaxes(1, 2) + np.eye(3, dtype="float32")
    report = export(function(tf.linalg.cholesky, [None, 3, 3]), path, samples)
    assert "inputs on which a Cholesky factorization fails" in report.not_covered


def test_report_counts_rows(path):
    report = export(function(tf.abs, [7, 2]), path)
    batches = len(report.checked_shapes)
    assert f"verified on {7 * batches} rows in {batches} batches" in str(report)


def test_weights_that_an_exporter_merged_are_no_damage(path):
    kernel, factors = normal(8, 8), np.float32([1, 1, 1, 1, 1, 1, 2, 0])
    export(function(lambda x: x @ (kernel * factors), [None, 8]), path)
    assert verify(function(lambda x: (x @ kernel) * factors, [None, 8]), path).verified


def test_each_output_has_its_own_scale(path):
    x = keras.Input((6,))
    small = layers.Dense(2, kernel_initializer=keras.initializers.RandomNormal(stddev=1e-8))
    model = keras.Model(x, [layers.Dense(2)(x), small(x)])
    export(model, path)
    small.kernel.assign(1.01 * small.kernel)
    with pytest.raises(VerificationError, match=f"output '{small.name}' differs"):
        verify(model, path)


def test_each_output_has_its_own_precision(path):
    def model(factor):
        return function(lambda x: [x * factor, tf.cast(tf.cast(x, "half"), "float32")], [None, 6])

    assert_told_apart(path, model(3.0), model(3.003))


def test_output_that_is_rounding_noise_is_not_judged_at_that_scale(path, monkeypatch):
    monkeypatch.setitem(HANDLERS, "Sin", lambda b, op: b.op("Sin", op.inputs[0]) * (1 + 2**-23))
    model = sequential((64,), Apply(lambda x: ops.sin(x) ** 2 + ops.cos(x) ** 2 - 1))
    with pytest.warns(ExportWarning, match="do not depend on the inputs"):
        assert len(export(model, path).warnings) == 1


def test_rows_that_interact_are_no_fault(path):
    for body in (lambda x: x - tf.reduce_mean(x, 0), lambda x: tf.cumsum(x, reverse=True)):
        assert export(function(body, [None, 3]), path).warnings == ()


def test_file_that_swallows_nan(path):
    export(function(lambda x: tf.where(x < 1e30, x, 0.0), [None, 3]), path)
    with pytest.warns(ExportWarning, match="wrong in a rare case: for inputs with NaN"):
        report = verify(function(tf.identity, [None, 3]), path)
    assert "inputs with NaN, on which the file differs" in report.not_covered


def test_nan_is_an_ordinary_input_for_a_model_that_tests_for_it(path):
    cleaning = function(lambda x: tf.where(tf.math.is_nan(x), 0.0, x), [None, 3])
    assert_told_apart(path, function(tf.identity, [None, 3]), cleaning)


def test_integers_that_overflow(path):
    def total(dtype):
        return function(
            lambda x: tf.cast(tf.cast(x, dtype) * 7 // 7, "int32"), [None], dtype="int32"
        )

    export(total("int64"), path)
    with pytest.warns(ExportWarning, match="huge integers"):
        verify(total("int32"), path)


def test_input_that_ends_a_loop_gets_no_extreme_values(path):
    def halvings(x):
        return tf.while_loop(lambda y, n: y != 1, lambda y, n: (y // 2, n + 1), (x, 0))[1]

    report = export(function(halvings, [], dtype="int32"), path, np.int32(40))
    assert "extreme values of 'x0', as it decides a size or a loop" in report.not_covered


def test_report_says_what_was_covered(path):
    model = sequential((None,), layers.Embedding(50, 4, name="words"), dtype="int32")
    report = export(model, path, integers(0, 50, 7, 9))
    for axis in (0, 1):
        sizes = {shapes[0][axis] for shapes in report.checked_shapes}
        assert {0, 1} < sizes and max(sizes) > 100
    assert "all 50 rows of the table in layer 'words' (Embedding)" in report.covered
    assert (report.not_covered, report.warnings) == ((), ())
    assert all(text in str(report) for text in report.covered)
    assert export(model, path).not_covered == ("real inputs, as no samples were given",)


@pytest.mark.parametrize("in_loop", [False, True])
def test_side_of_a_branch_that_no_input_took_is_named(path, in_loop):
    def branch(x):
        return tf.cond(tf.abs(x[0, 0] * x[0, 1] - 777.7) < 1e-3, lambda: -x, lambda: tf.sin(x))

    def body(x):
        return ops.fori_loop(0, 2, lambda _, y: y + 0 * branch(y), x) if in_loop else branch(x)

    with pytest.warns(ExportWarning, match="the then side of a branch"):
        export(function(body, [None, 2]), path)
    report = export(function(body, [None, 2]), path, np.float32([[777.7, 1]]))
    assert "both sides of every branch (1)" in report.covered


@pytest.mark.slow
def test_file_that_aborts_on_an_empty_batch(path):
    model = sequential((None, 3), layers.LSTM(4))
    export(model, path)
    proto = onnx.load(path)
    for node in proto.graph.node:
        if node.op_type == "Pad":  # Take out the row that an empty batch gets.
            node.op_type = "Identity"
            del node.input[1:]
    onnx.save(proto, path)
    with pytest.warns(ExportWarning, match=r"empty batch.*ends the whole process \(SIG"):
        assert verify(model, path).verified


def test_file_that_never_finishes(path, monkeypatch):
    model = function(lambda x: ops.fori_loop(0, 37, lambda _, y: tf.sin(y), x), [2])
    export(model, path)
    proto = onnx.load(path)
    loop = next(node for node in proto.graph.node if node.op_type == "Loop")
    forever = onnx.numpy_helper.from_array(np.array(True), "forever")
    proto.graph.initializer.append(forever)
    loop.input[0] = ""
    body = loop.attribute[0].g
    body.node.append(onnx.helper.make_node("Identity", ["forever"], ["goes_on"]))
    body.output[0].name = "goes_on"
    onnx.save(proto, path)
    monkeypatch.setattr("trainrig.onnx_compat._check.probing.probes.CPU_SECONDS", 0.3)
    with pytest.raises(VerificationError, match="does not finish"):
        verify(model, path)
