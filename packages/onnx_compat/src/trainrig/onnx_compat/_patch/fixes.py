"""Each patch to tf2onnx, with the probe that tells whether the installed version needs it."""

import contextlib
import dis
import importlib
import itertools
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import keras
import numpy as np
import onnx
import tensorflow as tf
import tf2onnx.convert
from tf2onnx import constants, handler, tfonnx
from tf2onnx.graph import ExternalTensorStorage, Graph, Node

from .._convert.driver import OPSETS, muted_tf2onnx
from .._convert.folding import fold_constants
from .._convert.handlers import HANDLERS, with_handlers
from .._convert.tf2onnx_private import keeping_lossy_casts, run_pass
from .._core import keras_private
from .._core.swap import assigned, swapped
from . import entry_points, external

_KERAS2ONNX = "tf2onnx.keras2onnx_api"
_ALIASES = {"product": np.prod, "cumproduct": np.cumprod, "alltrue": np.all, "sometrue": np.any}


class Fix(NamedTuple):
    purpose: str
    is_needed: Callable[[], bool]
    apply: Callable[[], AbstractContextManager[Any]]


def _fails(probe: Callable[[], bool]) -> Callable[[], bool]:
    def is_needed() -> bool:
        with muted_tf2onnx(), warnings.catch_warnings(action="ignore"):
            try:
                return not probe()
            except Exception:  # A crash of any kind is the fault that is being looked for.
                return True

    return is_needed


def _empty_graph() -> Any:
    return Graph([], output_shapes={}, dtypes={}, opset=OPSETS[-1])


def _folds_correctly() -> bool:
    graph = _empty_graph()
    x, y = (
        graph.make_const(name, np.array(v)).output[0]
        for name, v in (("x", [5, 1, 4, 1]), ("y", [4]))
    )
    options = {"skip_conversion": False, "infer_shape_dtype": False}
    int64 = onnx.TensorProto.INT64
    kept = graph.make_node("ListDiff", [x, y], {"out_idx": int64}, 2, dtypes=[int64] * 2, **options)
    total = graph.make_node("AddV2", list(kept.output), dtypes=[int64], **options)
    reader = graph.make_node("Identity", list(total.output), **options)
    graph.reset_nodes(tfonnx.rewrite_constant_fold(graph, graph.get_nodes()))
    return bool(reader.inputs[0].get_tensor_value() == [5, 2, 4])


def _keeps_lossy_casts() -> bool:
    graph = _empty_graph()
    value = graph.make_const("x", np.array([0.5], np.float32)).output[0]
    for to in (onnx.TensorProto.INT32, onnx.TensorProto.BOOL):
        value = graph.make_node("Cast", [value], {"to": to}, dtypes=[to], shapes=[[1]]).output[0]
    graph.outputs = [value]
    run_pass("remove_back_to_back", graph, 0)
    return sum(node.type == "Cast" for node in graph.get_nodes()) == 2


def _stores_externally() -> bool:
    storage = ExternalTensorStorage()
    node = _empty_graph().make_const("long" * 80, np.ones(2000, np.float32), raw=False)
    node.get_value_attr(storage)
    ((name, data),) = storage.name_to_tensor_data.items()
    return len(name) < 255 and len(data) == 8000


def _users_of_removed_aliases() -> list[types.ModuleType]:
    """Find the loaded modules of tf2onnx whose code reads an alias that NumPy no longer has."""
    removed = {name for name in _ALIASES if not hasattr(np, name)}

    def reads_alias(code: types.CodeType) -> bool:
        if removed.intersection(code.co_names):
            names = [step.argval for step in dis.get_instructions(code)]
            if any(("np", alias) in itertools.pairwise(names) for alias in removed):
                return True
        return any(reads_alias(c) for c in code.co_consts if isinstance(c, types.CodeType))

    return [
        module
        for name, module in list(sys.modules.items())
        if name.startswith("tf2onnx.") and vars(module).get("np") is np
        if reads_alias(module.__loader__.get_code(name))  # type: ignore[union-attr]
    ]


class _NumpyWithAliases:
    """Stands in for the name `np` inside tf2onnx's modules; NumPy itself stays as it is."""

    def __getattr__(self, name: str) -> Any:
        return _ALIASES[name] if name in _ALIASES else getattr(np, name)


@contextlib.contextmanager
def _numpy_aliases() -> Iterator[None]:
    with ExitStack() as stack:
        for module in _users_of_removed_aliases():
            stack.enter_context(swapped(module, "np", _NumpyWithAliases()))
        yield


