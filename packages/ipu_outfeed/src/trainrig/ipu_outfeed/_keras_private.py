"""Every use of Keras's private API. Importing this does not load Keras."""

import importlib
import itertools
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from ._patching import patched
from ._stack import frames

CALLBACK_MODEL = "_model"  # the attribute in which a callback holds its model
_SYMBOLIC_SCOPE = "keras.src.backend.common.symbolic_scope"
_RUNS = {"train": ("fit", "train_on_batch"), "test": ("evaluate", "test_on_batch")}


def missing(model: Any, backend: str) -> list[str]:
    """Return the names that this module needs and this Keras lacks."""
    by_backend = {
        "jax": ["_jax_state_synced", "jax_state_sync"],
        "tensorflow": ["_make_function", "_distribute_strategy"],
    }
    needed = [
        (model, name) for name in ("_compile_loss", "_jit_compile", *by_backend.get(backend, []))
    ]
    needed.append((sys.modules.get(_SYMBOLIC_SCOPE), "in_symbolic_scope"))
    return [name for owner, name in needed if not hasattr(owner, name)]


def building_symbolically() -> bool:
    """Whether Keras is calling layers and losses on made-up data, to learn their shapes."""
    scope = sys.modules.get(_SYMBOLIC_SCOPE)
    return scope is not None and bool(scope.in_symbolic_scope())


def probing_a_cell() -> bool:
    """Whether an RNN layer is calling its cell for shapes alone, as on TensorFlow and torch."""
    state = sys.modules.get("keras.src.backend.common.global_state")
    if state is None or state.get_global_attribute("current_call_ctx") is None:
        return False  # outside every layer, so there is no need to search the stack
    for frame, caller in itertools.pairwise(frames()):
        # Unless the loop is unrolled, its real steps go through one more function.
        direct = caller.f_code.co_name == "rnn" and frame.f_code.co_name == "step"
        if direct and _in_a_backend(caller) and not caller.f_locals.get("unroll", True):
            return True
    return False


def runs_under_way(kind: str) -> Iterator[FrameType]:
    """Yield the frames of Keras's own methods that take this kind of step, innermost first."""
    return (f for f in frames() if f.f_code.co_name in _RUNS[kind] and _in_a_backend(f))


def _in_a_backend(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith("keras.src.backend."))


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
