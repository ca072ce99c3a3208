"""Every use of Keras's private API. Importing this does not load Keras.

`kind` is Keras's word in the names of a model's methods: "train", "test" or "predict".
"""

import functools
import inspect
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from .._core import frameworks, rows, stack
from .._core.frameworks import KERAS
from .._core.patching import Patch, patched
from .._core.stack import Functions

# The first release that this module is known to fit. With an earlier one, a queue makes do with
# whichever of the names below it finds.
OLDEST = (3, 12)

# The private attributes of a model that capturing its steps relies on.
_MODEL_ATTRIBUTES = {
    "jax": ("_compile_loss", "_jit_compile", "_jax_state_synced", "jax_state_sync"),
    "tensorflow": ("_compile_loss", "_jit_compile", "_make_function", "_distribute_strategy"),
    "torch": ("_compile_loss", "_jit_compile"),
}
# The parts of the state that Keras threads through a JAX loop, in their order.
_JAX_STATE = {
    "train": (
        "trainable_variables",
        "non_trainable_variables",
        "optimizer_variables",
        "metrics_variables",
    ),
    "test": ("trainable_variables", "non_trainable_variables", "metrics_variables"),
    "predict": ("trainable_variables", "non_trainable_variables"),
}
# The back ends whose function `rnn` calls a cell once to learn shapes.
_BACKENDS_THAT_PROBE = ("tensorflow", "torch")
# From this release, Keras on JAX stacks the batches of an execution and scans over them.
_FIRST_WITH_JAX_SCAN = (3, 16)


def check_internals(model: Any, backend: str, *, tool: str) -> None:
    """Raise unless Keras has the private names that capturing the model's steps relies on."""
    missing = [name for name in _MODEL_ATTRIBUTES[backend] if not hasattr(model, name)]
    if not hasattr(_symbolic_scope(), "in_symbolic_scope"):
        missing.append("in_symbolic_scope")
    # `runs_under_way` knows a run by the function that it calls.
    for method, attribute in (("fit", "train_function"), ("evaluate", "test_function")):
        if _no_longer_uses(method, attribute):
            missing.append(f"{attribute} in {method}")
    # A model has this attribute only once it has run, so see whether Keras's code sets it.
    if backend == "jax" and _no_longer_uses("fit", "_jax_state"):
        missing.append("_jax_state")
    if missing:
        raise KERAS.lacks(", ".join(missing), tool=tool)


def _no_longer_uses(method: str, attribute: str) -> bool:
    """Whether Keras's own code for a method of `Model` is in sight, and never names `attribute`.

    An experiment tracker's wrapper may hide that code, which is no reason to refuse the model.
    """
    for owner in sys.modules["keras"].Model.__mro__:
        # The back end's trainer has both. Its base class has only a stub of the method.
        if method in vars(owner) and "make_train_function" in vars(owner):
            function = inspect.unwrap(vars(owner)[method])
            if inspect.isfunction(function) and _is_keras_module(function.__globals__):
                return attribute not in function.__code__.co_names
    return False


def _is_keras_module(namespace: dict[str, Any]) -> bool:
    return bool(namespace.get("__name__", "").startswith("keras."))


# Calls that Keras makes only to learn shapes


def _symbolic_scope() -> ModuleType | None:
    # The key must be a literal. Where a key from a variable is missing, torch.compile 2.13 guards
    # on all of `sys.modules`, and compiles again after each import anywhere in the process.
    return sys.modules.get("keras.src.backend.common.symbolic_scope")


def building_symbolically() -> bool:
    """Whether Keras is calling layers and losses on made-up data, to learn their shapes."""
    # torch.compile traces this function, so it uses no cache.
    scope = _symbolic_scope()
    if scope is not None and hasattr(scope, "in_symbolic_scope"):
        return bool(scope.in_symbolic_scope())
    if sys.modules.get("keras") is not None and KERAS.release >= OLDEST and KERAS.is_running():
        raise KERAS.lacks("in_symbolic_scope", tool="enqueue in a Keras model")
    return False


