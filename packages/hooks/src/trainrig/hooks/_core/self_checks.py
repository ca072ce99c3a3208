"""Small trials that tell whether this version of torch behaves as `torch_private` expects.

A private name can vanish, which raises, or change its meaning, which does not. If a checkpoint were
no longer recognised, say, `edit` would give wrong gradients without a word. So before a tool relies
on something private it calls `require`, which tries that thing on a tensor of one or two elements.

Each check is named for its subject, returns whether all is well, and passes once per process.
It must neither feel nor touch the program around it. A thread of its own sees to most of that, but
not to global module hooks. So no check calls a module, or registers a child or a buffer.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from . import torch_private
from .stack import backward_calls, frames
from .torch_private import NO_BACKWARD, Checkpoint

Check = Callable[[], bool]

_passed: set[Check] = set()

# Without any wrapper that a program has put around it.
_checkpoint = inspect.unwrap(checkpoint)


class _NoThreadError(Exception):
    """The process may start no thread, as when it is at its limit or shutting down."""


def require(tool: str, *checks: Check) -> None:
    """Raise a RuntimeError that names `tool` and torch's version, unless all checks pass."""
    for check in checks:
        if check in _passed:
            continue
        subject = check.__name__.replace("_", " ")
        try:
            passed = _run_in_new_thread(check)
        except _NoThreadError:
            return  # which says nothing about torch; the next use tries again
        except Exception as error:
            raise unsupported(tool, subject) from error
        if not passed:
            raise unsupported(tool, subject)
        _passed.add(check)


def unsupported(tool: str, subject: str) -> RuntimeError:
    """Return the error for a torch that handles `subject` in a way that we do not know."""
    return RuntimeError(
        f"trainrig.hooks.{tool} cannot work with torch {torch.__version__}, in which the private "
        f"API for {subject} is not as expected; upgrade trainrig-hooks, or use an earlier torch"
    )


def _run_in_new_thread(check: Check) -> bool:
    """Run a check out of reach of the caller's modes, checkpoints and profiler.

    Those are all state of a thread. The caller may be under `inference_mode`, say, where no check
    could run a backward pass.
    """
    # Every tool loads the compiler anyway. Importing it sets up state for the importing thread.
    torch_private.compiler()
    outcome: list[bool | Exception] = []

    def run() -> None:
        try:
            outcome.append(check())
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=run, name="trainrig.hooks self-check")
    with torch_private.eager_autograd():
        try:
            thread.start()
        except RuntimeError as error:
            raise _NoThreadError from error
        thread.join()
    (result,) = outcome
    if isinstance(result, Exception):
        raise result
    return result


def _leaf() -> Tensor:
    return torch.ones(1, device="cpu", requires_grad=True)


class _Double(torch.autograd.Function):
    """Doubles a tensor, and calls `visit(ctx)` from inside its forward and its backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, visit: Callable[[Any], object]) -> Tensor:
        ctx.visit = visit
        visit(ctx)
        return x * 2

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.visit(ctx)
        return gradient * 2, None


_visit_custom_function: Callable[[Tensor, Callable[[Any], object]], Tensor] = _Double.apply


# Modules


def submodules() -> bool:
    """What we read as a module's children is what torch lists, a shared one under both names."""
    parent, shared = nn.Identity(), nn.Identity()
    torch_private.children(parent).update(a=shared, b=shared)
    return list(dict(parent.named_modules(remove_duplicate=False))) == ["", "a", "b"]


def buffers() -> bool:
    """What we read as a module's buffers is what torch lists."""
    module = nn.Identity()
    torch_private.buffer_table(module)["cache"] = torch.ones(1, device="cpu")
    return list(dict(module.named_buffers())) == ["cache"]


def hook_order() -> bool:
    """A hook can take the place of one that was removed."""
    module = nn.Identity()
    original = module.register_forward_hook(print)
    later = module.register_forward_hook(print)
    original.remove()
    stand_in = module.register_forward_hook(print)
    torch_private.keep_order(module, stand_in.id, original.id)
    return list(stand_in.hooks_dict_ref() or ()) == [stand_in.id, later.id]


# Tensors


def views() -> bool:
    """A view knows its base, and a write to it shows in the base's version."""
    base = torch.ones(2, device="cpu")
    before = torch_private.version(base)
    view = base[:1].add_(1)
    return torch_private.view_base(view) is base and torch_private.version(base) > before


def special_tensors() -> bool:
    """Sparse values can be read, and plain code is not taken for a transform or a trace."""
    dense = torch.ones(1, device="cpu")
    if torch_private.is_batched(dense) or torch_private.transforming() or torch_private.tracing():
        return False
    return torch_private.sparse_values(dense.to_sparse()).tolist() == [1]


def gradient_hooks() -> bool:
    """The hooks that we fill in by hand are those that `register_hook` uses."""
    tensor = _leaf() * 2
    hooks = torch_private.gradient_hooks(tensor)
    tensor.register_hook(print)
    return list(hooks.values()) == [print]


# Backward passes


def backward_ids() -> bool:
    """No backward pass is reported outside one."""
    return torch_private.backward_id() == NO_BACKWARD


