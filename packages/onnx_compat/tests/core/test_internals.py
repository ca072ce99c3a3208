"""Each private name of a framework is really taken away. What needs it must say so, by name."""

import importlib
import inspect
import pkgutil
import re
import subprocess
import sys

import keras
import onnx
import pytest
import tensorflow as tf
import tf2onnx.optimizer
from keras import layers
from tf2onnx.optimizer import transpose_optimizer

from trainrig.onnx_compat import ExportError, export, patch_tf2onnx, verify
from trainrig.onnx_compat._convert import tf2onnx_private
from trainrig.onnx_compat._core import keras_private, onnxruntime_private, tensorflow_private

from ..helpers import Apply, normal, sequential

SPEC = tf.TensorSpec([None, 4], name="x")
NATIVE = "onnxruntime.capi.onnxruntime_pybind11_state"


@pytest.fixture(autouse=True)
def first_use():
    """Forget the lookups that succeeded, before the test and after it."""
    cached = (
        tf2onnx_private.optimizers,
        onnxruntime_private._cpu_kernels,
        onnxruntime_private.kernel_types,
    )
    for function in cached:
        function.cache_clear()
    yield
    for function in cached:
        function.cache_clear()


@pytest.fixture
def model():
    return sequential((4,), layers.Dense(2))


def remove(monkeypatch, name):
    owner, _, attribute = name.rpartition(".")
    monkeypatch.delattr(pkgutil.resolve_name(owner), attribute)


def stops(tool, framework, name):
    version = importlib.import_module(framework).__version__
    lead = re.escape(f"{tool} cannot run: {framework} {version} has no ")
    return pytest.raises(ExportError, match=f"^{lead}.*{re.escape(name)}")


def test_private_apis_are_where_we_expect_them():
    assert not keras_private.allows_python_code()
    model = sequential((2,), layers.Dense(1, name="last"))
    assert keras_private.tensor_name(model.outputs[0]) == "last"
    assert model.layers[0] in keras_private.all_layers(model)
    assert keras_private.build_shapes(model.layers[0]) == {"input": (None, 2)}
    assert issubclass(layers.Resizing, keras_private.data_layer())
    assert keras_private.input_structure(model).name == "x"
    assert callable(keras_private.onnx_exporter().get_concrete_fn)
    assert onnx.TensorProto.FLOAT in onnxruntime_private.kernel_types("Conv", "T", 18)
    inner = tf.function(keras.ops.negative, autograph=False)
    call = (
        tf.function(lambda x: inner(x), autograph=False)
        .get_concrete_function(SPEC)
        .outputs[0]
        .op.inputs[0]
        .op
    )
    op = tensorflow_private.called_graph(call, call.get_attr("f")).outputs[0].op.inputs[0].op
    assert tensorflow_private.run_eagerly(op, [tf.ones([])])[0] == -1
    fixes, stock = tf2onnx_private.optimizers()["optimize_transpose"].__bases__
    overrides = {key for key in vars(fixes) if not key.startswith("__")}
    assert overrides - {"_sweep", "STOCK_NAMES"} <= set(fixes.STOCK_NAMES) <= set(dir(stock()))


@pytest.mark.parametrize(
    "name",
    [
        "keras.Layer._flatten_layers",
        "keras.layers.RNN.inner_loop",
        "keras.layers.CenterCrop._center_crop",
        "keras.Layer._open_name_scope",
        "keras.src.layers.preprocessing.data_layer.DataLayer",
        "tensorflow.python.eager.execute.quick_execute",
        f"{NATIVE}.get_all_opkernel_def",
        "tf2onnx.tfonnx.rewrite_constant_fold",
        "tf2onnx.tfonnx.tensorflow_onnx_mapping",
        "tf2onnx.optimizer._get_optimizers",
        "tf2onnx.optimizer.back_to_back_optimizer._func_map",
    ],
)
def test_removed_name_stops_export(model, path, monkeypatch, name):
    remove(monkeypatch, name)
    with stops("export", name.partition(".")[0], name.rpartition(".")[2]):
        export(model, path)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("name", tf2onnx_private._TransposeFixes.STOCK_NAMES)
def test_renamed_member_of_the_transpose_pass_stops_export(model, path, monkeypatch, name):
    # Renamed throughout, so that tf2onnx itself still works, and would ignore our overrides.
    source = re.sub(rf"\b{name}\b", f"{name}_v2", inspect.getsource(transpose_optimizer))
    namespace = {"__name__": transpose_optimizer.__name__, "__package__": "tf2onnx.optimizer"}
    exec(source, namespace)
    passes = tf2onnx.optimizer._get_optimizers()
    monkeypatch.setitem(passes, "optimize_transpose", namespace["TransposeOptimizer"])
    with stops("export", "tf2onnx", name):
        export(model, path)


