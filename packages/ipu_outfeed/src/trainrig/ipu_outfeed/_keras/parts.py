"""A model's layers and optimizers, under the names by which we report them."""

import sys
from collections.abc import Mapping
from typing import Any

from .._backends import keras_private

# The name of the optimizer that was given to `compile`.
MAIN_OPTIMIZER = "optimizer"


def layers(model: Any) -> dict[str, Any]:
    """Return the model and every layer within it, parents first.

    A layer inside another has a path for its name, as in "encoder/dense". One that is shared
    between two parents is listed once, under the first.
    """
    found = {model.name: model}
    seen = {id(model)}

    def visit(parent: Any, prefix: str) -> None:
        for layer in keras_private.sublayers(parent):
            if id(layer) not in seen:
                seen.add(id(layer))
                name = _unused(prefix + layer.name, found)
                found[name] = layer
                visit(layer, f"{name}/")

    visit(model, "")
    return found


def _unused(name: str, taken: Mapping[str, Any]) -> str:
    """Only a functional model makes sure that its layers' names differ."""
    candidate, count = name, 1
    while candidate in taken:
        count += 1
        candidate = f"{name}#{count}"
    return candidate


def owners(model: Any) -> dict[int, str]:
    """Return the name of the innermost layer that holds each weight, by the weight's id."""
    found: dict[int, str] = {}
    for name, layer in layers(model).items():
        inner = {id(weight) for child in keras_private.sublayers(layer) for weight in child.weights}
        for weight in layer.weights:
            if id(weight) not in inner:
                found.setdefault(id(weight), name)
    return found


def optimizers(model: Any) -> dict[str, Any]:
    """Return the Keras optimizers that a step can reach as attributes of the model or its parts.

    A GAN has `d_optimizer` and `g_optimizer`, say, or uses `generator.optimizer`.
    """
    optimizer_class = sys.modules["keras"].optimizers.Optimizer
    found: dict[int, tuple[str, Any]] = {}
    if isinstance(model.optimizer, optimizer_class):
        found[id(model.optimizer)] = MAIN_OPTIMIZER, model.optimizer
        # Under mixed precision, the step reaches this one only through its wrapper.
        wrapped = getattr(model.optimizer, "inner_optimizer", None)
    else:
        wrapped = None

    for path, layer in layers(model).items():
        prefix = "" if layer is model else f"{path}/"
        for name, value in _attributes(layer).items():
            if isinstance(value, optimizer_class) and value is not wrapped:
                found.setdefault(id(value), (prefix + name, value))
    return dict(found.values())


def _attributes(layer: Any) -> dict[str, Any]:
    """Return an object's attributes, and after them the items of those that are lists or dicts."""
    found = dict(vars(layer))
    # The user's names first, as TensorFlow lists every attribute again in private containers.
    for name in sorted(found, key=lambda name: name.startswith("_")):
        value = found[name]
        if isinstance(value, Mapping):
            found |= {f"{name}/{key}": item for key, item in value.items()}
        elif isinstance(value, (list, tuple)):
            found |= {f"{name}/{index}": item for index, item in enumerate(value)}
    return found