def probing_a_cell() -> bool:
    """Whether an RNN layer is calling its cell for shapes alone. There are two such probes.

    On TensorFlow and torch, for 3 time steps, the back end's function `rnn` calls the cell 4 times:
    once directly, to learn the shape of its output, and 3 times through the body of its loop. With
    `unroll=True` there is no such probe, and the 3 real calls are the direct ones.

    On every back end, a stack of cells is also run once beforehand, to size the dropout masks.
    """
    keras = sys.modules.get("keras")
    if keras is None or not _rnn_code(keras).running():
        return False
    if KERAS.release >= OLDEST and not _probes_are_recognised(keras):
        reason = "its RNN layer and function rnn do not call a cell in the expected way"
        raise KERAS.unsupported(reason, tool="enqueue in the cell of an RNN")
    return _called_as_probe(keras)


def _called_as_probe(keras: ModuleType) -> bool:
    if _sizes_dropout_masks(keras).running():
        return True
    for frame, callee in _rnn_function(keras).calls_with_callee():
        arguments = frame.f_locals
        calls_cell_directly = callee.f_code is getattr(arguments["step_function"], "__code__", None)
        if calls_cell_directly and not arguments["unroll"]:
            return True
    return False


# The caches below take the module as their key, since `keras.config.set_backend` imports it anew.


@functools.cache
def _rnn_function(keras: ModuleType) -> Functions:
    """Return the back end's `rnn`, or an empty set if it makes no probe or has moved."""
    backend = keras.backend.backend()
    if backend not in _BACKENDS_THAT_PROBE:
        return Functions.of()
    rnn = frameworks.lookup(f"keras.src.backend.{backend}.rnn:rnn")
    if callable(rnn) and {"step_function", "unroll"} <= inspect.signature(rnn).parameters.keys():
        return Functions.of(rnn)
    return Functions.of()


@functools.cache
def _sizes_dropout_masks(keras: ModuleType) -> Functions:
    return Functions.of(getattr(keras.layers.RNN, "_maybe_config_dropout_masks", None))


@functools.cache
def _rnn_code(keras: ModuleType) -> Functions:
    """Return the functions beneath which a cell may be probed."""
    layer = keras.layers.RNN
    methods = Functions.of(layer.call, getattr(layer, "inner_loop", None))
    return Functions([*methods.codes.values(), *_rnn_function(keras).codes.values()])


@functools.cache
def _probes_are_recognised(keras: ModuleType) -> bool:
    """Run a small RNN, and see that the calls of its cell, less the probes, are its time steps.

    This is what notices that one of the two functions above has moved.
    """
    time_steps = 2
    real_calls = []

    class Cell(keras.layers.Layer):  # type: ignore[misc, name-defined]
        state_size = 1

        def call(self, inputs: Any, states: Any) -> tuple[Any, Any]:
            if not building_symbolically() and not _called_as_probe(keras):
                real_calls.append(inputs)
            return inputs, states

    def run_layer() -> None:
        # JAX would trace the body of its loop once, whatever the number of time steps.
        unroll = keras.backend.backend() not in _BACKENDS_THAT_PROBE
        layer = keras.layers.RNN([Cell()], unroll=unroll)
        layer(keras.ops.zeros((1, time_steps, 1)))

    # A new thread has an empty stack, and is outside the caller's graph and scopes. It also has
    # counters of its own for the names of layers.
    with ThreadPoolExecutor(max_workers=1) as thread:
        thread.submit(run_layer).result()
    return len(real_calls) == time_steps


# Runs and executions


def runs_under_way(kind: str) -> Iterator[FrameType]:
    """Yield the frame of each run that takes this kind of step, innermost first.

    A run is any code of Keras's that uses the model's function for that kind: `fit` and
    `train_on_batch` use `train_function`. Looking those methods up on `Model` would not do, since
    experiment trackers replace them with wrappers, which they may put around other functions too.
    """
    attribute = f"{kind}_function"
    for frame in stack.frames():
        if _is_keras_module(frame.f_globals) and attribute in frame.f_code.co_names:
            yield frame