@pytest.mark.parametrize(
    "name",
    [
        "keras.src.layers.preprocessing.data_layer",
        "tensorflow.python.eager.context",
        "tensorflow.python.eager.execute",
        NATIVE,
        "tf2onnx.optimizer.back_to_back_optimizer",
        "tf2onnx.rewriter.gemm_rewriter",
    ],
)
def test_removed_module_stops_export(model, path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with stops("export", name.partition(".")[0], name):
        export(model, path)


def test_removed_attributes_of_keras_models(model, path):
    subclassed = Apply(keras.ops.negative)
    subclassed(normal(1, 4))
    for exported, owner, name in [
        (subclassed, subclassed, "_build_shapes_dict"),
        (model, model._functional, "_inputs_struct"),
        (model, model, "_functional"),
    ]:
        del vars(owner)[name]
        with stops("export", "keras", name):
            export(exported, path)


def test_renamed_history_does_not_change_the_names_in_silence(model, path, monkeypatch):
    assert keras_private.tensor_name(keras.KerasTensor((1,), name="loose")) == "loose"

    def store(tensor, history):
        tensor._origin = history

    def load(tensor):
        raise AttributeError("_keras_history")

    monkeypatch.setattr(keras.KerasTensor, "_keras_history", property(load, store), raising=False)
    with stops("export", "keras", "_keras_history"):
        export(model, path)


def test_removed_names_that_tensorflow_itself_needs(monkeypatch):
    inner = tf.function(keras.ops.negative, autograph=False)
    graph = tf.function(lambda x: inner(x), autograph=False).get_concrete_function(SPEC).graph
    call = graph.outputs[0].op.inputs[0].op
    function = call.get_attr("f")
    with monkeypatch.context() as patch:
        patch.delattr(tf.Graph, "_get_function")
        remove(patch, "tensorflow.python.eager.context.eager_mode")
        with pytest.raises(ExportError, match=f"tensorflow {tf.__version__} .*_get_function"):
            tensorflow_private.called_graph(call, function)
        with pytest.raises(ExportError, match=f"tensorflow {tf.__version__} .*eager_mode"):
            tensorflow_private.eager_mode()


def test_renamed_entries_of_tables(model, path, monkeypatch):
    with monkeypatch.context() as patch:
        passes = dict(tf2onnx.optimizer._get_optimizers())
        passes["transposes"] = passes.pop("optimize_transpose")
        patch.setattr(tf2onnx.optimizer, "_optimizers", passes)
        with stops("export", "tf2onnx", "optimize_transpose"):
            export(model, path)
    with monkeypatch.context() as patch:
        patch.setattr(tf2onnx.optimizer.back_to_back_optimizer, "_func_map", {})
        with stops("export", "tf2onnx", "Cast"):
            export(model, path)
    with monkeypatch.context() as patch:
        patch.setattr(f"{NATIVE}.get_all_opkernel_def", list)
        with stops("export", "onnxruntime", "CPU kernels"):
            export(model, path)


@pytest.mark.parametrize(
    "name",
    [
        "keras.src.export.onnx.get_concrete_fn",
        "tf2onnx.graph.Node.get_value_attr",
        "tf2onnx.optimizer._get_optimizers",
        "tf2onnx.optimizer.reshape_optimizer.ReshapeOptimizer._optimize_reshape",
        "tf2onnx.convert.from_keras",
    ],
)
def test_removed_name_stops_the_patch_and_leaves_nothing_applied(monkeypatch, name):
    remove(monkeypatch, name)
    before = dict(vars(tf2onnx.tfonnx))
    with stops("patch_tf2onnx", name.partition(".")[0], name.rpartition(".")[2]):
        patch_tf2onnx()
    assert vars(tf2onnx.tfonnx) == before


def test_tools_that_do_not_need_a_name_go_on(model, path, monkeypatch):
    remove(monkeypatch, "keras.src.export.onnx.get_concrete_fn")
    assert export(model, path).verified
    remove(monkeypatch, "tf2onnx.optimizer._get_optimizers")
    remove(monkeypatch, f"{NATIVE}.get_all_opkernel_def")
    assert verify(model, path).verified
    remove(monkeypatch, "keras.Layer._flatten_layers")
    with stops("verify", "keras", "_flatten_layers"):
        verify(model, path)


@pytest.mark.slow
def test_imports_need_no_private_name():
    code = """
import sys
import keras, onnxruntime
import tensorflow.python.eager.context as context

del context.eager_mode
from trainrig.onnx_compat import verify
assert "tf2onnx" not in sys.modules

import tf2onnx.convert, tf2onnx.optimizer
del tf2onnx.optimizer._get_optimizers
for name in sys.argv[1:]:
    sys.modules[name] = None
from trainrig.onnx_compat import export, patch_tf2onnx
"""
    gone = [NATIVE, "keras.src.export.onnx", "tf2onnx.optimizer.transpose_optimizer"]
    result = subprocess.run([sys.executable, "-c", code, *gone], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
