"""Each patch to tf2onnx, with the check that tells whether the installed version needs it.

The table `FIXES` is at the end. tf2onnx 1.16.1 and 1.17.0 need every one of them.
"""

import contextlib
import functools
import importlib
import math
import re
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
import tf2onnx.graph
from tf2onnx import constants, handler, tf_utils, tfjs_utils, tfonnx
from tf2onnx.graph import ExternalTensorStorage, Graph, Node

from .._convert.driver import DEFAULT_OPSET, muted_tf2onnx
from .._convert.folding import fold_constants
from .._convert.handlers import HANDLERS, with_handlers
from .._convert.tf2onnx_private import (
    keeping_lossy_casts,
    minding_allowzero,
    run_pass,
    tracking_shapes_of_squares,
)
from .._core import internals, keras_private
from .._core.swap import assigned, swapped, wrapped
from .._errors import IncompatibleFramework
from . import entry_points


class Fix(NamedTuple):
    """One change to tf2onnx or Keras."""

    purpose: str
    """A line for `trainrig-onnx doctor`."""
    is_needed: Callable[[], bool]
    apply: Callable[[], AbstractContextManager[Any]]
    """Returns a context in which the change is in force."""


def _unless(works: Callable[[], bool]) -> Callable[[], bool]:
    """Make an `is_needed` of a check that returns whether tf2onnx gets something right."""

    def is_needed() -> bool:
        with muted_tf2onnx(), warnings.catch_warnings(action="ignore"):
            try:
                return not works()
            except IncompatibleFramework:
                raise
            except Exception:  # A crash of any kind is the fault that is being looked for.
                return True

    return is_needed


def _empty_graph() -> Any:
    return Graph([], output_shapes={}, dtypes={}, opset=DEFAULT_OPSET)


# numpy_aliases

# The modules of tf2onnx that call np.product; tf_utils does so up to 1.16.1.
_USERS_OF_NUMPY_ALIASES = (tf2onnx.graph, tf_utils, tfjs_utils)
_NUMPY_ALIASES = {"product": np.prod}


class _NumpyWithAliases:
    """Stands in for the name `np` inside tf2onnx's modules; NumPy itself stays as it is."""

    def __getattr__(self, name: str) -> Any:
        if name in _NUMPY_ALIASES:
            return _NUMPY_ALIASES[name]
        return getattr(np, name)


def _finds_numpy_aliases() -> bool:
    """Run the two functions that call np.product in 1.17.0."""
    node = _empty_graph().make_const("x", np.ones(1, np.float32))
    node.get_value_attr(ExternalTensorStorage())
    weight = {"name": "x", "shape": [1], "dtype": "float32"}
    tfjs_utils.read_tfjs_weight(weight, np.float32(1).tobytes(), 0)
    return True


@contextlib.contextmanager
def _numpy_aliases() -> Iterator[None]:
    with ExitStack() as stack:
        for module in _USERS_OF_NUMPY_ALIASES:
            stack.enter_context(swapped(module, "np", _NumpyWithAliases()))
        yield


# onnx_mapping

_KERAS2ONNX = "tf2onnx.keras2onnx_api"


def _imports_keras2onnx() -> bool:
    return bool(importlib.import_module(_KERAS2ONNX))


@contextlib.contextmanager
def _onnx_mapping() -> Iterator[None]:
    """Import the one module that wants `onnx.mapping`, lending it a stand-in meanwhile."""
    dtypes = {}
    for onnx_dtype in onnx.helper.get_all_tensor_dtypes():
        dtypes[onnx_dtype] = onnx.helper.tensor_dtype_to_np_dtype(onnx_dtype)
    with assigned(onnx, "mapping", types.SimpleNamespace(TENSOR_TYPE_TO_NP_TYPE=dtypes)):
        internals.module(_KERAS2ONNX)
    try:
        yield
    finally:
        # If the patch is never closed, this runs at exit, when they may be gone already.
        sys.modules.pop(_KERAS2ONNX, None)
        vars(tf2onnx).pop("keras2onnx_api", None)


# constant_folding


