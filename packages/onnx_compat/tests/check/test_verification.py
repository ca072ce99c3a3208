"""Faults are planted in handlers, optimizer passes and files; verification must find them."""

import numpy as np
import onnx
import pytest
import tensorflow as tf
from keras import layers, ops

from trainrig.onnx_compat import ExportWarning, VerificationError, export, verify
from trainrig.onnx_compat._convert.handlers import HANDLERS
from trainrig.onnx_compat._convert.tf2onnx_private import optimizers

from ..helpers import Apply, normal, run, sequential


@pytest.fixture
def model():
    stack = layers.Conv2D(4, 3), layers.BatchNormalization(), Apply(ops.sin, name="wave")
    return sequential(
        (6, 6, 2), *stack, layers.Conv2D(32, 3, name="mix"), layers.Activation("tanh")
    )


def edit(path, change):
    proto = onnx.load(path)
    change(proto.graph)
    onnx.save(proto, path)


@pytest.mark.parametrize("external_data", [False, True])
def test_wrong_handler_is_traced_to_its_layer(model, path, monkeypatch, external_data):
    monkeypatch.setitem(HANDLERS, "Sin", lambda b, op: b.op("Sin", op.inputs[0]) * 1.01)
    path.write_bytes(b"old")
    with pytest.raises(VerificationError, match=r"first to diverge is layer 'wave'") as caught:
        export(model, path, external_data=external_data)
    assert caught.value.layer == "wave"
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]
    assert not export(model, path, verify=False).verified
    assert export(model, path, tolerance=0.05).max_error > 1e-3


@pytest.mark.parametrize("axis", [0, 1])
def test_size_baked_into_the_graph_is_found(path, monkeypatch, axis):
    def baked(b, op):
        return b.op("Sin", op.inputs[0]) * (b.lift(op.inputs[0].size(axis), np.float32) / 3)

    monkeypatch.setitem(HANDLERS, "Sin", baked)
    with pytest.raises(VerificationError, match="differs in"):
        export(sequential((None, 2), Apply(ops.sin)), path, normal(3, 3, 2))


def test_sample_of_zeros_does_not_hide_a_fault(model, path, monkeypatch):
    monkeypatch.setitem(HANDLERS, "Sin", lambda b, op: op.inputs[0] * 2)
    with pytest.raises(VerificationError):
        export(model, path, np.zeros((1, 6, 6, 2)))


@pytest.mark.parametrize(
    ("shape", "dtype", "first"),
    [
        ((6,), "int32", lambda masks: layers.Embedding(900, 2, mask_zero=masks)),
        ((6,), "float32", lambda masks: layers.Embedding(900, 2, mask_zero=masks)),
        ((6, 2), "float32", lambda masks: layers.Masking(-1.0) if masks else layers.Identity()),
    ],
)
def test_file_that_ignores_the_mask_is_found(path, shape, dtype, first):
    plain, masked = (
        sequential(shape, first(masks), layers.GlobalAveragePooling1D(), dtype=dtype)
        for masks in (False, True)
    )
    masked.set_weights(plain.get_weights())
    export(plain, path)
    with pytest.raises(VerificationError, match="differs in"):
        verify(masked, path)


