"""Every private torch API that the package uses. tests/test_private.py fails when one moves."""

import importlib
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.jit._script import RecursiveScriptModule
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["RecursiveScriptModule", "TorchDispatchMode"]

Operator = Any  # what a dispatch mode is handed: an overload such as aten.add.Tensor

# The number of the running backward pass, or -1 outside one.
backward_id: Callable[[], int] = torch._C._current_graph_task_id
# The autograd node that is running, or None.
running_node: Callable[[], Any] = torch._C._current_autograd_node

# Modules that only wrap another: where the class lives, its name, and the wrapped attribute.
WRAPPERS = [
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch.nn.parallel", "DataParallel", "module"),
    ("torch.distributed.fsdp", "FullyShardedDataParallel", "_fsdp_wrapped_module"),
    (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        "_checkpoint_wrapped_module",
    ),
]
_WRAPPED = {name: (home, attribute) for home, name, attribute in WRAPPERS}


def wrapped_attribute(kind: type) -> str | None:
    """Return where an instance of this class keeps the module that it wraps, if it is a wrapper."""
    for base in kind.__mro__:
        if known := _WRAPPED.get(base.__name__):
            home, attribute = known
            if getattr(sys.modules.get(home), base.__name__, None) is base:
                return attribute
    return None


# A module's children by name; `named_children` would hide a shared one's second name.
children: Callable[[nn.Module], dict[str, nn.Module | None]] = operator.attrgetter("_modules")


def buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the module's own buffers; `named_buffers` would hide those that are None."""
    return dict(module._buffers.items())


def keep_order(module: nn.Module, hook_id: int, original_id: int) -> None:
    """Move a re-registered hook back in front of those that were added after the original."""
    for hooks in (module._forward_hooks, module._forward_pre_hooks):
        if hook_id in hooks:
            for later in [key for key in hooks if original_id < key != hook_id]:
                hooks[later] = hooks.pop(later)


def gradient_hooks(tensor: Tensor) -> dict[Any, Any]:
    """Return the hooks of a tensor by key. `register_hook` is this, plus a slow handle."""
    hooks: Any = tensor._backward_hooks
    if hooks is None:
        hooks = tensor._backward_hooks = OrderedDict()
        if (node := tensor.grad_fn) is not None:
            node._register_hook_dict(tensor)
    return hooks  # type: ignore[no-any-return]


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


# A count of the in-place writes to a tensor and its views.
version: Callable[[Tensor], int] = operator.attrgetter("_version")


def sparse_values(tensor: Tensor) -> Tensor:
    """Return a COO tensor's stored values, also if it is not coalesced."""
    return tensor._values()


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def newest_node_number() -> int:
    """Return the number of the last autograd node that this thread made."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def op_name(op: Operator) -> str:
    return str(getattr(op, "_opname", None) or op.name())


def op_arguments(op: Operator) -> list[tuple[str, bool]]:
    """Return each argument's name, and whether the op declares that it writes to it."""
    schema = getattr(op, "_schema", None)
    return [(arg.name, arg.is_write) for arg in schema.arguments] if schema else []


def dispatches_itself(kind: type) -> bool:
    """Tell whether a tensor subclass, such as DTensor, turns each op into ops on plain tensors."""
    return getattr(kind, "__torch_dispatch__", None) is not Tensor.__torch_dispatch__


def may_be_checkpointed() -> bool:
    """Tell quickly whether saved-tensor hooks or an autograd Function enclose this call."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None or not torch._C._is_fwd_grad_enabled()


def checkpoints(frames: Iterator[FrameType]) -> Iterator[tuple[Any, str]]:
    """Yield, for each checkpoint in `frames`, an object and its attribute that recomputes."""
    for frame in frames:
        code = frame.f_code
        if code.co_name == "forward" and code.co_varnames[:2] == ("ctx", "run_function"):
            if hasattr(context := frame.f_locals["ctx"], "run_function"):
                yield context, "run_function"
        elif code.co_name == "checkpoint" and in_module(frame, "torch.utils.checkpoint"):
            generator = frame.f_locals.get("gen")
            if generator and (state := generator.gi_frame.f_locals.get("new_frame")):
                yield state, "recompute_fn"


def in_module(frame: FrameType, name: str) -> bool:
    return frame.f_globals.get("__name__") == name


def starts_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"


def backward_ends(frame: FrameType) -> tuple[list[Tensor], list[Tensor]]:
    """For a frame that `starts_backward`: its roots, and the inputs of `torch.autograd.grad`."""

    def plain(values: Any) -> list[Tensor]:
        wrapped = torch._C._functorch.is_functorch_wrapped_tensor
        return [value for value in values if isinstance(value, Tensor) and not wrapped(value)]

    call = frame.f_locals
    _, _, create_graph, inputs, *_ = call["args"]
    # With create_graph, a gradient is one more value in the forward pass, and may yet be masked.
    asked = () if call["kwargs"]["accumulate_grad"] or create_graph else inputs
    return plain(call["t_outputs"]), plain(asked)


def seeds_backward(frame: FrameType) -> bool:
    """Tell whether the frame is making the first gradient, of the loss by itself."""
    return frame.f_code.co_name == "_make_grads" and in_module(frame, "torch.autograd")


def applies_function(frame: FrameType) -> bool:
    """Tell whether the frame calls the forward or the backward of a custom autograd Function."""
    return frame.f_code.co_name.startswith("apply") and in_module(frame, "torch.autograd.function")


def never_compile_alone(code: CodeType) -> None:
    """Let `torch.compile` inline `code` into a graph, but never start a graph at or below it."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


def compiled_something() -> bool:
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return frames is not None and any(code() for code in frames.input_codes.seen)


def forget_compiled_code() -> None:
    """Make compiled functions trace again, since they do not notice a module's first hook."""
    if compiled_something():
        sys.modules["torch._dynamo"].reset_code_caches()


@contextmanager
def guarding_on_hooks() -> Iterator[None]:
    """Keep a model with hooks from reusing the graph of a twin that has none."""
    config: Any = importlib.import_module("torch._dynamo.config")
    # By hand, since config.patch leaks a context variable at each use in torch 2.13.
    before, config.skip_nnmodule_hook_guards = config.skip_nnmodule_hook_guards, False
    try:
        yield
    finally:
        config.skip_nnmodule_hook_guards = before


def is_batched(tensor: Tensor) -> bool:
    """Tell whether `tensor` stands for a batch of gradients, as in a vectorised Jacobian."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(tensor) or functorch.is_batchedtensor(tensor)


def is_traced(tensor: Tensor) -> bool:
    """Tell whether `tensor` is the compiler's stand-in while it traces forward and backward."""
    return isinstance(tensor, FunctionalTensor)


def allow_writes_in_backward(tensor: Tensor) -> None:
    """Let one compiled backward graph write to `tensor` without making the next one raise."""
    from torch.fx.experimental.proxy_tensor import _get_proxies

    for proxy in _get_proxies(tensor):
        proxy.node.meta["saved_tensor_with_no_vc_check"] = True


# Whether torch.jit.trace is recording.
tracing: Callable[[], bool] = torch._C._is_tracing
# Whether vmap or torch.func.grad is at work on this call.
transforming: Callable[[], bool] = torch._C._are_functorch_transforms_active
