"""Whatever stock tf2onnx converts rightly, through any entry point, it still does when patched."""

import sys

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
import tf2onnx.convert
from keras import layers

from trainrig.onnx_compat import ExportError, patch_tf2onnx

from ..helpers import normal, op_types, run

pytestmark = pytest.mark.slow

X, SIZES = normal(4, 6), np.int32([4, 2, 3])
WEIGHT = normal(6, 2, 3)


def unranked(x, sizes):
    return tf.reshape(x, sizes)


def quantized(x):
    return tf.quantization.quantize_and_dequantize(x, -2.0, 2.0, range_given=True)


def attention(x, _):
    heads = tf.einsum("btd,dhk->bthk", tf.stack([x, -x], 1), WEIGHT)
    weights = tf.nn.softmax(tf.einsum("bqhk,bshk->bhqs", heads, heads))
    return tf.einsum("bhqs,bshk,dhk->bqd", weights, heads, WEIGHT)


def loop(x, _):
    return tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, tf.sigmoid(y) + x), (0, x))[1]


# Each takes a matrix with a dynamic batch, and a vector of sizes whose length is dynamic too.
CASES = {
    "attention": attention,
    "reshape by batch": lambda x, _: tf.reshape(x, [tf.shape(x)[0], 3, -1]),
    "reshape by sizes": unranked,
    "scatter": lambda x, s: tf.scatter_nd([[0], [2]], x[:2, :3], tf.gather(s, [0, 2])),
    "segment sum": lambda x, s: tf.math.segment_sum(unranked(x, s), [0, 0, 1, 1]),
    "segment mean": lambda x, s: tf.math.segment_mean(unranked(x, s), [0, 0, 1, 1]),
    "unsorted segments": lambda x, s: tf.math.unsorted_segment_max(unranked(x, s), [1, 0, 1, 0], 2),
    "roll": lambda x, s: tf.roll(unranked(x, s), 1, 0),
    "one hot": lambda x, s: tf.one_hot(s, 5),
    "integer totals": lambda x, s: tf.reduce_sum(s) + tf.reduce_prod(s),
    "mean": lambda x, _: tf.reduce_mean(x, 0),
    "split": lambda x, _: tf.split(x, [2, -1], 1)[1],
    "where": lambda x, s: tf.where(unranked(x, s) > 0, 1.0, unranked(x, s)),
    "fake quantization": lambda x, _: tf.quantization.fake_quant_with_min_max_args(x, -2, 3),
    "quantized": lambda x, _: quantized(tf.transpose(quantized(x))),
    "quantized kernel": lambda x, _: tf.nn.conv2d_transpose(
        x[:, :, None, None], quantized(WEIGHT[:2, :, :, None]), [4, 7, 2, 3], 1, "VALID"
    ),
    "quantized scatter": lambda x, _: quantized(
        tf.tensor_scatter_nd_update(quantized(x), [[0]], quantized(x[1:2]))
    ),
    "2-D spectrum": lambda x, _: tf.abs(tf.signal.rfft2d(tf.ensure_shape(x, [4, 6])[:, :4])),
    "spectrum": lambda x, _: tf.abs(tf.signal.rfft(x[:, :4])),
    "loop": loop,
    "branch": lambda x, s: tf.cond(s[0] > 1, lambda: x * 2, lambda: -x),
}
SPECS = [tf.TensorSpec([None, 6], name="x"), tf.TensorSpec([None], "int32", name="sizes")]


def from_function(function, opset, folder):
    return tf2onnx.convert.from_function(function, SPECS, opset=opset)[0]


def from_graph_def(function, opset, folder):
    concrete = function.get_concrete_function(*SPECS)
    names = [[tensor.name for tensor in side] for side in (concrete.inputs, concrete.outputs)]
    return tf2onnx.convert.from_graph_def(concrete.graph.as_graph_def(), None, *names, opset=opset)[
        0
    ]


def command(function, opset, folder):
    if not (folder / "saved").exists():
        signature = function.get_concrete_function(*SPECS)
        tf.saved_model.save(tf.Module(), str(folder / "saved"), signature)
    return run_command(folder, opset)


def run_command(folder, opset):
    arguments = ["--saved-model", folder / "saved", "--output", folder / "m.onnx", "--opset", opset]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["convert", *map(str, arguments)])
        # The command would set up logging for the whole process.
        patch.setattr(tf2onnx.logging, "basicConfig", lambda **_: None)
        tf2onnx.convert.main()
    return onnx.load(folder / "m.onnx")


