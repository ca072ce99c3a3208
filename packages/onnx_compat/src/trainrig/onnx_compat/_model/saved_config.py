"""Reads the configuration that Keras saves with a model: what it needs in order to load.

The configuration is JSON in which each class or function is a dict with a "class_name":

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

# Where Keras looks for an object that was saved without its module.
_KERAS_NAMESPACES = (
    keras.layers,
    keras.models,
    keras.activations,
    keras.constraints,
    keras.dtype_policies,
    keras.initializers,
    keras.losses,
    keras.metrics,
    keras.regularizers,
)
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


def holds_python_code(config: Any) -> bool:
    """Tell whether the model holds the bytecode of a `lambda`, which safe mode refuses to load."""
    for saved in _objects(config):
        if saved["class_name"] == "__lambda__":
            return True
        # Keras 2 saved the bytecode, the defaults and the closure as a tuple.
        is_lambda_layer = saved["class_name"] == "Lambda" and isinstance(saved["config"], Mapping)
        if is_lambda_layer and saved["config"].get("function_type") == "lambda":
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
        name = saved["class_name"]
        if name.startswith("__"):  # Plain data, such as "__slice__" or "__keras_tensor__".
            continue
        if name == "function":
            name = registered_name = str(saved["config"])
        else:
            registered_name = str(saved.get("registered_name") or name)

        is_registered = keras.saving.get_registered_object(registered_name) is not None
        if not is_registered and not _is_builtin(name, saved) and name not in names:
            names.append(name)
    return names


def _is_builtin(name: str, saved: Mapping[str, Any]) -> bool:
    # Up to Keras 3.15, every function was saved with the module "builtins".
    module = saved.get("module", "builtins")
    if module != "builtins":
        return str(module).partition(".")[0] in _KERAS_PACKAGES
    if name in _OTHER_KERAS_NAMES:
        return True
    return any(hasattr(namespace, name) for namespace in _KERAS_NAMESPACES)


def _objects(config: Any) -> Iterator[Mapping[str, Any]]:
    """Yield the entry of each class and function, outer ones first."""
    for value in _values(config):
        if isinstance(value, dict) and isinstance(value.get("class_name"), str):
            yield {"config": None, **value}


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