def _folds_correctly() -> bool:
    """Fold a ListDiff, which must keep order and repeats, and an AddV2 of its two results."""
    graph = _empty_graph()
    int64 = onnx.TensorProto.INT64
    options = {"skip_conversion": False, "infer_shape_dtype": False}
    x = graph.make_const("x", np.array([5, 1, 4, 1])).output[0]
    y = graph.make_const("y", np.array([4])).output[0]
    kept = graph.make_node(
        "ListDiff", [x, y], {"out_idx": int64}, output_count=2, dtypes=[int64, int64], **options
    )
    total = graph.make_node("AddV2", list(kept.output), dtypes=[int64], **options)
    reader = graph.make_node("Identity", list(total.output), **options)

    graph.reset_nodes(tfonnx.rewrite_constant_fold(graph, graph.get_nodes()))
    # The values [5, 1, 1] plus their positions [0, 1, 3].
    return bool(reader.inputs[0].get_tensor_value() == [5, 2, 4])


# external_tensors

_LONGEST_FILE_NAME = 255  # bytes
_LONGEST_STEM = 100  # How much of a node's name goes into the name of its file.


def _stores_externally() -> bool:
    """Store a constant that has a long name, and whose data is not in `raw_data`."""
    array = np.ones(2000, np.float32)
    node = _empty_graph().make_const("long" * 80, array, raw=False)
    storage = ExternalTensorStorage()
    node.get_value_attr(storage)
    ((name, data),) = storage.name_to_tensor_data.items()
    return len(name) < _LONGEST_FILE_NAME and len(data) == array.nbytes


def _get_value_attr(node: Any, external_tensor_storage: Any = None) -> Any:
    """Replaces `Node.get_value_attr`, which moves a large constant out of the model.

    Return the constant's attribute, or one that points to its data in the storage.
    """
    attribute = node.attr["value"]
    storage = external_tensor_storage
    if storage is None or attribute.type != onnx.AttributeProto.TENSOR:
        return attribute
    if node in storage.node_to_modified_value_attr:
        return storage.node_to_modified_value_attr[node]

    tensor = attribute.t
    is_small = math.prod(tensor.dims) <= storage.external_tensor_size_threshold
    # ONNX has no external form for strings.
    if is_small or tensor.data_type == onnx.TensorProto.STRING:
        return attribute

    stem = re.sub(r"[^A-Za-z0-9_-]", "_", node.name)[-_LONGEST_STEM:]
    file_name = f"{stem}_{storage.name_counter}"
    storage.name_counter += 1
    data = tensor.raw_data or onnx.numpy_helper.to_array(tensor).tobytes()
    storage.name_to_tensor_data[file_name] = data

    # A new proto, since a copy would hold on to the data even once that is cleared.
    pointer = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
    pointer.data_location = onnx.TensorProto.EXTERNAL
    pointer.external_data.add(key="location", value=file_name)
    storage.node_to_modified_value_attr[node] = onnx.helper.make_attribute("value", pointer)
    return storage.node_to_modified_value_attr[node]


# handlers


def _has_every_handler() -> bool:
    """Tell whether tf2onnx has a handler for each TensorFlow op that we have one for."""
    stock: set[str] = set()
    for handlers_of_one_opset in handler.tf_op.get_opsets()[constants.ONNX_DOMAIN]:
        stock.update(handlers_of_one_opset)
    # Some of ours are for op types that only `freeze` makes.
    ours = set(HANDLERS) & set(dir(tf.raw_ops))
    return ours <= stock


@contextlib.contextmanager
def _handlers() -> Iterator[None]:
    with_ours_first = functools.partial(with_handlers, falls_back=True)
    with (
        wrapped(tfonnx, "tensorflow_onnx_mapping", with_ours_first),
        minding_allowzero(),
        tracking_shapes_of_squares(),
    ):
        yield


# lossy_casts


def _keeps_lossy_casts() -> bool:
    """Optimize a cast from float to int32 to bool, and see whether both steps are left."""
    graph = _empty_graph()
    value = graph.make_const("x", np.array([0.5], np.float32)).output[0]
    for to in (onnx.TensorProto.INT32, onnx.TensorProto.BOOL):
        value = graph.make_node("Cast", [value], {"to": to}, dtypes=[to], shapes=[[1]]).output[0]
    graph.outputs = [value]

    run_pass("remove_back_to_back", graph, iteration=0)
    op_types = [node.type for node in graph.get_nodes()]
    return op_types.count("Cast") == 2


