"""What is asked of Keras: its version, and every use of its private API."""

import contextlib
import importlib
import re
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

OLDEST = (3, 12)
KINDS = {"train": "train", "test": "validation", "predict": "predict"}  # to their phases

# An object, and the name and value of an attribute to put on it.
Patch = tuple[Any, str, Any]
_MISSING = object()
_RUNS = {"train": ("fit", "train_on_batch"), "test": ("evaluate", "test_on_batch")}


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
        raise TypeError(f"expected a keras.Model, got {type(model).__name__}")
    if backend() not in ("tensorflow", "jax", "torch"):
        raise RuntimeError(f"expected Keras on tensorflow, jax or torch, got {backend()!r}")
    if not model.compiled:
        raise ValueError("the model is not compiled; call model.compile(...) first")
    needed = ["_compile_loss", *(["_jax_state_synced", "jax_state_sync"] * (backend() == "jax"))]
    moved = [name for name in needed if not hasattr(model, name)]
    if not hasattr(sys.modules.get("keras.src.backend.common.symbolic_scope"), "in_symbolic_scope"):
        moved.append("in_symbolic_scope")
    if moved:
        raise RuntimeError(
            f"Keras {keras.__version__} is not supported, as it has no {', '.join(moved)}; "
            "upgrade trainrig-ipu-outfeed or install an earlier Keras"
        )
    if backend() == "jax" and keras.config.is_nnx_enabled():
        raise RuntimeError("Keras's NNX mode is not supported; unset KERAS_NNX_ENABLED")


@contextlib.contextmanager
def patched(patches: Sequence[Patch]) -> Iterator[None]:
    """Shadow methods on instances, out of sight of Keras's attribute tracking."""
    saved: list[Patch] = [
        (vars(obj), name, vars(obj).get(name, _MISSING)) for obj, name, _ in patches
    ]
    for obj, name, value in patches:
        obj.__dict__[name] = value
    try:
        yield
    finally:
        for attributes, name, value in reversed(saved):
            if value is _MISSING:
                attributes.pop(name, None)
            else:
                attributes[name] = value


def runs_under_way(kind: str) -> Iterator[FrameType]:
    """Yield the frames of Keras's own methods that take this kind of step, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name in _RUNS[kind] and module.startswith("keras.src.backend."):
            yield frame
        frame = frame.f_back


def loop_around(model: Any, kind: str, step: Any) -> Any:
    """Return Keras's own function for one execution, around a step that compiles itself."""
    patches = [
        (model, f"{kind}_step", step),
        (model, f"{kind}_function", None),
        (model, "_jit_compile", False),
    ]
    with patched(patches):
        getattr(type(model), f"make_{kind}_function")(model)
        return getattr(model, f"{kind}_function")


def has_stock_tensorflow_loop(model: Any, kind: str) -> bool:
    """Whether nothing about the loop around the step was changed, nor is distributed."""
    stock = sys.modules["keras"].Model
    methods = (f"make_{kind}_function", "_make_function")
    return (
        kind != "predict"
        and all(getattr(type(model), name) is getattr(stock, name) for name in methods)
        and model._distribute_strategy is None
        and model.unrolled_steps_per_execution == 1
    )


def compiled_loss(model: Any) -> Any:
    """Return the object whose `build` resolves the model's losses, or None."""
    return model._compile_loss


def output_losses(model: Any) -> list[tuple[str, Any]]:
    """Return the name and the loss object of each output, in the order they are computed."""
    flat = getattr(model._compile_loss, "_flat_losses", None) or []
    return [(item.name, item.loss) for item in flat]


def jax_partial_batch_type() -> Any:
    """Return the type of an epoch's leftover batches, if this Keras stacks the others (3.16)."""
    adapters = importlib.import_module("keras.src.trainers.data_adapters.data_adapter_utils")
    return getattr(adapters, "PartialBatchList", None)


def restore_jax_state(model: Any, kind: str, state: Sequence[Any]) -> None:
    """Put the state back in the variables, which Keras empties while a JAX loop runs."""
    last = {"train": ["optimizer", "metrics"], "test": ["metrics"], "predict": []}[kind]
    names = [f"{name}_variables" for name in ("trainable", "non_trainable", *last)]
    model._jax_state = dict(zip(names, state, strict=True))
    model._jax_state_synced = False
    model.jax_state_sync()
