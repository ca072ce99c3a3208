"""Every private name of torch that the package uses, each behind a documented function.

A name that has moved must not break the import, or a tool that has no use for it. So nothing here
fails until it is called, and `self_checks` makes those calls for each tool before it starts.

A frame on the stack is recognised by its code object or its globals, not by its function's name.
The exception is `reentrant_checkpoints`, which goes by the name of a parameter.
"""

import functools
import importlib
import inspect
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx


def _builtin(name: str) -> Callable[[], Any]:
    """Return a function of `torch._C` itself, for hot paths that cannot afford a call around it.

    If torch lacks it, the result raises the AttributeError when it is called.
    """
    return getattr(torch._C, name, lambda: getattr(torch._C, name)())


def _code_of(function: Callable[..., Any]) -> CodeType:
    code: CodeType = inspect.unwrap(function).__code__
    return code


# Modules


class Wrapper(NamedTuple):
    """A class of torch's that only wraps another module, which it keeps in `attribute`."""

    home: str
    name: str
    attribute: str


WRAPPERS = [
    Wrapper("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    Wrapper("torch.nn.parallel", "DistributedDataParallel", "module"),
    Wrapper("torch.nn.parallel", "DataParallel", "module"),
    Wrapper("torch.distributed.fsdp", "FullyShardedDataParallel", "_fsdp_wrapped_module"),
    Wrapper(
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        "_checkpoint_wrapped_module",
    ),
]


def wrapped_attribute(kind: type) -> str | None:
    """Return where an instance of this class keeps the module that it wraps, if it is a wrapper."""
    for home, name, attribute in WRAPPERS:
        # A class whose module is not loaded has no instances, so nothing needs importing.
        if home in sys.modules and issubclass(kind, getattr(sys.modules[home], name, ())):
            return attribute
    return None


def is_moved_wrapper(module: nn.Module) -> bool:
    """Tell whether `module` looks like one of `WRAPPERS` whose class is not where it was."""
    if not type(module).__module__.startswith("torch."):
        return False
    child_names = children(module)
    for home, name, attribute in WRAPPERS:
        if attribute in child_names:
            try:
                getattr(importlib.import_module(home), name)
            except (ImportError, AttributeError):
                return True
    return False


# A module's children by name; `named_children` would hide a shared one's second name.
children: Callable[[nn.Module], dict[str, nn.Module | None]] = operator.attrgetter("_modules")


# The table in which a module keeps its own weights. Reading it is far quicker than `parameters`.
weight_table: Callable[[nn.Module], dict[str, Tensor | None]] = operator.attrgetter("_parameters")


# The table in which a module keeps its own buffers.
buffer_table: Callable[[nn.Module], dict[str, Tensor | None]] = operator.attrgetter("_buffers")


def buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the module's own buffers; `named_buffers` would hide those that are None."""
    return dict(buffer_table(module).items())


def keep_order(module: nn.Module, hook_id: int, original_id: int) -> None:
    """Move a hook that stands in for an earlier one to that one's place among the module's hooks.

    Hooks run in the order of their dict, and ids grow with time. So with hooks 3, 5 and 9, where 9
    stands in for 4, the order becomes 3, 9, 5.
    """
    for hooks in (module._forward_hooks, module._forward_pre_hooks):
        if hook_id not in hooks:
            continue
        for other_id in list(hooks):
            if other_id > original_id and other_id != hook_id:
                hooks[other_id] = hooks.pop(other_id)


# Tensors

# A count of the in-place writes to a tensor and its views.
version: Callable[[Tensor], int] = operator.attrgetter("_version")
# Whether torch.jit.trace is recording.
tracing: Callable[[], bool] = _builtin("_is_tracing")
# Whether vmap or torch.func.grad is at work on this call.
transforming: Callable[[], bool] = _builtin("_are_functorch_transforms_active")


def outside_transforms() -> AbstractContextManager[object]:
    """Return a context whose ops `vmap` and `torch.func.grad` leave alone."""
    context: AbstractContextManager[object] = torch._C._DisableFuncTorch()
    return context


def view_base(tensor: Tensor) -> Tensor | None:
    """Return the tensor that `tensor` is a view of, if any."""
    return tensor._base


def sparse_values(tensor: Tensor) -> Tensor:
    """Return a COO tensor's stored values, also if it is not coalesced."""
    return tensor._values()


def is_batched(tensor: Tensor) -> bool:
    """Tell whether `tensor` stands for a batch of gradients, as in a vectorised Jacobian."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(tensor) or functorch.is_batchedtensor(tensor)


def gradient_hooks(tensor: Tensor) -> dict[Any, Any]:
    """Return the hooks of a tensor by key. `register_hook` is this, plus a slow handle."""
    hooks: Any = tensor._backward_hooks
    if hooks is None:
        hooks = tensor._backward_hooks = OrderedDict()
        node = tensor.grad_fn
        if node is not None:
            node._register_hook_dict(tensor)
    return hooks  # type: ignore[no-any-return]


# Backward passes

NO_BACKWARD = -1
# The number of the running backward pass, or NO_BACKWARD.
backward_id: Callable[[], int] = _builtin("_current_graph_task_id")


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_entry_code() -> CodeType:
    """Return the code through which both `backward` and `autograd.grad` start a pass."""
    return _code_of(torch.autograd.graph._engine_run_backward)


def gradient_seeding_code() -> CodeType:
    """Return the code that makes a pass's first gradient, by calling `ones_like` on the loss."""
    return _code_of(torch.autograd._make_grads)


class BackwardEnds(NamedTuple):
    """What a backward pass starts from, and whose gradients `autograd.grad` will return."""

    roots: list[Tensor]
    requested: list[Tensor]


def backward_ends(frame: FrameType) -> BackwardEnds:
    """Read the ends of a backward pass off its frame of `backward_entry_code`."""
    call = frame.f_locals
    _, _, create_graph, inputs, *_ = call["args"]
    # With create_graph, a gradient is one more value in the forward pass, and may yet be masked.
    if call["kwargs"]["accumulate_grad"] or create_graph:
        inputs = ()
    return BackwardEnds(_untransformed(call["t_outputs"]), _untransformed(inputs))


def _untransformed(values: Iterable[object]) -> list[Tensor]:
    """Keep the tensors, except those that belong to a transform such as `torch.func.grad`."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
    return [value for value in values if isinstance(value, Tensor) and not is_wrapped(value)]


# Autograd nodes

Node = Any  # one step of a backward pass, such as a tensor's `grad_fn`

# The node that is running, or None.
running_node: Callable[[], Node] = _builtin("_current_autograd_node")


def node_number(node: Node) -> int:
    """Return the node's number. Each thread numbers its own nodes, in the order it makes them."""
    return int(node._sequence_nr())


def newest_node_number() -> int:
    """Return the number of the last node that this thread made."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def custom_function_of(node: Node) -> type[torch.autograd.Function] | None:
    """Return the class whose `apply` made `node`, or None for the node of an ordinary op."""
    if not isinstance(node, FunctionCtx):
        return None
    return node._forward_cls  # type: ignore[attr-defined, no-any-return]


def is_view_write(node: Node) -> bool:
    """Tell whether `node` is the one that autograd wraps around an in-place op on a view."""
    return isinstance(node, torch._C._functions.CopySlices)  # type: ignore[attr-defined]


# Gradient checkpointing


class Checkpoint(NamedTuple):
    """One call of `checkpoint`. To recompute, it will call this `attribute` of `owner`."""

    owner: object
    attribute: str


def has_saved_tensor_hooks() -> bool:
    """Tell whether saved-tensor hooks enclose this call, as a non-reentrant checkpoint's do."""
    ignore_tracing = True
    return torch._C._autograd._top_saved_tensors_default_hooks(ignore_tracing) is not None


def inside_custom_function() -> bool:
    """Tell whether this call is inside a custom Function, such as a reentrant checkpoint.

    Autograd turns forward-mode gradients off there. Inference mode does too, and so also gives
    True.
    """
    return not torch._C._is_fwd_grad_enabled()


def may_be_checkpointed() -> bool:
    """Tell quickly whether a checkpoint of either kind could enclose this call."""
    return has_saved_tensor_hooks() or inside_custom_function()


def pack_hooks() -> list[Callable[..., Any]]:
    """Return the pack hook of each open `saved_tensors_hooks` block, the outermost first."""
    # torch shows only the top of this stack, so it is taken apart and put back. It belongs to the
    # thread. All three names are looked up first, so that a missing one cannot leave it in pieces.
    autograd = torch._C._autograd
    top = autograd._top_saved_tensors_default_hooks
    pop = autograd._pop_saved_tensors_default_hooks
    push = autograd._push_saved_tensors_default_hooks
    ignore_tracing = True
    taken: list[Any] = []
    try:
        while (pair := top(ignore_tracing)) is not None:
            pop()
            taken.insert(0, pair)
    finally:
        for pack, unpack in taken:
            push(pack, unpack)
    return [pack for pack, _ in taken]


def non_reentrant_checkpoints(hooks: Iterable[Callable[..., Any]]) -> Iterator[Checkpoint]:
    """Yield the checkpoints that installed some of these `pack_hooks`.

    The hook is a closure over the checkpoint's state. That holds whichever function set it up, and
    also for `torch.distributed`'s composable checkpoint, which leaves no frame on the stack.
    """
    for hook in hooks:
        state_class = importlib.import_module("torch.utils.checkpoint")._CheckpointFrame
        for cell in getattr(hook, "__closure__", None) or ():
            try:
                contents = cell.cell_contents
            except ValueError:  # a variable of the user's own hook that has no value yet
                continue
            if isinstance(contents, state_class):
                yield Checkpoint(contents, "recompute_fn")


def reentrant_checkpoints(stack: Iterable[FrameType]) -> Iterator[Checkpoint]:
    """Yield the reentrant checkpoints whose forward pass is running in these frames.

    Such a checkpoint is a custom Function of `(ctx, run_function, ...)` that keeps the function on
    `ctx`. Going by that shape also finds the copies of it that other libraries have.
    """
    seen = set()
    for frame in stack:
        arguments = frame.f_code.co_varnames[:2]
        if arguments[1:] != ("run_function",):
            continue
        context = frame.f_locals.get(arguments[0])
        is_checkpoint = isinstance(context, FunctionCtx) and hasattr(context, "run_function")
        if is_checkpoint and id(context) not in seen:
            seen.add(id(context))
            yield Checkpoint(context, "run_function")


def non_reentrant_steps(function: Callable[[], object]) -> Iterator[None]:
    """Return the generator with which `checkpoint` sets up its non-reentrant kind.

    The caller advances it, calls `function`, and advances it to its end.
    """
    checkpointing = importlib.import_module("torch.utils.checkpoint")
    steps: Iterator[None] = checkpointing._checkpoint_without_reentrant_generator(
        function, preserve_rng_state=False
    )
    return steps


def checkpointing_globals() -> dict[str, Any]:
    """Return the `f_globals` of the frames in which torch recomputes a checkpoint."""
    # Not by way of `checkpoint` itself, which programs often replace with a function of their own.
    return vars(importlib.import_module("torch.utils.checkpoint"))


# Operators

Operator = Any  # an overload such as aten.add.Tensor, or a higher-order operator such as cond
# A function of (operator, tensor subclasses among the arguments, args, kwargs) that runs the op.
OpHandler = Callable[[Operator, tuple[type, ...], tuple[Any, ...], dict[str, Any]], Any]


def intercepting_ops(handler: OpHandler) -> AbstractContextManager[object]:
    """Return a context in which every op goes through `handler`, in backward passes too."""
    mode: AbstractContextManager[object] = _intercepting_mode()(handler)
    return mode


@functools.cache
def _intercepting_mode() -> type:
    from torch.utils._python_dispatch import TorchDispatchMode

    class InterceptingMode(TorchDispatchMode):
        supports_higher_order_operators = True

        def __init__(self, handler: OpHandler) -> None:
            super().__init__()  # type: ignore[no-untyped-call]
            self.handler = handler

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return self.handler(func, types, args, kwargs or {})

    return InterceptingMode


def op_name(op: Operator) -> str:
    """Return the bare name, such as "add_". A higher-order operator has only a `name()`."""
    return str(getattr(op, "_opname", None) or op.name())


_FOREACH = "_foreach"


def is_foreach(name: str) -> bool:
    """Tell the name of an op that works on lists of tensors, as those of an optimizer do."""
    return name.startswith(_FOREACH)


def plain_name(name: str) -> str:
    """Return "div" for each of "div", "div_" and "_foreach_div_"."""
    return name.removeprefix(_FOREACH).strip("_")


def op_namespace(op: Operator) -> str:
    """Return the library that defines the operator, such as "aten"."""
    return str(op.namespace)


def op_tags(op: Operator) -> list[torch.Tag]:
    """Return the operator's tags. A higher-order operator has none."""
    if isinstance(op, torch._ops.HigherOrderOperator):
        return []
    return list(op.tags)


def is_aten(op: Operator) -> bool:
    """Tell torch's own tensor ops from custom and higher-order ones, and from collectives."""
    return op_namespace(op) == "aten"


def is_collective(op: Operator) -> bool:
    """Tell an op of `torch.distributed`, which may return before it has written its result."""
    return op_namespace(op).endswith(("c10d", "c10d_functional"))


def receiving_parameters(op: Operator) -> list[str]:
    """Return the names of the parameters that a collective fills without reading them.

    Its schema does not mark them, but they are all named for it.
    """
    names = [argument.name for argument in op_arguments(op)]
    if op_name(op).startswith("recv"):
        return names[:1]
    return [name for name in names if name.startswith("out")]


def is_fsdp_frame(frame: FrameType) -> bool:
    """Tell whether the frame runs code of FSDP or FSDP2."""
    return str(frame.f_globals.get("__name__")).startswith("torch.distributed.fsdp.")


def all_reduce_ops() -> list[Operator]:
    """Return a collective of each family: one that works in place, and a functional one."""
    return [torch.ops.c10d.allreduce_.default, torch.ops._c10d_functional.all_reduce.default]


def makes_tensor_from_python(op: Operator) -> bool:
    """Tell the op as which `torch.tensor(...)` reaches the dispatcher."""
    return op is torch.ops.aten.lift_fresh.default


class Argument(NamedTuple):
    """One parameter of an operator, and whether the operator declares that it writes to it."""

    name: str
    is_written: bool


def op_arguments(op: Operator) -> list[Argument]:
    """Return the operator's parameters in order. A higher-order operator declares none."""
    schema = getattr(op, "_schema", None)
    if not schema:
        return []
    return [Argument(argument.name, argument.is_write) for argument in schema.arguments]


def written_parameters(op: Operator) -> list[str]:
    """Return the names of the parameters whose values the operator overwrites."""
    if torch.Tag.inplace_view in op_tags(op):
        return []  # such as `t_`, which changes only the strides
    # Batch norm updates its statistics without declaring it. Each backend has an operator of its
    # own for it, such as `cudnn_batch_norm`, so they are told by their names.
    is_batch_norm = op_name(op).endswith("batch_norm")
    names = []
    for name, is_written in op_arguments(op):
        is_statistic = is_batch_norm and name.startswith("running_")
        if is_written or is_statistic:
            names.append(name)
    return names


def dispatches_itself(kind: type) -> bool:
    """Tell whether a tensor subclass, such as DTensor, turns each op into ops on plain tensors."""
    return getattr(kind, "__torch_dispatch__", None) is not Tensor.__torch_dispatch__


# The compiler


def compiler() -> Any:
    """Return the front end of `torch.compile`. The first call imports it, which takes a second."""
    return importlib.import_module("torch._dynamo")


@functools.cache
def compiled_entry_code() -> CodeType:
    """Return the code through which every compiled function or module is called, in any stance."""
    # Not by compiling something, which turns off the checks of `torch.distributions` for good.
    wrap = compiler().eval_frame._TorchDynamoContext.__call__.__code__
    inner_functions = {code.co_name: code for code in wrap.co_consts if isinstance(code, CodeType)}
    return inner_functions["compile_wrapper"]


def eager_autograd() -> AbstractContextManager[object]:
    """Return a context without compiled autograd, which otherwise takes every thread's passes."""
    compiled_autograd = importlib.import_module("torch._dynamo.compiled_autograd")
    if not compiled_autograd.compiled_autograd_enabled:
        return nullcontext()
    disabled: AbstractContextManager[object] = compiled_autograd._disable()
    return disabled


def compiles_autograd() -> bool:
    """Tell whether compiled autograd is on, by its context manager or by the compiler's setting."""
    compiled_autograd = importlib.import_module("torch._dynamo.compiled_autograd")
    # Every tool warns if this switch has moved, and goes on.
    is_switched_on = getattr(compiled_autograd, "compiled_autograd_enabled", False)
    return bool(is_switched_on or compiler().config.compiled_autograd)


def never_compile_alone(code: CodeType) -> None:
    """Let `torch.compile` inline `code` into a graph, but never start a graph at or below it."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


def compiled_something() -> bool:
    """Tell whether the process holds any code that `torch.compile` has traced."""
    weak_references = compiler().convert_frame.input_codes.seen
    return any(reference() for reference in weak_references)


def forget_compiled_code() -> None:
    """Make compiled functions trace again, since they do not notice a module's first hook."""
    reset = compiler().reset_code_caches
    if compiled_something():
        reset()


@contextmanager
def guarding_on_hooks() -> Iterator[None]:
    """Keep a model with hooks from reusing the graph of a twin that has none."""
    # By hand, since config.patch leaks a context variable at each use in torch 2.13.
    config = compiler().config
    before = config.skip_nnmodule_hook_guards
    config.skip_nnmodule_hook_guards = False
    try:
        yield
    finally:
        config.skip_nnmodule_hook_guards = before


def has_compiler_controls() -> bool:
    """Tell whether the reset and the setting used above exist, without touching either."""
    can_reset = callable(compiler().reset_code_caches)
    return can_reset and isinstance(compiler().config.skip_nnmodule_hook_guards, bool)


def mark_static_address(tensor: Tensor) -> None:
    """Promise the compiler that `tensor` never moves, so that a CUDA graph may write to it."""
    compiler().mark_static_address(tensor, guard=False)


def is_traced(tensor: Tensor) -> bool:
    """Tell whether `tensor` is the compiler's stand-in while it traces forward and backward."""
    from torch._subclasses.functional_tensor import FunctionalTensor

    return isinstance(tensor, FunctionalTensor)


# In a graph node's `meta`: the backward pass is not to check the version of this saved tensor.
_NO_VERSION_CHECK = "saved_tensor_with_no_vc_check"


def allow_writes_in_backward(tensor: Tensor) -> None:
    """Let one compiled backward graph write to `tensor` without making the next one raise.

    No self-check covers the key. Should torch stop reading it, torch's own error comes back.
    """
    from torch.fx.experimental.proxy_tensor import _get_proxies

    for proxy in _get_proxies(tensor):
        proxy.node.meta[_NO_VERSION_CHECK] = True


# Optimizers and gradient scalers


def norm_of_each(tensors: list[Tensor]) -> Iterable[Tensor]:
    """Return the 2-norm of each tensor, from few kernels and one call."""
    return torch._foreach_norm(tensors)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target, in few kernels."""
    torch._foreach_copy_(targets, sources)


@contextmanager
def scaling_off(scaler: torch.amp.GradScaler) -> Iterator[None]:
    """Make `scaler` pass losses and gradients through, without touching what it has counted."""
    was_enabled = scaler._enabled
    scaler._enabled = False
    try:
        yield
    finally:
        scaler._enabled = was_enabled


def has_unscaled(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether `scaler.unscale_(optimizer)` has been called since the last update."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"] is torch.amp.grad_scaler.OptState.UNSCALED