def loop_around(model: Any, kind: str, step: Any) -> Any:
    """Return Keras's own function for one execution, around a step that compiles itself."""
    patches = [
        Patch(model, f"{kind}_step", step),
        # Keras makes a function only if the model has none, and stores it under this name.
        Patch(model, f"{kind}_function", value=None),
        Patch(model, "_jit_compile", value=False),
    ]
    with patched(patches):
        # Through the class, because `attach` shadows this method on the instance.
        make_function = getattr(type(model), f"make_{kind}_function")
        make_function(model)
        return getattr(model, f"{kind}_function")


def has_own_step(model: Any, kind: str) -> bool:
    """Whether the model's step is the user's, and not Keras's."""
    step = getattr(model, f"{kind}_step")
    return getattr(step, "__func__", None) is not getattr(
        sys.modules["keras"].Model, f"{kind}_step"
    )


def has_stock_tensorflow_loop(model: Any, kind: str) -> bool:
    """Whether the loop around the step is Keras's plain one: not overridden, unrolled or split."""
    if kind == "predict":  # its loop also joins the outputs of the steps
        return False
    stock_model = sys.modules["keras"].Model
    for method in (f"make_{kind}_function", "_make_function"):
        if getattr(type(model), method) is not getattr(stock_model, method):
            return False
    return model._distribute_strategy is None and model.unrolled_steps_per_execution == 1


def jax_partial_batch_type() -> Any:
    """Return the type of an epoch's leftover batches, or None if this Keras stacks no batches."""
    path = "keras.src.trainers.data_adapters.data_adapter_utils:PartialBatchList"
    if KERAS.release < _FIRST_WITH_JAX_SCAN:
        return frameworks.lookup(path)
    return KERAS.require(path, tool="attach and Recorder with steps_per_execution above 1")


def restore_jax_state(model: Any, kind: str, state: Sequence[Any]) -> None:
    """Put the state back in the variables, which Keras empties while a JAX loop runs."""
    model._jax_state = dict(zip(_JAX_STATE[kind], state, strict=True))
    model._jax_state_synced = False
    model.jax_state_sync()


def jax_state_variables(model: Any, kind: str) -> list[list[Any]]:
    """Return the variables whose values make up the state, in the same nesting."""
    groups = []
    for part in _JAX_STATE[kind]:
        is_optimizer = part == "optimizer_variables"
        groups.append(model.optimizer.variables if is_optimizer else getattr(model, part))
    return groups


def lend_jax_state(model: Any, variables: Sequence[Sequence[Any]], state: Sequence[Any]) -> None:
    """Put the state in the variables in the middle of a loop, far quicker than `assign` would."""
    for group, values in zip(variables, state, strict=True):
        for variable, value in zip(group, values, strict=False):
            variable._value = value
    model._jax_state_synced = True  # or Keras would overwrite them from an older state


def take_back_jax_state(
    model: Any, variables: Sequence[Sequence[Any]], lent: Sequence[Any]
) -> tuple[Any, ...]:
    """Return the state as it is in the variables now, for the loop to go on with."""
    model._jax_state_synced = False
    state = []
    for group, values in zip(variables, lent, strict=True):
        # A custom step may keep more in the state than Keras has variables for.
        state.append([variable._value for variable in group] + list(values[len(group) :]))
    return tuple(state)


# Numbered data


def hide_rows_from_models() -> None:
    """Have Keras's own steps, and its building of a model, take numbered data as if it were not.

    Keras builds a model on the first batch before it has shown the model to any callback, and a run
    may have none of ours. But all that code opens a batch with one function, so that is wrapped,
    once and for good. For data that is not numbered, nothing changes.
    """
    _wrap_unpacking(sys.modules["keras"])


