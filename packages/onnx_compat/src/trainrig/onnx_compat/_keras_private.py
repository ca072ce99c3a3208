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


def build_shapes(model: Any) -> list[Any]:
    """Return the shapes that a subclassed model was built with, one structure per argument."""
    return list((model._build_shapes_dict or {}).values())


def onnx_exporter() -> Any:
    """Return the module behind `model.export(format="onnx")`; it traces in `get_concrete_fn`."""
    return importlib.import_module("keras.src.export.onnx")


def output_names(model: Any) -> list[str]:
    """Return the name of the layer behind each output of a Functional or Sequential model."""
    return [tensor._keras_history.operation.name for tensor in model.outputs]


def data_layer() -> Any:
    """Return the base class of the preprocessing layers."""
    return importlib.import_module("keras.src.layers.preprocessing.data_layer").DataLayer
