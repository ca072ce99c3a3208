import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from keras import layers

from trainrig.onnx_compat import ExportError, export

from ..helpers import integers, normal, op_types, run, sequential

pytestmark = pytest.mark.slow


def assert_exports(model, path, x, **options):
    for weight in model.weights:
        if weight.trainable:
            weight.assign(normal(*weight.shape) * 0.4)
    report = export(model, path, x[:2], **options)
    assert not report.skipped_optimizers
    for got, want in zip(run(path, x), keras.tree.flatten(model(x)), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_grouped_convolution(path, rank, data_format):
    conv = getattr(layers, f"Conv{rank}D")
    options = {"padding": "same", "data_format": data_format}
    stack = conv(6, 3, 2, groups=2, **options), conv(6, 2, groups=3, dilation_rate=2, **options)
    assert_exports(sequential((4,) * (rank + 1), *stack), path, normal(3, *(4,) * (rank + 1)))
    convs = [node for node in onnx.load(path).graph.node if node.op_type == "Conv"]
    assert [a.i for node in convs for a in node.attribute if a.name == "group"] == [2, 3]


@pytest.mark.parametrize("size", [7, None])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_transposed_convolution(path, rank, size):
    conv = getattr(layers, f"Conv{rank}DTranspose")
    x = keras.Input((size,) * rank + (2,))
    variants = [
        conv(2, 2, 3),
        conv(2, 2, 3, "same"),
        conv(2, 4, 2, "same"),
        conv(2, 3, 2, output_padding=1),
    ]
    model = keras.Model(x, [layer(x) for layer in variants])
    assert_exports(model, path, normal(3, *(7,) * rank, 2))


def test_same_padding_on_dynamic_sizes(path):
    x = keras.Input((None, None, 4))
    variants = [
        layers.Conv2D(2, 1, 4, "same"),
        layers.Conv2D(2, 3, padding="same", dilation_rate=3),
        layers.DepthwiseConv2D(1, 4, "same", 2),
        layers.SeparableConv2D(2, 3, padding="same", dilation_rate=2),
        layers.AveragePooling2D(3, 2, "same"),
        layers.AveragePooling2D(2, 5, "same"),
        layers.MaxPooling2D(1, 4, "same"),
    ]
    assert_exports(keras.Model(x, [layer(x) for layer in variants]), path, normal(3, 8, 11, 4))


@pytest.mark.parametrize(
    ("make", "kinds"),
    [
        (lambda: layers.LSTM(3, return_sequences=True, return_state=True), ["LSTM"]),
        (lambda: layers.LSTM(40, recurrent_activation="hard_sigmoid", dropout=0.5), ["LSTM"]),
        (lambda: layers.GRU(3, go_backwards=True, return_sequences=True), ["GRU"]),
        (lambda: layers.GRU(3, "softsign", reset_after=False, use_bias=False), ["GRU"]),
        (lambda: layers.SimpleRNN(3, "relu"), ["RNN"]),
        (lambda: layers.RNN(layers.SimpleRNNCell(3, None)), ["RNN"]),
        (lambda: layers.Bidirectional(layers.GRU(3, return_sequences=True)), ["GRU", "GRU"]),
        (lambda: layers.Bidirectional(layers.LSTM(3), "sum"), ["LSTM", "LSTM"]),
        (lambda: layers.GRU(3, "gelu"), ["Loop"]),
    ],
)
def test_recurrent_layers_become_native_nodes(path, make, kinds):
    x = keras.Input((None, 4))
    assert_exports(keras.Model(x, make()(x)), path, normal(3, 6, 4))
    assert [kind for kind in op_types(path) if kind in ("LSTM", "GRU", "RNN", "Loop")] == kinds


def test_decoder_starts_from_the_encoders_state(path):
    x = keras.Input((None, 4))
    _, *state = layers.LSTM(3, return_state=True)(x)
    model = keras.Model(x, layers.LSTM(3, return_sequences=True)(x, initial_state=state))
    assert_exports(model, path, normal(3, 6, 4))
    assert op_types(path).count("LSTM") == 2


@pytest.mark.parametrize(
    ("make", "loops"),
    [
        (lambda **kw: layers.LSTM(3, return_sequences=True, **kw), 0),
        (lambda **kw: layers.GRU(3, go_backwards=True, **kw), 0),
        (lambda **kw: layers.SimpleRNN(3, zero_output_for_mask=True, **kw), 0),
        (lambda **kw: layers.Bidirectional(layers.GRU(3, return_sequences=True, **kw)), 0),
        (lambda **kw: layers.GRU(40, "gelu", return_sequences=True, **kw), 1),
    ],
)
def test_masks_with_gaps_and_empty_sequences(path, make, loops):
    tokens = keras.Input((None,), dtype="int32")
    x, rnn = layers.Embedding(50, 32, mask_zero=True)(tokens), make(return_state=True)
    _, *state = rnn(keras.ops.cos(x))
    model = keras.Model(tokens, rnn(x, initial_state=state))
    ids = np.int32([[3, 0, 0, 4, 0], [0, 0, 1, 2, 3], [0, 0, 0, 0, 0], [1, 2, 3, 4, 5]])
    assert_exports(model, path, ids)
    assert op_types(path).count("Loop") == 2 * loops


@pytest.mark.parametrize("mode", ["int", "one_hot", "multi_hot", "count"])
def test_integer_lookup(path, mode):
    lookup = layers.IntegerLookup(vocabulary=[12, 3, 5], num_oov_indices=2, output_mode=mode)
    assert_exports(
        sequential((4,), lookup, dtype="int64"), path, integers(-2, 13, 9, 4, dtype="int64")
    )


def test_string_lookup_there_and_back(path):
    words = ["naïve", "猫", "a b"]
    there, back = (layers.StringLookup(vocabulary=words, invert=flag) for flag in (False, True))
    export(sequential((2,), there, back, dtype="string"), path)
    assert run(path, np.array([["猫", "dog"]], object))[0].tolist() == [["猫", "[UNK]"]]


def test_gelu_keeps_the_form_that_runtimes_fuse(path):
    assert_exports(sequential((4,), layers.Activation("gelu")), path, normal(3, 4) * 3)
    assert op_types(path) == ["Div", "Erf", "Add", "Mul", "Mul"]


def test_quantized_weights_stay_small(path):
    model = sequential((256,), layers.Dense(1024))
    model.quantize("int8")
    assert export(model, path).verified
    assert path.stat().st_size < 1.1 * 256 * 1024


def test_channels_first_transposed_convolution_with_a_bias(path):
    layer = layers.Conv2DTranspose(2, 3, 2, data_format="channels_first")
    for size in (5, None):
        model, x = sequential((3, size, size), layer), normal(3, 3, 5, 5)
        layer.bias.assign([1, -2])
        export(model, path)
        compiled = tf.function(model, jit_compile=True, autograph=False)  # Its only CPU kernel.
        np.testing.assert_allclose(run(path, x)[0], compiled(x), atol=1e-5)


def test_bias_of_a_1d_convolution_is_fused(path):
    assert_exports(sequential((9, 3), layers.Conv1D(4, 3)), path, normal(3, 9, 3))
    assert "Add" not in op_types(path)


@pytest.mark.parametrize("options", [{"mask_token": ""}, {"num_oov_indices": 0}])
def test_string_lookup_options(path, options):
    lookup = layers.StringLookup(vocabulary=["a", "b"], **options)
    export(sequential((2,), lookup, dtype="string"), path)
    words = np.array([["b", options.get("mask_token", "a")]], object)
    np.testing.assert_array_equal(run(path, words)[0], lookup(words))


@pytest.mark.parametrize("steps", [None, 6])
def test_time_distributed_is_not_unrolled(path, steps):
    inner = sequential((5, 3), layers.Conv1D(2, 2), layers.GRU(2))
    assert_exports(
        sequential((steps, 5, 3), layers.TimeDistributed(inner)), path, normal(3, 6, 5, 3)
    )
    assert op_types(path).count("GRU") == 1


def test_resizing_rounds_bytes_as_in_a_direct_call(path):
    stack = layers.Resizing(50, 35), layers.Rescaling(1 / 255)
    model = sequential((None, None, 3), *stack, dtype="uint8")
    assert_exports(model, path, integers(0, 256, 3, 64, 48, 3, dtype="uint8"))


def test_offset_of_zeros_costs_no_node(path):
    model = sequential((3,), layers.BatchNormalization())
    export(model, path)
    assert op_types(path) == ["Mul"]
    assert_exports(model, path, normal(3, 3))
    assert op_types(path) == ["Mul", "Add"]


def test_case_changes_for_ascii_letters_only(path):
    words = np.array([["ÉCOLE", "Cat"], ["", "naïve 模型"]], object)
    spec = tf.TensorSpec([None, None], tf.string)
    both = tf.function(lambda x: [tf.strings.lower(x), tf.strings.upper(x)], input_signature=[spec])
    export(both, path)
    lower, upper = run(path, words)
    assert lower.tolist() == [["École", "cat"], ["", "naïve 模型"]]
    assert upper.tolist() == [["ÉCOLE", "CAT"], ["", "NAïVE 模型"]]
    with pytest.raises(ExportError, match="Unicode"):
        export(tf.function(lambda x: tf.strings.lower(x, "utf-8"), input_signature=[spec]), path)