def test_ids_in_a_float_input_reach_the_whole_table(path):
    model = sequential((6,), embedding := layers.Embedding(100, 2))
    export(model, path)
    embedding.embeddings.assign(embedding.embeddings + (np.arange(100) // 50)[:, None] * 1.0)
    with pytest.raises(VerificationError, match="differs in"):
        verify(model, path)


def test_model_that_scales_pixels_is_checked_on_pixels(path):
    export(sequential((4, 4, 3), layers.Rescaling(1 / 255), layers.ReLU(0.5)), path)
    with pytest.raises(VerificationError, match="differs in"):
        verify(sequential((4, 4, 3), layers.Rescaling(1 / 255), layers.ReLU()), path)


def test_small_outputs_are_compared_at_their_own_scale(path, monkeypatch):
    monkeypatch.setitem(HANDLERS, "Sin", lambda b, op: b.op("Sin", op.inputs[0]) * 1.1)
    with pytest.raises(VerificationError):
        export(sequential((9,), Apply(lambda x: ops.sin(x) * 1e-4)), path)


@pytest.mark.parametrize("crash", [False, True])
def test_faulty_optimizer_pass_is_left_out(model, path, monkeypatch, crash):
    class Faulty(optimizers()["global_pool_optimizer"]):
        def _optimize(self, graph):
            for node in graph.get_nodes():
                if node.type == "Sin":
                    node.type, self.graph_been_opt = "Cos", True
            if crash:
                raise KeyError("planted")

    monkeypatch.setitem(optimizers(), "global_pool_optimizer", Faulty)
    with pytest.warns(ExportWarning, match="without tf2onnx's global_pool_optimizer"):
        assert export(model, path).skipped_optimizers == ("global_pool_optimizer",)
    x = normal(2, 6, 6, 2)
    np.testing.assert_allclose(run(path, x)[0], model(x), atol=1e-5)


def test_outputs_that_ignore_the_inputs_give_a_warning(path):
    with pytest.warns(ExportWarning, match="do not depend on the inputs") as caught:
        report = export(sequential((3,), layers.Dense(2, kernel_initializer="zeros")), path)
    assert report.warnings == (str(caught[0].message),)
    assert caught[0].filename == __file__


def test_random_model_cannot_be_verified(path):
    noisy = sequential((3,), Apply(lambda x: x + tf.random.normal(tf.shape(x))))
    with pytest.raises(VerificationError, match="different results for the same input"):
        export(noisy, path)


def test_file_from_stock_keras(tmp_path, path):
    for activation in ("relu", "gelu"):
        model = sequential((3,), layers.Dense(2, activation))
        model(normal(1, 3))
        model.export(path, format="onnx", verbose=False)
        if activation == "relu":
            assert verify(model, path).max_error < 1e-6
    with pytest.raises(VerificationError, match="unconverted Erfc") as caught:
        verify(model, path)
    assert caught.value.op == "Erfc"


def test_stale_file_is_traced_to_the_layer_that_changed(model, path):
    export(model, path)
    kernel = model.get_layer("mix").kernel
    kernel.assign(kernel * 1.05)
    with pytest.raises(VerificationError) as caught:
        verify(model, path)
    assert caught.value.layer == "mix"


def test_extra_input(model, path):
    export(model, path)
    edit(path, lambda graph: graph.input.append(onnx.helper.make_tensor_value_info("y:0", 1, [1])))
    with pytest.raises(VerificationError, match=r"file has \['x', 'y:0'\]"):
        verify(model, path)


def test_file_with_a_fixed_batch_size_passes_with_a_warning(model, path):
    export(model, path, input_signature=tf.TensorSpec([1, 6, 6, 2]))
    with pytest.warns(ExportWarning, match="fixes the dynamic axis 0 of 'x' at 1"):
        assert verify(model, path, normal(4, 6, 6, 2)).verified


def test_damaged_files(model, path):
    export(model, path, external_data=True).external_data.unlink()
    with pytest.raises(VerificationError, match=r"model\.onnx\.data"):
        verify(model, path)
    for content in (path.read_bytes()[:200], b"", b"<html>"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not an ONNX file"):
            verify(model, path)


def test_rounding_noise_of_an_ill_conditioned_model_is_told_from_a_fault(path, monkeypatch):
    model = sequential((200,), Apply(lambda x: ops.sin(x * 4096)))
    # A planted rounding error, since the real ones differ between CPUs and may be none.
    monkeypatch.setitem(HANDLERS, "Sin", lambda b, op: b.op("Sin", op.inputs[0] * (1 + 2**-22)))
    with pytest.warns(ExportWarning, match="model itself varies that much"):
        export(model, path)
    monkeypatch.setitem(HANDLERS, "Sin", lambda b, op: b.op("Sin", op.inputs[0] + 0.05))
    with pytest.raises(VerificationError):
        export(model, path)


def test_mixed_precision_gets_its_own_tolerance(path, monkeypatch):
    def model(dtype):
        return sequential((64,), layers.Dense(64, "tanh", dtype=dtype), layers.Dense(2))

    monkeypatch.setitem(HANDLERS, "Tanh", lambda b, op: b.op("Tanh", op.inputs[0]) * 1.003)
    assert export(model("mixed_float16"), path).verified
    with pytest.raises(VerificationError):
        export(model("float32"), path)


def test_model_that_changes_under_tracing(path):
    layer = Apply(lambda x: x + int(tf.executing_eagerly()), name="moody")
    with pytest.raises(VerificationError, match=r"'moody'.*differently under tf\.function"):
        export(sequential((3,), layer), path)


@pytest.mark.parametrize("shapes", [[(None, None)], [(None,), (None,)]])
def test_mixed_up_axes_are_found(path, shapes):
    def scaled_by_length(which):
        def call(*xs):
            lengths = tf.concat([tf.shape(x)[1:] for x in xs], 0)
            return xs[0] * tf.cast(lengths[which], tf.float32)

        return tf.function(call, input_signature=[tf.TensorSpec([None, *s]) for s in shapes])

    export(scaled_by_length(0), path)
    with pytest.raises(VerificationError, match="differs in"):
        verify(scaled_by_length(1), path)


def test_model_with_a_loop_converts_without_optimizer_passes(path, monkeypatch):
    monkeypatch.setattr("trainrig.onnx_compat._convert.driver.optimizers", dict)
    assert export(sequential((4, 2), layers.SimpleRNN(2, "gelu")), path).verified