# from_function, from_keras and keras_export


def _freezes_captures() -> bool:
    """Convert a compiled function of a captured tensor, which must not become a second input."""
    captured = tf.ones([200])
    inner = tf.function(lambda x: x + captured, jit_compile=True, autograph=False)
    outer = tf.function(inner, autograph=False)
    model, _ = tf2onnx.convert.from_function(outer, [tf.TensorSpec([200], name="x")])
    return len(model.graph.input) == 1 and model.graph.node[0].op_type == "Add"


def _takes_keras_3() -> bool:
    layers = [keras.Input((1,), name="x"), keras.layers.ReLU(name="y")]
    model, _ = tf2onnx.convert.from_keras(keras.Sequential(layers, name="probe"))
    return [info.name for info in model.graph.output] == ["y"]


def _keras_traces_training_mode() -> bool:
    """Tell whether Keras's exporter leaves `training` at a layer's own default."""
    if keras.backend.backend() != "tensorflow":  # The other back ends do not go through tf2onnx.
        return False
    modes = []

    class Probe(keras.Model):  # type: ignore[misc]
        def call(self, x: Any, training: bool = True) -> Any:
            modes.append(training)
            return x

    model = Probe(name="probe")
    model(tf.zeros([1]), training=False)
    specs = [tf.TensorSpec([1], name="x")]
    keras_private.onnx_exporter().get_concrete_fn(model, specs).get_concrete_function(*specs)
    return any(modes)


FIXES = {
    "numpy_aliases": Fix(
        purpose="np.product, which NumPy 2 removed",
        is_needed=_unless(_finds_numpy_aliases),
        apply=_numpy_aliases,
    ),
    "onnx_mapping": Fix(
        purpose="tf2onnx.keras2onnx_api imports onnx.mapping, which is gone",
        is_needed=_unless(_imports_keras2onnx),
        apply=_onnx_mapping,
    ),
    "constant_folding": Fix(
        purpose="constant folding that agrees with TensorFlow",
        is_needed=_unless(_folds_correctly),
        apply=lambda: swapped(tfonnx, "rewrite_constant_fold", fold_constants),
    ),
    "external_tensors": Fix(
        purpose="large_model=True: complete files, short names, no extra copy",
        is_needed=_unless(_stores_externally),
        apply=lambda: swapped(Node, "get_value_attr", _get_value_attr),
    ),
    "handlers": Fix(
        purpose="missing and wrong op handlers; an op without one is an error",
        is_needed=_unless(_has_every_handler),
        apply=_handlers,
    ),
    "lossy_casts": Fix(
        purpose="a cast that rounds is kept when another cast follows it",
        is_needed=_unless(_keeps_lossy_casts),
        apply=keeping_lossy_casts,
    ),
    "default_opset": Fix(
        purpose=f"opset {DEFAULT_OPSET} by default, which bitwise ops and scatters need",
        is_needed=_unless(lambda: constants.PREFERRED_OPSET >= DEFAULT_OPSET),
        apply=lambda: swapped(constants, "PREFERRED_OPSET", DEFAULT_OPSET),
    ),
    "from_function": Fix(
        purpose="captured tensors, tables and jit_compile in from_function",
        is_needed=_unless(_freezes_captures),
        apply=lambda: wrapped(tf2onnx.convert, "from_function", entry_points.wrap_from_function),
    ),
    "from_keras": Fix(
        purpose="Keras 3 models in from_keras",
        is_needed=_unless(_takes_keras_3),
        apply=lambda: wrapped(tf2onnx.convert, "from_keras", entry_points.wrap_from_keras),
    ),
    "keras_export": Fix(
        purpose='training=False in model.export(format="onnx")',
        is_needed=_keras_traces_training_mode,
        apply=lambda: swapped(
            keras_private.onnx_exporter(), "get_concrete_fn", entry_points.get_concrete_fn
        ),
    ),
}
"""By name, in the order in which they are applied."""