@functools.cache
def _wrap_unpacking(keras: ModuleType) -> None:
    path = "keras.src.trainers.data_adapters.data_adapter_utils"
    unpack = KERAS.require(f"{path}:unpack_x_y_sample_weight", tool="numbered")
    build = KERAS.require("keras:Model._symbolic_build", tool="numbered")
    steps = [getattr(keras.Model, f"{kind}_step") for kind in _JAX_STATE]
    feed_the_model = Functions.of(build, *steps)

    @functools.wraps(unpack)
    def unpack_without_rows(data: Any) -> Any:
        plain, found = rows.take(data)
        if found is None:
            return unpack(data)
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_compiling():  # which can only be a step
            return unpack(plain)
        # Other callers pass the batch on, as `fit` does with its validation data.
        return unpack(plain if sys._getframe(1) in feed_the_model else data)

    vars(sys.modules[path])["unpack_x_y_sample_weight"] = unpack_without_rows


# The parts of a model


def sublayers(layer: Any) -> list[Any]:
    """Return the layers directly inside a layer or model."""
    if isinstance(layer, sys.modules["keras"].Model):
        return list(layer.layers)
    if not hasattr(layer, "_flatten_layers"):
        raise KERAS.lacks("Layer._flatten_layers", tool="the names of layers")
    return list(layer._flatten_layers(include_self=False, recursive=False))


def variables_to_train(optimizer: Any) -> list[Any]:
    """Return the variables that an optimizer was built for."""
    if not hasattr(optimizer, "_trainable_variables"):
        raise KERAS.lacks("Optimizer._trainable_variables", tool="recording an optimizer")
    return list(optimizer._trainable_variables)


def mask_of(tensor: Any) -> Any:
    """Return the mask that Keras has attached to a layer's output, or None."""
    # By a literal key and with no cache, for the sake of torch.compile.
    masking = sys.modules.get("keras.src.backend.common.masking")
    if masking is None or not hasattr(masking, "get_keras_mask"):
        raise KERAS.lacks("get_keras_mask", tool='ExampleRanking and Recorder("mask")')
    return masking.get_keras_mask(tensor)


def logits_of(tensor: Any) -> Any:
    """Return the input of the softmax or sigmoid that made this tensor, or None if unknown."""
    return getattr(tensor, "_keras_logits", None)


def copy_attachments(source: Any, target: Any) -> None:
    """Give `target` the mask and the logits of the tensor that it stands in for."""
    mask = mask_of(source)
    if mask is not None:
        sys.modules["keras.src.backend.common.masking"].set_keras_mask(target, mask)
    if logits_of(source) is not None:
        target._keras_logits = logits_of(source)


# The losses given to `compile`


class OutputLoss(NamedTuple):
    """The loss object of one of a model's outputs."""

    name: str
    loss: Any


def compiled_loss(model: Any) -> Any:
    """Return the object whose `build` resolves the model's losses, or None if it has none."""
    return model._compile_loss


def output_losses(model: Any) -> list[OutputLoss]:
    """Return the loss of each output, in the order they are computed; none until they are built."""
    compiled = model._compile_loss
    if compiled is None:
        return []
    if not hasattr(compiled, "_flat_losses"):
        raise KERAS.lacks("_flat_losses", tool='Recorder("per_sample_loss") and ExampleRanking')
    return [OutputLoss(item.name, item.loss) for item in compiled._flat_losses or []]


def replace_output_losses(model: Any, functions: Sequence[Any]) -> Patch:
    """Return the patch that has Keras call these in place of those that `output_losses` lists."""
    compiled = model._compile_loss
    pairs = zip(compiled._flat_losses, functions, strict=True)
    return Patch(compiled, "_flat_losses", [item._replace(loss=new) for item, new in pairs])


def options_of_loss(loss: Any) -> dict[str, Any]:
    """Return the options, such as `from_logits`, that a built-in loss gives its function."""
    if not hasattr(loss, "fn"):
        return {}
    if not hasattr(loss, "_fn_kwargs"):
        raise KERAS.lacks("LossFunctionWrapper._fn_kwargs", tool="ExampleRanking")
    return dict(loss._fn_kwargs)