@contextlib.contextmanager
def _onnx_mapping() -> Iterator[None]:
    """Import the one module that wants `onnx.mapping`, lending it a stand-in meanwhile."""
    helper = onnx.helper
    dtypes = {t: helper.tensor_dtype_to_np_dtype(t) for t in helper.get_all_tensor_dtypes()}
    with assigned(onnx, "mapping", types.SimpleNamespace(TENSOR_TYPE_TO_NP_TYPE=dtypes)):
        importlib.import_module(_KERAS2ONNX)
    try:
        yield
    finally:
        del sys.modules[_KERAS2ONNX], tf2onnx.keras2onnx_api


def _has_every_handler() -> bool:
    opsets = handler.tf_op.get_opsets()[constants.ONNX_DOMAIN]
    return set(HANDLERS) & set(dir(tf.raw_ops)) <= {kind for table in opsets for kind in table}


def _freezes_captures() -> bool:
    captured, spec = tf.ones([200]), tf.TensorSpec([200], name="x")
    inner = tf.function(lambda x: x + captured, jit_compile=True, autograph=False)
    model, _ = tf2onnx.convert.from_function(tf.function(inner, autograph=False), [spec])
    return len(model.graph.input) == 1 and model.graph.node[0].op_type == "Add"


def _takes_keras_3() -> bool:
    layers = [keras.Input((1,), name="x"), keras.layers.ReLU(name="y")]
    model, _ = tf2onnx.convert.from_keras(keras.Sequential(layers, name="probe"))
    return [info.name for info in model.graph.output] == ["y"]


def _keras_traces_training_mode() -> bool:
    if keras.backend.backend() != "tensorflow":
        return False
    seen = []

    class Probe(keras.Model):  # type: ignore[misc]
        def call(self, x: Any, training: bool = True) -> Any:
            seen.append(training)
            return x

    model, specs = Probe(name="probe"), [tf.TensorSpec([1], name="x")]
    model(tf.zeros([1]), training=False)
    keras_private.onnx_exporter().get_concrete_fn(model, specs).get_concrete_function(*specs)
    return any(seen)


def _wrapping(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Callable[[], Any]:
    return lambda: swapped(owner, name, wrap(getattr(owner, name)))


FIXES = {
    "numpy_aliases": Fix(
        "np.product and other aliases that NumPy 2 removed",
        lambda: bool(_users_of_removed_aliases()),
        _numpy_aliases,
    ),
    "onnx_mapping": Fix(
        "tf2onnx.keras2onnx_api imports onnx.mapping, which is gone",
        _fails(lambda: bool(importlib.import_module(_KERAS2ONNX))),
        _onnx_mapping,
    ),
    "constant_folding": Fix(
        "constant folding that agrees with TensorFlow",
        _fails(_folds_correctly),
        lambda: swapped(tfonnx, "rewrite_constant_fold", fold_constants),
    ),
    "external_tensors": Fix(
        "large_model=True: complete files, short names, no extra copy",
        _fails(_stores_externally),
        lambda: swapped(Node, "get_value_attr", external.get_value_attr),
    ),
    "handlers": Fix(
        "missing and wrong op handlers; an op without one is an error",
        _fails(_has_every_handler),
        _wrapping(tfonnx, "tensorflow_onnx_mapping", with_handlers),
    ),
    "lossy_casts": Fix(
        "a cast that rounds is kept when another cast follows it",
        _fails(_keeps_lossy_casts),
        keeping_lossy_casts,
    ),
    "default_opset": Fix(
        f"opset {OPSETS[-1]} by default, which bitwise ops and scatters need",
        lambda: bool(OPSETS[-1] > constants.PREFERRED_OPSET),
        lambda: swapped(constants, "PREFERRED_OPSET", OPSETS[-1]),
    ),
    "from_function": Fix(
        "captured tensors, tables and jit_compile in from_function",
        _fails(_freezes_captures),
        _wrapping(tf2onnx.convert, "from_function", entry_points.wrap_from_function),
    ),
    "from_keras": Fix(
        "Keras 3 models in from_keras",
        _fails(_takes_keras_3),
        _wrapping(tf2onnx.convert, "from_keras", entry_points.wrap_from_keras),
    ),
    "keras_export": Fix(
        'training=False in model.export(format="onnx")',
        _keras_traces_training_mode,
        lambda: swapped(
            keras_private.onnx_exporter(), "get_concrete_fn", entry_points.get_concrete_fn
        ),
    ),
}
