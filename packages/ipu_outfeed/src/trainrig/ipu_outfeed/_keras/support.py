"""Loads Keras, and refuses the versions and models that capture does not fit."""

import importlib
import sys
from typing import Any

from .._backends import keras_private
from .._backends.jax import support as jax_support
from .._core.frameworks import KERAS

# From Keras's word for each kind of step to ours, which users see.
PHASE_OF_KIND = {"train": "train", "test": "validation", "predict": "predict"}
_BACKENDS = ("tensorflow", "jax", "torch")
_NEXT_MAJOR_RELEASE = (4,)


def load() -> Any:
    """Import Keras, or say which extras to install."""
    try:
        return importlib.import_module("keras")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs Keras 3 and one of its back ends, but {error.name!r} is missing; install "
            "trainrig-ipu-outfeed[keras] with the extra tensorflow, jax or torch, and set "
            "KERAS_BACKEND to match",
            name=error.name,
        ) from error


def backend() -> str:
    """Return the name of the framework that Keras runs on. Keras must be loaded."""
    return str(sys.modules["keras"].backend.backend())


def check_version() -> None:
    """Refuse a Keras that this package does not fit. Keras must be loaded."""
    if not keras_private.OLDEST <= KERAS.release < _NEXT_MAJOR_RELEASE:
        oldest = ".".join(map(str, keras_private.OLDEST))
        raise RuntimeError(f"Keras {KERAS.version} is not supported; install keras>={oldest},<4")


def check_model(model: Any, *, tool: str) -> None:
    """Refuse anything but a compiled model of a supported Keras. Errors may name `tool`."""
    tf_keras = sys.modules.get("tf_keras")
    if tf_keras is not None and isinstance(model, tf_keras.Model):
        raise TypeError(
            "attach and Recorder need Keras 3, but this is a tf.keras 2 model; there, the wrapped "
            "losses and metrics deliver to their queues without attach"
        )

    keras = load()
    check_version()
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"expected a keras.Model, got {type(model).__name__}; outside a Keras model, "
            "OutfeedQueue.enqueue needs no attach"
        )
    if backend() not in _BACKENDS:
        raise RuntimeError(
            f"expected Keras on tensorflow, jax or torch, got {backend()!r}; set KERAS_BACKEND"
        )
    if not model.compiled:
        raise ValueError("the model is not compiled; call model.compile(...) first")

    keras_private.check_internals(model, backend(), tool=tool)
    if backend() == "jax":
        if keras.config.is_nnx_enabled():
            raise RuntimeError("Keras's NNX mode is not supported; unset KERAS_NNX_ENABLED")
        jax_support.check_capture(tool=tool)
