"""The private parts of Keras that we rely on."""

import importlib
from typing import Any

import keras


def all_layers(model: Any) -> list[Any]:
    return list(model._flatten_layers())


def input_structure(model: Any) -> Any:
    """Return the nested symbolic inputs of a Functional or built Sequential model, else None."""
    graph = model._functional if isinstance(model, keras.Sequential) else model
    if not isinstance(graph, keras.Function):
        return None
    structure = graph._inputs_struct
    return structure[0] if isinstance(structure, list) and len(structure) == 1 else structure


def build_shapes(model: Any) -> dict[str, Any]:
    """Return the shapes that a subclassed model was built with, by the name of their parameter."""
    shapes = model._build_shapes_dict or {}
    return {key.removesuffix("_shape"): shape for key, shape in shapes.items()}


def onnx_exporter() -> Any:
    """Return the module behind `model.export(format="onnx")`; it traces in `get_concrete_fn`."""
    return importlib.import_module("keras.src.export.onnx")


def tensor_name(tensor: Any) -> str:
    """Name a symbolic tensor by its layer, which unlike its own name survives saving.

    Anything else, such as a tf.TensorSpec, gives its own name or "".
    """
    history = getattr(tensor, "_keras_history", None)
    return getattr(history.operation if history else tensor, "name", None) or ""


def data_layer() -> Any:
    """Return the base class of the preprocessing layers."""
    return importlib.import_module("keras.src.layers.preprocessing.data_layer").DataLayer
