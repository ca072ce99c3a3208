"""Native nodes for normalization, gelu and attention; fewer reshapes; the names of axes."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from trainrig.onnx_compat import ExportWarning, export
from trainrig.onnx_compat._convert.rewriting import layout, rewrite

from ..helpers import Apply, assert_converts, function, normal, op_types, run, sequential


def count_ops(path, model, *inputs, opset=23):
    """Export with random weights, compare independently, and count the nodes by type."""
    for weight in model.trainable_weights:
        weight.assign(normal(*weight.shape, seed=len(weight.path)) * 0.4)
    assert export(model, path, opset=opset).warnings == ()
    expected = model(list(inputs) if len(inputs) > 1 else inputs[0])
    for got, want in zip(run(path, *inputs), keras.tree.flatten(expected), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-5)
    return collections.Counter(op_types(path))


def hand_made_rms(x):
    return x * ops.rsqrt(ops.mean(ops.power(x, 2), -1, keepdims=True) + 1e-6) * normal(4)


def hand_made_layer_norm(x):
    centred = x - ops.mean(x, -1, keepdims=True)
    return normal(4) * (centred / ops.sqrt(ops.mean(centred * centred, -1, keepdims=True) + 1e-5))


@pytest.mark.parametrize(
    ("make", "kind", "first_opset"),
    [
        (layers.LayerNormalization, "LayerNormalization", 17),
        (lambda: layers.LayerNormalization((2, 3), center=False), "LayerNormalization", 17),
        (lambda: layers.LayerNormalization(scale=False), "LayerNormalization", 17),
        (lambda: Apply(hand_made_layer_norm), "LayerNormalization", 17),
        (layers.RMSNormalization, "RMSNormalization", 23),
        (lambda: Apply(hand_made_rms), "RMSNormalization", 23),
        (lambda: Apply(lambda x: ops.gelu(x, approximate=False)), "Gelu", 20),
        (lambda: Apply(lambda x: ops.gelu(x, approximate=True)), "Gelu", 20),
    ],
)
def test_one_node_where_the_opset_has_it(path, make, kind, first_opset):
    model, x = sequential((None, 3, 4), make()), normal(2, 5, 3, 4)
    assert count_ops(path, model, x, opset=first_opset) == {kind: 1}
    assert kind not in count_ops(path, model, x, opset=first_opset - 1)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: layers.LayerNormalization(axis=2),
        lambda: layers.GroupNormalization(2),
        lambda: Apply(lambda x: x * ops.rsqrt(ops.mean(x * x + x, -1, keepdims=True) + 9e3)),
    ],
)
def test_what_only_looks_like_a_normalization(path, layer):
    kinds = count_ops(path, sequential((None, 3, 4), layer()), normal(2, 5, 3, 4))
    assert not [kind for kind in kinds if "Normalization" in kind]


@pytest.mark.parametrize("dropout", [0, 0.1])  # With dropout, Keras spells attention otherwise.
@pytest.mark.parametrize("kind", ["plain", "causal", "masked", "grouped"])
def test_attention(path, kind, dropout):
    inputs = [keras.Input((None, 8)), keras.Input((None, 8))]
    arrays, options = [normal(2, 3, 8), normal(2, 5, 8)], {"use_causal_mask": kind == "causal"}
    if kind == "masked":
        inputs.append(keras.Input((None, None), dtype="bool"))
        arrays.append(normal(2, 3, 5) > 0)
        arrays[-1][0, 1] = False  # A query that may attend to nothing.
        options["attention_mask"] = inputs[-1]
    layer = layers.MultiHeadAttention(2, 4, 3, dropout=dropout)
    if kind == "grouped":
        layer = layers.GroupQueryAttention(2, 4, 2, dropout=dropout)
    kinds = count_ops(path, keras.Model(inputs, layer(*inputs[:2], **options)), *arrays)
    assert (kinds["Attention"], kinds["Softmax"], kinds["Transpose"]) == (1, 0, 0)


def test_attention_by_hand_with_a_bias_and_a_shared_query(path):
    query, bias = normal(1, 2, 3, 4), normal(2, 3, 1)

    def attend(key, value):
        return tf.nn.softmax(tf.matmul(query, key, transpose_b=True) / 2 + bias) @ value

    assert_converts(path, attend, normal(3, 2, 5, 4), normal(3, 2, 5, 6), dynamic=(0, 2), opset=23)
    assert "Attention" in op_types(path)


@pytest.mark.slow
def test_encoder_of_four_layers_has_under_100_nodes(path):
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(50, 8, mask_zero=True)(tokens)
    for _ in range(4):
        x = layers.LayerNormalization()(layers.Add()([x, layers.MultiHeadAttention(2, 4)(x, x)]))
        x = layers.LayerNormalization()(
            layers.Add()([x, layers.Dense(8)(layers.Dense(9, "gelu")(x))])
        )
    kinds = count_ops(path, keras.Model(tokens, x), np.int32([[4, 9, 0], [1, 2, 3]]))
    assert kinds.total() < 100
    assert (kinds["Attention"], kinds["LayerNormalization"], kinds["Gelu"]) == (4, 8, 4)


@pytest.mark.parametrize("opset", range(19, 24))
def test_later_opsets(path, opset):
    def spectrum(x):
        return tf.abs(tf.signal.rfft(tf.pad(x, [[0, 0], [0, 7]])))

    assert_converts(path, spectrum, normal(2, 600), opset=opset, atol=1e-3)


@pytest.mark.parametrize("steps", [None, 5])
def test_model_quantized_in_keras_uses_8_bit_kernels(path, steps):
    stack = layers.EinsumDense("abc,cde->abde", (steps, 2, 40)), layers.Dense(3)
    model = sequential((steps, 16), *stack, layers.EinsumDense("abde,def->abf", (steps, 4)))
    model.quantize("int8")
    export(model, path)
    assert op_types(path).count("MatMulInteger") == 3


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda x: layers.MultiHeadAttention(2, 3)(x, x), ("batch", "x_dim1", 6)),
        (lambda x: layers.Conv1D(2, 3, padding="causal")(x), ("batch", "x_dim1", 2)),
        (lambda x: layers.Conv1D(2, 3)(x), ("batch", None, 2)),
        (lambda x: layers.LSTM(2, return_sequences=True)(x), ("batch", "x_dim1", 2)),
        (lambda x: layers.GRU(2, "gelu")(x), ("batch", 2)),
        (lambda x: layers.TimeDistributed(layers.Dense(2))(x), ("batch", "x_dim1", 2)),
        (lambda x: ops.transpose(layers.Dense(2)(x), (1, 0, 2)), ("x_dim1", "batch", 2)),
        (lambda x: Apply(lambda y: y[:, :50])(x), ("batch", None, 6)),
        (lambda x: layers.Reshape((-1, 3))(x), ("batch", None, 3)),
    ],
)
def test_axes_keep_their_names_where_their_sizes_stay(path, make, shape):
    x = keras.Input((None, 6), name="x")
    (output,) = export(keras.Model(x, make(x)), path).outputs
    own = [f"{output.name}_dim{axis}" if size is None else size for axis, size in enumerate(shape)]
    assert list(output.shape) == own


@pytest.mark.parametrize("seed", range(12))
def test_random_chains_of_reshapes(path, seed):
    """Sizes are spelled in every way, and the file is run at others, zero among them."""
    rng = np.random.default_rng(seed)
    steps = [(rng.integers(4), rng.permutation(5), rng.integers(1, 4)) for _ in range(5)]

    def chain(x):
        batch, time = tf.shape(x)[0], tf.shape(x)[1]
        for kind, order, cut in steps:
            factors = [[batch, time, 2, 3, 1][index] for index in order]
            sizes = [*factors[:cut], tf.reduce_prod(factors[cut:])]
            x = tf.reshape(x, sizes)
            if kind == 0:
                x = tf.transpose(x)
            elif kind == 1:
                x = tf.tensordot(tf.reshape(x, [batch, time, 6]), normal(6, 6), 1) + normal(6)
        return x

    model = function(chain, [None, None, 6])
    assert not export(model, path).skipped_optimizers
    for x in (normal(3, 4, 6), normal(0, 2, 6), normal(2, 0, 6)):
        np.testing.assert_allclose(run(path, x)[0], model(x), 1e-4, 1e-3, strict=True)


@pytest.mark.parametrize("fault", [lambda g, node: 1 / 0, lambda g, node: node.input[0]])
def test_faulty_rule_costs_the_pass_and_not_the_export(path, monkeypatch, fault):
    assert rewrite._RULES["Add"] is layout.add_bias
    monkeypatch.setitem(rewrite._RULES, "Add", fault)
    with pytest.warns(ExportWarning, match="without the pass rewrite_shapes"):
        assert export(
            sequential((None, 3), layers.Dense(2, bias_initializer="ones")), path
        ).verified
