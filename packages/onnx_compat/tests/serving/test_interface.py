"""The file's inputs and outputs, where they are not the model's: axes, layout, state, bfloat16."""

import json

import keras
import numpy as np
import onnx
import pytest
from keras import layers

from trainrig.onnx_compat import ExportError, ExportWarning, VerificationError, export, verify
from trainrig.onnx_compat._cli import main

from ..helpers import Apply, function, names, normal, op_types, run, sequential


def test_named_axes_reach_the_outputs(path):
    x, mask = keras.Input((None, 8), name="x"), keras.Input((None,), dtype="bool", name="mask")
    y = layers.MultiHeadAttention(2, 4)(x, x, value_mask=mask)
    model = keras.Model([x, mask], {"y": y, "pooled": layers.GlobalAveragePooling1D()(y)})
    axes = {0: "batch", 1: "time"}
    report = export(model, path, dynamic_axes={"x": axes, "mask": axes})
    assert [tensor.shape for tensor in report.inputs] == [("batch", "time", 8), ("batch", "time")]
    assert [tensor.shape for tensor in report.outputs] == [("batch", 8), ("batch", "time", 8)]
    assert all(first[:2] == second for first, second in report.checked_shapes)


@pytest.mark.parametrize("axes", [[1], {1: "x_dim1"}, (-2,)])
def test_axis_that_the_model_fixes_is_freed_and_verified(path, axes):
    conv, declared = layers.Conv1D(2, 3, padding="same"), keras.Input((6, 3), name="x")
    model = keras.Model(declared, conv(declared))
    report = export(model, path, normal(2, 6, 3), dynamic_axes={"x": axes})
    assert report.outputs[0].shape == ("batch", "x_dim1", 2)
    assert len({shapes[0][1] for shapes in report.checked_shapes}) > 3
    x = normal(1, 11, 3)
    np.testing.assert_allclose(run(path, x)[0], conv(x), atol=1e-5)
    with pytest.raises(ValueError, match="incompatible"):
        model(x)


def test_name_of_an_output_axis_is_a_promise_that_is_checked(path):
    model = sequential((None, 3), layers.Conv1D(2, 3, name="y"))
    axes = {"x": {1: "time"}, "y": {1: "frames"}}
    assert export(model, path, dynamic_axes=axes).outputs[0].shape == ("batch", "frames", 2)
    with pytest.raises(VerificationError, match="on its axis 'time', but an input has"):
        export(model, path, dynamic_axes=axes | {"y": {1: "time"}})


@pytest.mark.parametrize(
    ("axes", "error", "message"),
    [
        ({"z": [0]}, ValueError, r"names 'z', but the inputs are \['x'\]"),
        ({"x": [3]}, ValueError, "axis 3 of 'x'"),
        ({"x": {0: "n", 1: "n"}}, ValueError, "their sizes are 2 and 5"),
        ({"y": [2]}, ValueError, "axis 2 of the output 'y', whose size is always 3"),
        ({"x": "batch"}, TypeError, "expected a dict"),
        ([0, 1], TypeError, "expected a dict"),
    ],
)
def test_bad_dynamic_axes(path, axes, error, message):
    model = sequential((None, 3), layers.ReLU(name="y"))
    with pytest.raises(error, match=message):
        export(model, path, normal(2, 5, 3), dynamic_axes=axes)


@pytest.mark.parametrize("samples", [None, normal(2, 6, 4)], ids=["generated", "samples"])
def test_axis_that_the_model_cannot_vary_is_refused(path, samples):
    model = sequential((6, 4), layers.Conv1D(2, 3))
    with pytest.raises(ValueError, match=r"frees axis 2 of 'x', but .* refuses every other size"):
        export(model, path, samples, dynamic_axes={"x": [1, 2]})
    assert not path.exists()


def test_layer_that_needs_the_size_of_a_freed_axis(path):
    model = sequential((6, 4), Apply(lambda x: x / x.shape[1], name="mean"))
    with pytest.raises(ExportError, match=r"'mean'.*dynamic_axes frees axis 1 of 'x', so leave"):
        export(model, path, dynamic_axes={"x": [1]})


