"""Reads the configuration that Keras saves with a model: what it needs in order to load.

The configuration is JSON in which each class or function is a dict such as these:

    {"module": "keras.layers", "class_name": "Dense", "config": {...}, "registered_name": null}
    {"module": null, "class_name": "function", "config": "squash", "registered_name": "squash"}

An .h5 file gives only "class_name" and "config" for its layers.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import keras

_MIXED_POLICIES = ("mixed_float16", "mixed_bfloat16")

# The packages that Keras imports from by itself.
_KERAS_PACKAGES = ("keras", "keras_hub", "keras_cv", "keras_nlp")

# The modules of Keras 2 that Keras 3 has no counterpart of. Its Functional class is in one of them.
_KERAS_2_MODULES = ("tf_keras.", "keras.engine.", "keras.src.engine.")

# Where Keras looks for a function, and for a class, that was saved without its module.
_FUNCTION_NAMESPACES = (
    keras.activations,
    keras.constraints,
    keras.initializers,
    keras.losses,
    keras.metrics,
    keras.regularizers,
)
_CLASS_NAMESPACES = (keras.layers, keras.models, keras.dtype_policies, *_FUNCTION_NAMESPACES)
# Keras loads these too, though they are in none of those namespaces.
_OTHER_KERAS_NAMES = ("Functional", "Policy")


def parse(text: str | bytes) -> Any:
    """Return the configuration, or an empty one if it is damaged; Keras will say so on loading."""
    if isinstance(text, bytes):
        text = text.decode(errors="backslashreplace")
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        return {}


def mixed_policy(config: Any) -> str | None:
    """Return the first mixed-precision policy that is named anywhere in `config`.

    >>> mixed_policy({"layers": [{"dtype": "float32"}, {"dtype": {"name": "mixed_float16"}}]})
    'mixed_float16'
    """
    for value in _values(config):
        if value in _MIXED_POLICIES:
            return str(value)
    return None


def needs_keras_2(config: Any) -> bool:
    """Tell whether the model has a part that Keras 2 saved in a form that Keras 3 cannot read.

    >>> model = {"module": "tf_keras.src.engine.functional", "class_name": "Functional"}
    >>> needs_keras_2({**model, "config": {}})
    True
    """
    for saved in _objects(config):
        if str(saved.get("module")).startswith(_KERAS_2_MODULES) and not _is_registered(saved):
            return True
        # Keras 3 converts a Lambda layer of Keras 2 only in an .h5 file, where it has no module.
        if "module" in saved and _keras_2_function_type(saved) is not None:
            return True
    return False


def holds_python_code(config: Any) -> bool:
    """Tell whether the model holds the bytecode of a `lambda`, which safe mode refuses to load."""
    for saved in _objects(config):
        if saved["class_name"] == "__lambda__" or _keras_2_function_type(saved) == "lambda":
            return True
    return False


def unknown_names(config: Any) -> list[str]:
    """Name the classes and functions in `config` that are neither Keras's own nor registered.

    Those of an enclosing `keras.saving.custom_object_scope` count as registered.

    >>> unknown_names([{"class_name": name, "config": {}} for name in ("Dense", "Gate")])
    ['Gate']
    """
    names = []
    for saved in _objects(config):
        if saved["class_name"].startswith("__"):  # Plain data, such as "__slice__".
            continue
        name = _name(saved)
        if not _is_registered(saved) and not _is_builtin(saved) and name not in names:
            names.append(name)
    return names


def _keras_2_function_type(saved: Mapping[str, Any]) -> Any:
    """Return how a Lambda layer of Keras 2 holds its function, or None for any other object.

    That is "lambda" for bytecode, and "function" for a name.
    """
    if saved["class_name"] != "Lambda" or not isinstance(saved["config"], Mapping):
        return None
    return saved["config"].get("function_type")


def _is_function(saved: Mapping[str, Any]) -> bool:
    return bool(saved["class_name"] == "function")


def _name(saved: Mapping[str, Any]) -> str:
    return str(saved["config"] if _is_function(saved) else saved["class_name"])


def _is_registered(saved: Mapping[str, Any]) -> bool:
    key = _name(saved)
    if not _is_function(saved):
        key = str(saved.get("registered_name") or key)
    return keras.saving.get_registered_object(key) is not None


def _is_builtin(saved: Mapping[str, Any]) -> bool:
    # Up to Keras 3.15, every function was saved with the module "builtins".
    module = saved.get("module", "builtins")
    if module != "builtins":
        return str(module).partition(".")[0] in _KERAS_PACKAGES

    name = _name(saved)
    if _is_function(saved):  # A user's `multiply` is not `keras.layers.multiply`.
        return any(hasattr(namespace, name) for namespace in _FUNCTION_NAMESPACES)
    if name in _OTHER_KERAS_NAMES:
        return True
    return any(hasattr(namespace, name) for namespace in _CLASS_NAMESPACES)


def _objects(config: Any) -> Iterator[Mapping[str, Any]]:
    """Yield the entry of each class and function, outer ones first."""
    for value in _values(config):
        # Without "config" it is plain data, as in a layer that has an argument `class_name`.
        is_entry = isinstance(value, dict) and "config" in value
        if is_entry and isinstance(value.get("class_name"), str):
            yield value


def _values(config: Any) -> Iterator[Any]:
    """Yield `config` and everything in it, in the order of the file."""
    yield config
    if isinstance(config, list):
        for item in config:
            yield from _values(item)
    elif isinstance(config, dict):
        for key, item in config.items():
            if key != "compile_config":  # The loss, metrics and optimizer are never loaded.
                yield from _values(item)
