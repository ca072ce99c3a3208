"""The private parts of Keras that we rely on. Each raises IncompatibleFramework if it has moved."""

from types import ModuleType
from typing import Any

import keras

from . import internals

CENTER_CROP = "_center_crop"
"""The method of CenterCrop that crops both images and segmentation masks."""

OPEN_NAME_SCOPE = "_open_name_scope"
"""The method that returns the name scope in which a layer is called."""

CHECK_INPUTS = "_assert_input_compatibility"
"""The method that holds a layer's inputs against the shapes that it declares."""

SAVE_FUNCTION = "_serialize_function_to_config"
"""The method by which a Lambda layer saves its function."""


def _private(owner: Any, name: str) -> Any:
    return internals.attribute("keras", owner, name)


def all_layers(model: Any) -> list[Any]:
    """Return a layer and all the layers inside it, at any depth."""
    return list(_private(model, "_flatten_layers")())


def input_structure(model: Any) -> Any:
    """Return the nested symbolic inputs of a Functional or built Sequential model, else None."""
    graph = model
    if isinstance(model, keras.Sequential):
        graph = _private(model, "_functional")
    if not isinstance(graph, keras.Function):
        return None

    # Unlike the public `inputs`, this keeps the keys of a dict.
    structure = _private(graph, "_inputs_struct")
    if isinstance(structure, list) and len(structure) == 1:
        return structure[0]
    return structure


def build_shapes(model: Any) -> dict[str, Any]:
    """Return the shapes that a subclassed model was built with, by the name of their parameter."""
    shapes = _private(model, "_build_shapes_dict") or {}
    return {key.removesuffix("_shape"): shape for key, shape in shapes.items()}


def tensor_name(tensor: Any) -> str:
    """Name a symbolic tensor by its layer, which unlike its own name survives saving.

    Anything else, such as a tf.TensorSpec, gives its own name or "".
    """
    history = getattr(tensor, "_keras_history", None)
    if history:
        return str(_private(history, "operation").name)
    if isinstance(tensor, keras.KerasTensor):
        # Either no layer made this tensor, or Keras keeps the history elsewhere now, and the
        # file's names would change in silence. A tensor that a layer did make tells which.
        _private(keras.Input((1,), name="probe"), "_keras_history")
    return getattr(tensor, "name", None) or ""


def allows_python_code() -> bool:
    """Tell whether the user turned safe mode off, which overrides `load_model(safe_mode=True)`."""
    # It is None until `keras.config.enable_unsafe_deserialization()` is called.
    return internals.member("keras.src.saving.serialization_lib", "in_safe_mode")() is False


def data_layer() -> Any:
    """Return the base class of the preprocessing layers."""
    return internals.member("keras.src.layers.preprocessing.data_layer", "DataLayer")


def onnx_exporter() -> ModuleType:
    """Return the module behind `model.export(format="onnx")`; it traces in `get_concrete_fn`."""
    exporter = internals.module("keras.src.export.onnx")
    _private(exporter, "get_concrete_fn")
    return exporter
