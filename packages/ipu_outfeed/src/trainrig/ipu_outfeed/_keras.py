"""Loads Keras, and refuses the versions and models that capture does not fit."""

import importlib
import re
import sys
from typing import Any

from . import _jax, _keras_private

OLDEST = (3, 12)
KINDS = {"train": "train", "test": "validation", "predict": "predict"}  # to their phases


def load() -> Any:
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
    return str(sys.modules["keras"].backend.backend())


def check_model(model: Any) -> None:
    """Refuse anything but a compiled model of a supported Keras."""
    tf_keras = sys.modules.get("tf_keras")
    if tf_keras is not None and isinstance(model, tf_keras.Model):
        raise TypeError(
            "attach and Recorder need Keras 3, but this is a tf.keras 2 model; there, the wrapped "
            "losses and metrics deliver to their queues without attach"
        )
    keras = load()
    version = tuple(map(int, re.findall(r"\d+", keras.__version__)[:2]))
    supported = f"install keras>={OLDEST[0]}.{OLDEST[1]},<4"
    if not OLDEST <= version < (4,):
        raise RuntimeError(f"Keras {keras.__version__} is not supported; {supported}")
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"expected a keras.Model, got {type(model).__name__}; outside a Keras model, "
            "OutfeedQueue.enqueue needs no attach"
        )
    if backend() not in ("tensorflow", "jax", "torch"):
        raise RuntimeError(
            f"expected Keras on tensorflow, jax or torch, got {backend()!r}; set KERAS_BACKEND"
        )
    if not model.compiled:
        raise ValueError("the model is not compiled; call model.compile(...) first")
    if moved := _keras_private.missing(model, backend()):
        raise RuntimeError(
            f"Keras {keras.__version__} is not supported, as it has no {', '.join(moved)}; "
            "upgrade trainrig-ipu-outfeed or install an earlier Keras"
        )
    if backend() == "jax":
        if keras.config.is_nnx_enabled():
            raise RuntimeError("Keras's NNX mode is not supported; unset KERAS_NNX_ENABLED")
        _jax.check_supported()