def backward_passes() -> bool:
    """A hook can tell that a pass is running, read its ends, and wait for it to finish."""
    x = _leaf()
    y = x * 2
    seen: list[object] = []

    def hook(gradient: Tensor) -> None:
        (call,) = backward_calls(threading.get_ident())
        seen.append(torch_private.backward_id() != NO_BACKWARD)
        seen.append(torch_private.backward_ends(call))
        torch_private.after_backward(lambda: seen.append("end"))

    y.register_hook(hook)
    y.backward(retain_graph=True)
    torch.autograd.grad(y, x)
    return seen == [True, ([y], []), "end", True, ([y], [x]), "end"]


def gradient_seeding() -> bool:
    """The loss can be told by the op that makes its gradient."""
    seeding = torch_private.gradient_seeding_code()
    seeds = []

    def handler(op: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if any(frame.f_code is seeding for frame in frames()):
            seeds.append(torch_private.op_name(op))
        return op(*args, **kwargs)

    loss = _leaf() * 2
    with torch_private.intercepting_ops(handler):
        loss.backward()
    return "ones_like" in seeds


def autograd_nodes() -> bool:
    """A node of the backward pass can be traced to the op or the custom Function that made it."""
    base = _leaf() * 2
    if torch_private.node_number(base.grad_fn) != torch_private.newest_node_number():
        return False
    base[:1].add_(1)
    if not torch_private.is_view_write(base.grad_fn):
        return False

    seen: list[object] = []

    def visit(context: Any) -> None:
        node = torch_private.running_node()
        if node is not None:
            seen.append(torch_private.custom_function_of(node))
            seen.append(node is context)

    _visit_custom_function(base, visit).backward()
    return seen == [_Double, True]


# Gradient checkpointing


def _unless_checkpoint_is_replaced(check: Check) -> Check:
    """Pass `check` untried if a program has put a function of its own in place of `checkpoint`.

    Some force one kind of checkpoint that way, or none. A trial would then blame torch.
    """

    @functools.wraps(check)
    def guarded() -> bool:
        home = getattr(_checkpoint, "__module__", None) or ""
        return not home.startswith("torch.") or check()

    return guarded


@_unless_checkpoint_is_replaced
def checkpoint_detection() -> bool:
    """Both kinds of checkpoint give a sign that they may enclose a call."""
    signs = []

    def body(x: Tensor) -> Tensor:
        signs.append(torch_private.has_saved_tensor_hooks())
        return x

    _checkpoint(body, _leaf(), use_reentrant=False, preserve_rng_state=False)
    _visit_custom_function(_leaf(), lambda _: signs.append(torch_private.inside_custom_function()))
    return signs == [True, True] and not torch_private.may_be_checkpointed()


@_unless_checkpoint_is_replaced
def non_reentrant_checkpoints() -> bool:
    """Such a checkpoint is found, and recomputes with the function that we give it."""

    def find() -> list[Checkpoint]:
        return list(torch_private.non_reentrant_checkpoints(torch_private.pack_hooks()))

    return _recomputation_can_be_wrapped(find, use_reentrant=False)


@_unless_checkpoint_is_replaced
def reentrant_checkpoints() -> bool:
    """Such a checkpoint is found, and recomputes with the function that we give it."""

    def find() -> list[Checkpoint]:
        return list(torch_private.reentrant_checkpoints(frames()))

    return _recomputation_can_be_wrapped(find, use_reentrant=True)


def _recomputation_can_be_wrapped(
    find: Callable[[], list[Checkpoint]], *, use_reentrant: bool
) -> bool:
    calls = []

    def body(x: Tensor) -> Tensor:
        if torch_private.backward_id() != NO_BACKWARD:
            calls.append("recomputation")
            return x.exp()
        ((owner, attribute),) = find()
        recompute = getattr(owner, attribute)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # A replay starts by counting these, under either kind of checkpoint.
            torch_private.pack_hooks()
            calls.append("wrapper")
            return recompute(*args, **kwargs)

        setattr(owner, attribute, wrapper)
        return x.exp()

    _checkpoint(body, _leaf(), use_reentrant=use_reentrant, preserve_rng_state=False).backward()
    return calls == ["wrapper", "recomputation"]


@_unless_checkpoint_is_replaced
def recomputation_frames() -> bool:
    """The stack shows that a checkpoint is recomputing."""
    namespace = torch_private.checkpointing_globals()
    seen = []

    def body(x: Tensor) -> Tensor:
        if torch_private.backward_id() != NO_BACKWARD:
            seen.append(any(frame.f_globals is namespace for frame in frames()))
        return x.exp()

    _checkpoint(body, _leaf(), use_reentrant=False, preserve_rng_state=False).backward()
    return seen == [True]


# Operators and the compiler


def operators() -> bool:
    """Ops can be intercepted, and give their names and what they write to."""
    seen = []

    def handler(op: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        seen.append((torch_private.op_name(op), torch_private.op_arguments(op)[:2]))
        return op(*args, **kwargs)

    x = torch.ones(1, device="cpu")
    with torch_private.intercepting_ops(handler):
        x.add_(x)
    expected = [("add_", [("self", True), ("other", False)])]
    return seen == expected and not torch_private.dispatches_itself(nn.Parameter)


def compiled_code() -> bool:
    """The compiler has what a watch needs of it. A real compilation would take too long."""
    tensor = torch.ones(1, device="cpu")
    torch_private.never_compile_alone(compiled_code.__code__)
    torch_private.compiled_something()
    torch_private.allow_writes_in_backward(tensor)
    return torch_private.has_compiler_controls() and not torch_private.is_traced(tensor)
