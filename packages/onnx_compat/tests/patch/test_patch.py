"""`patch_tf2onnx`. This file also runs against tf2onnx 1.16.1."""

import concurrent.futures
import importlib
import sys
import tracemalloc
import zipfile

import numpy as np
import onnx
import pytest
import tensorflow as tf
import tf2onnx.convert
from keras import layers
from tf2onnx import constants, tfjs_utils, tfonnx
from tf2onnx.graph import ExternalTensorStorage, Graph, Node

from trainrig.onnx_compat import ExportError, export, patch_tf2onnx, verify
from trainrig.onnx_compat._patch.fixes import FIXES

from ..helpers import normal, op_types, run, sequential

SPEC = tf.TensorSpec([None, 4], name="x")


def state():
    owners = np, onnx, tfonnx, tfjs_utils, tf2onnx.convert, constants, Node
    return [dict(vars(owner)) for owner in owners]


def test_undo_restores_everything_and_numpy_never_changes():
    patch_tf2onnx().undo()  # Lets the libraries finish their lazy imports.
    before = state()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        patches = list(pool.map(lambda _: patch_tf2onnx(), range(4)))
    once = state()
    with patch_tf2onnx():
        assert state() == once
    assert state() == once != before
    assert once[:2] == before[:2]
    assert {patch.applied for patch in patches} == {tuple(FIXES)}
    patches[2].undo()
    assert state() == before
    assert "tf2onnx.keras2onnx_api" not in sys.modules


def test_close_lets_go_once_and_leaves_other_holders_their_patches():
    patch_tf2onnx().close()  # Lets the libraries finish their lazy imports.
    before = state()
    first, second = patch_tf2onnx(), patch_tf2onnx()
    first.close()
    first.close()
    assert state() != before
    second.close()
    assert state() == before
    with patch_tf2onnx():
        second.close()
        assert state() != before
    assert state() == before


def test_only_needed_patches_are_applied(monkeypatch):
    monkeypatch.setattr(constants, "PREFERRED_OPSET", 18)
    with patch_tf2onnx() as patch:
        assert "default_opset" not in patch.applied
        still_needed = [name for name, fix in FIXES.items() if fix.is_needed()]
    assert still_needed == ["handlers"]  # Its probe reads tf2onnx's table, which we leave alone.


@pytest.mark.slow
def test_export_needs_no_patch(path):
    stack = layers.Conv1D(4, 2, groups=2, activation="gelu"), layers.Masking(), layers.GRU(2)
    assert export(sequential((None, 4), *stack), path).verified