def problem_with(convert, name, opset, folder):
    """Return what is wrong with a conversion, or None."""
    body = CASES[name]
    try:
        proto = convert(
            tf.function(lambda x, sizes: body(x, sizes), autograph=False), opset, folder
        )
        inputs = [X if info.name.startswith("x") else SIZES for info in proto.graph.input]
        expected = body(tf.constant(X), tf.constant(SIZES))
        np.testing.assert_allclose(run(proto, *inputs)[0], expected, 1e-4, 1e-4, strict=True)
    except Exception as error:
        return repr(error)
    return None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("convert", "opset", "step"),
    [(from_graph_def, 18, 1), (from_graph_def, 13, 2), (from_function, 15, 2), (command, 18, 4)],
)
def test_patch_is_never_worse(tmp_path, convert, opset, step):
    folders = {name: tmp_path / name for name in list(CASES)[::step]}
    right = [name for name in folders if not problem_with(convert, name, opset, folders[name])]
    assert len(right) > 0.6 * len(folders)  # Or the comparison would show nothing.
    with patch_tf2onnx():
        problems = {name: problem_with(convert, name, opset, folders[name]) for name in right}
    assert {name: text for name, text in problems.items() if text} == {}


@pytest.mark.filterwarnings("ignore")
def test_keras_attention_through_the_command(tmp_path):
    x = keras.Input((None, 8))
    model, frames = keras.Model(x, layers.MultiHeadAttention(2, 4)(x, x)), normal(2, 5, 8)
    expected = model(frames)
    model.export(tmp_path / "saved", verbose=False)
    with patch_tf2onnx():
        np.testing.assert_allclose(run(run_command(tmp_path, 18), frames)[0], expected, atol=1e-5)


@pytest.mark.parametrize("name", ["fake quantization", "quantized", "quantized scatter"])
def test_quantize_and_dequantize_pairs_keep_their_structure(name):
    function = tf.function(lambda x, sizes: CASES[name](x, sizes), autograph=False)
    stock = op_types(from_graph_def(function, 18, None))
    with patch_tf2onnx():
        assert op_types(from_graph_def(function, 18, None)) == stock


def test_quantized_kernel_stays_next_to_its_convolution():
    function = tf.function(lambda x, sizes: CASES["quantized kernel"](x, sizes), autograph=False)
    with patch_tf2onnx():
        nodes = from_graph_def(function, 18, None).graph.node
    (kernel,) = [node.input[1] for node in nodes if node.op_type == "ConvTranspose"]
    assert [node.op_type for node in nodes if kernel in node.output] == ["DequantizeLinear"]


@pytest.mark.parametrize("name", ["2-D spectrum", "attention", "scatter"])
def test_recorded_shapes_are_those_that_onnx_infers(name):
    function = tf.function(lambda x, sizes: CASES[name](x, sizes), autograph=False)
    concrete = function.get_concrete_function(tf.TensorSpec(X.shape), tf.TensorSpec([3], "int32"))
    with patch_tf2onnx():
        graph = tf2onnx.tfonnx.process_tf_graph(
            concrete.graph, input_names=["x:0", "sizes:0"], output_names=["Identity:0"]
        )
        graph = tf2onnx.optimizer.optimize_graph(graph)
    for info in onnx.shape_inference.infer_shapes(graph.make_model("")).graph.value_info:
        inferred = [dim.dim_value for dim in info.type.tensor_type.shape.dim]
        if inferred and all(inferred):
            assert graph.get_shape(info.name) == inferred, info.name


def test_fallback_on_tf2onnx_is_logged(caplog):
    function = tf.function(lambda x, sizes: CASES["segment sum"](x, sizes), autograph=False)
    with patch_tf2onnx():
        from_graph_def(function, 18, None)
    assert "leaves the node 'SegmentSum' to tf2onnx" in caplog.text


def test_refusal_is_the_value_error_that_callers_expect():
    function = tf.function(lambda x, _: tf.math.real(tf.cos(tf.signal.rfft(x))), autograph=False)
    hashing = keras.Sequential([keras.Input((1,), dtype="int32"), layers.Hashing(3, name="ids")])
    with patch_tf2onnx():
        for convert in (from_function, from_graph_def):
            with pytest.raises(ValueError):
                convert(function, 18, None)
        with pytest.raises(ValueError, match="layer 'ids'") as caught:
            tf2onnx.convert.from_keras(hashing)
    assert isinstance(caught.value, ExportError)