def test_traced_function_cannot_be_freed(path):
    with pytest.raises(ValueError, match="trace it with None there"):
        export(function(abs, [2, 3]), path, dynamic_axes={"x0": [0]})


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_channels_first_takes_samples_in_either_layout(path, order):
    image, extra = keras.Input((None, None, 3), name="image"), keras.Input((4,), name="extra")
    pooled = layers.GlobalAveragePooling2D()(layers.Conv2D(4, 3)(image))
    model, x, other = keras.Model([image, extra], pooled + extra), normal(2, 9, 7, 3), normal(2, 4)
    axes = {"image": {0: "n", 2: "height", 3: "width"}}
    report = export(
        model, path, [x.transpose(order), other], channels_first=True, dynamic_axes=axes
    )
    assert report.inputs[0].shape == ("n", 3, "height", "width")
    assert op_types(path)[0] != "Transpose"
    np.testing.assert_allclose(
        run(path, x.transpose(0, 3, 1, 2), other)[0], model([x, other]), atol=1e-5
    )
    assert verify(model, path).verified


def test_channels_first_where_there_is_nothing_to_do(path):
    model = sequential((3, 5, 5), layers.GlobalMaxPooling2D(data_format="channels_first"))
    assert export(model, path, channels_first=True).inputs[0].shape == ("batch", 3, 5, 5)
    with pytest.raises(ValueError, match="needs an input of four axes"):
        export(sequential((3,), layers.ReLU()), path, channels_first=True)


def stateful(*stack):
    return keras.Sequential([keras.Input(batch_shape=(2, None, 3), name="x"), *stack])


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (lambda: [layers.GRU(4, stateful=True)], 1),
        (lambda: [layers.LSTM(4, stateful=True, return_sequences=True) for _ in range(2)], 4),
        (lambda: [layers.RNN([layers.GRUCell(2), layers.LSTMCell(3)], stateful=True)], 3),
        (lambda: [layers.Masking(), layers.Bidirectional(layers.GRU(2, stateful=True))], 2),
    ],
)
def test_state_goes_in_and_out_after_the_models_own(path, make, count):
    model, stream = stateful(*make(), layers.Dense(2, name="y")), normal(2, 12, 3)
    first = model(stream[:, :4])  # The export must leave the state that this makes.
    report = export(model, path, normal(7, 4, 3))
    assert names(report.inputs) == ["x", *(state.input for state in report.state)]
    assert names(report.outputs) == ["y", *(state.output for state in report.state)]
    assert len(report.state) == count
    assert "4 chunks in a row, with the state carried over" in report.covered

    state = [np.zeros(tensor.shape, tensor.dtype) for tensor in report.inputs[1:]]
    for start in (0, 4, 8):
        chunk = stream[:, start : start + 4]
        y, *state = run(path, chunk, *state)
        np.testing.assert_allclose(y, model(chunk) if start else first, atol=1e-5)


def test_file_that_mixes_up_its_states(path):
    model = stateful(layers.LSTM(4, stateful=True))
    export(model, path)
    assert verify(model, path).state
    proto = onnx.load(path)
    for node in proto.graph.node:
        if node.op_type == "LSTM":
            node.input[5], node.input[6] = node.input[6], node.input[5]
    onnx.save(proto, path)
    with pytest.raises(VerificationError):
        verify(model, path)


def test_other_variables_that_change_are_still_refused(path):
    class Counter(layers.Layer):
        def build(self, _):
            self.calls = self.add_weight((), "zeros", trainable=False, name="calls")

        def call(self, x):
            return x + self.calls.assign_add(1.0)

    with pytest.raises(ExportError, match="calls' changes with every call"):
        export(stateful(layers.GRU(2, stateful=True), Counter()), path, verify=False)


def test_bfloat16_output_is_cast(path):
    model, x = sequential((4,), layers.Dense(3, dtype="mixed_bfloat16")), normal(2, 4)
    with pytest.warns(ExportWarning, match="float32 for bfloat16"):
        assert export(model, path).outputs[0].dtype == "float32"
    np.testing.assert_allclose(run(path, x)[0], np.float32(model(x)), atol=0.03)


def test_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sequential((8, 8, 3), layers.Conv2D(2, 1)).save("image.keras")
    options = ["--channels-first", "--dynamic-axes", "x=0:n,2:h,3", "--opset", "23", "--json", "-q"]
    assert main(["export", "image.keras", "m.onnx", *options]) == 0
    assert json.loads(capsys.readouterr().out)["outputs"][0]["shape"] == ["n", "h", "x_dim3", 2]

    stateful(layers.GRU(2, stateful=True, name="memory")).save("stream.keras")
    assert main(["export", "stream.keras", "m.onnx", "--json", "-q"]) == 0
    (state,) = json.loads(capsys.readouterr().out)["state"]
    assert state == {"input": "memory_state_0", "output": "memory_state_0_next"}
    assert main(["export", "stream.keras", "m.onnx", "--dynamic-axes", "x=batch", "-q"]) == 2