@pytest.mark.slow
class TestPatched:
    @pytest.fixture(autouse=True, scope="class")
    @staticmethod
    def patched():
        with patch_tf2onnx():
            yield

    def test_from_keras(self, path):
        stack = (
            layers.Normalization(mean=1, variance=2),
            layers.GRU(3),
            layers.Dense(2, "gelu", name="y"),
        )
        model = sequential((5, 4), *stack)
        proto, storage = tf2onnx.convert.from_keras(model, output_path=str(path))
        assert storage is None
        assert [info.name for info in (*proto.graph.input, *proto.graph.output)] == ["x", "y"]
        assert "GRU" in op_types(proto)
        assert verify(model, path).verified

    def test_from_keras_options(self):
        model, x = sequential((5, 5, 4), layers.Conv2D(2, 3, groups=2)), normal(1, 5, 5, 4)
        spec = tf.TensorSpec([1, 5, 5, 4], name="image")
        proto, _ = tf2onnx.convert.from_keras(model, (spec,), 13, inputs_as_nchw=["image"])
        assert (proto.graph.input[0].name, proto.opset_import[0].version) == ("image", 13)
        np.testing.assert_allclose(run(proto, x.transpose(0, 3, 1, 2))[0], model(x), atol=1e-5)

    @pytest.mark.parametrize("opset", [11, 12])
    def test_older_opsets(self, opset):
        model, x = sequential((5, 4), layers.LSTM(2)), normal(3, 5, 4)
        spec, function = tf.TensorSpec([None, 5, 4]), tf.function(lambda x: model(x))
        for proto, _ in (
            tf2onnx.convert.from_keras(model, opset=opset),
            tf2onnx.convert.from_function(function, [spec], opset=opset),
        ):
            np.testing.assert_allclose(run(proto, x)[0], model(x), atol=1e-5)
        with pytest.raises(ExportError, match="Erfc needs opset 13"):
            tf2onnx.convert.from_keras(sequential((4,), layers.Dense(2, "gelu")), opset=opset)

    def test_keras_export(self, path):
        model = sequential((4, 4, 3), layers.RandomFlip(), layers.Dense(2, "gelu"))
        model(normal(1, 4, 4, 3))
        if tf2onnx.__version__ < "1.17":
            with pytest.raises(ImportError, match=r"1\.17"):  # Keras's own demand.
                model.export(path, format="onnx", verbose=False)
        else:
            model.export(path, format="onnx", verbose=False)
            assert verify(model, path).verified

    def test_from_graph_def(self):
        function = tf.function(lambda x: tf.math.log1p(tf.abs(tf.signal.rfft(x))), autograph=False)
        graph = function.get_concrete_function(SPEC).graph.as_graph_def()
        proto, _ = tf2onnx.convert.from_graph_def(graph, None, ["x:0"], ["Identity:0"])
        np.testing.assert_allclose(run(proto, normal(2, 4))[0], function(normal(2, 4)), atol=1e-5)

    def test_op_without_a_handler_raises(self, path):
        function = tf.function(lambda x: tf.math.zeta(x, tf.math.erfc(x)), autograph=False)
        with pytest.raises(ExportError, match="Zeta has no ONNX handler"):
            tf2onnx.convert.from_function(function, [SPEC], output_path=str(path))
        assert not path.exists()

    def test_users_handlers_win(self, monkeypatch):
        monkeypatch.setattr(tf2onnx.handler.tf_op, "_OPSETS", dict(tf2onnx.handler.tf_op._OPSETS))
        function = tf.function(lambda x: tf.math.erfc(x), autograph=False)
        proto, _ = tf2onnx.convert.from_function(function, [SPEC], custom_ops={"Erfc": "mine"})
        assert [(node.domain, node.op_type) for node in proto.graph.node] == [("mine", "Erfc")]

    def test_large_model(self, tmp_path):
        model = sequential((40,), layers.Dense(40, name="long" * 80))
        tf2onnx.convert.from_keras(model, large_model=True, output_path=str(tmp_path / "m.zip"))
        with zipfile.ZipFile(tmp_path / "m.zip") as archive:
            archive.extractall(tmp_path)
            assert len(archive.namelist()) == 2
        assert verify(model, tmp_path / "__MODEL_PROTO.onnx").verified

    def test_external_tensors(self):
        graph, storage = Graph([], {}, {}, opset=18), ExternalTensorStorage()
        words = graph.make_const("words", np.array(["a"] * 2000, object))
        assert len(words.get_value_attr(storage).t.string_data) == 2000
        big = graph.make_const("big", np.ones(2**20, np.float32))
        tracemalloc.start()
        stub = big.get_value_attr(storage)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert [len(data) for data in storage.name_to_tensor_data.values()] == [2**22]
        assert stub.ByteSize() < 100 and peak < 1.1 * 2**22

    def test_removed_names(self):
        assert tf2onnx.graph.np.product([2, 3]) == tf2onnx.tf_utils.np.product([2, 3]) == 6
        weight = {"name": "w", "shape": [2], "dtype": "int32"}
        assert tfjs_utils.read_tfjs_weight(weight, np.int32([4, 5]).tobytes(), 0)[1].tolist() == [
            4,
            5,
        ]
        api = importlib.import_module("tf2onnx.keras2onnx_api")
        assert op_types(api.convert_keras(sequential((2,), layers.ReLU()))) == ["Relu"]

    @pytest.mark.parametrize(
        "build",
        [
            lambda c: tf.raw_ops.ListDiff(x=c([5, 1, 4, 1, 3]), y=c([4])),
            lambda c: tf.raw_ops.ListDiff(x=c([2.5, 0.5]), y=c([0.5]), out_idx=tf.int64),
            lambda c: tf.raw_ops.Cast(x=c([1.0009]), DstT=tf.float16, Truncate=True),
            lambda c: tf.range(c(0.1), c(300.0), c(0.1)),
            lambda c: tf.stack([c([1, 2]) + c(3), c([1, 2]) * c(2)], 1),
            lambda c: tf.concat([c(["é"]), c(["b"])], 0),
        ],
    )
    def test_folding_agrees_with_tensorflow(self, build):
        graph = self.folded(build)
        got = [graph.get_node_by_output(name) for name in graph.outputs]
        for node, want in zip(got, tf.nest.flatten(build(tf.constant)), strict=True):
            while not node.is_const():
                assert node.type == "Identity"
                node = node.inputs[0]
            want = (
                np.array([w.decode() for w in want.numpy()], object)
                if want.dtype == tf.string
                else want
            )
            np.testing.assert_array_equal(node.get_tensor_value(as_list=False), want, strict=True)

    def test_folding_does_not_swallow_errors(self):
        with pytest.raises(ExportError, match="Cast fails on its constant inputs"):
            self.folded(lambda c: tf.raw_ops.Cast(x=c("seven"), DstT=tf.int32))

    def test_folding_visits_each_node_a_few_times_in_any_order(self, monkeypatch):
        def chain(c):
            x = c(0)
            for _ in range(200):
                x += c(1)
            return x

        visits = []
        monkeypatch.setattr(Node, "need_skip", lambda node: visits.append(node))
        for order in (1, -1):
            graph = self.folded(chain, order)
            assert "AddV2" not in {node.type for node in graph.get_nodes()}
        assert len(visits) <= 2 * 3 * 200

    @staticmethod
    def folded(build, order=1):
        with tf.Graph().as_default() as tf_graph:
            outputs = [tf.identity(y).name for y in tf.nest.flatten(build(tf.constant))]
        nodes, _, _, shapes, dtypes, _ = tf2onnx.tf_utils.tflist_to_onnx(tf_graph, {})
        graph = Graph(nodes, shapes, dtypes, opset=18, output_names=outputs)
        graph.reset_nodes(tfonnx.rewrite_constant_fold(graph, graph.get_nodes()[::order]))
        return graph
