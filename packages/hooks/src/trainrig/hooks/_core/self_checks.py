"""Small trials that tell whether this version of torch behaves as `torch_private` expects.

A private name can vanish, which raises, or change its meaning, which does not. If a checkpoint were
no longer recognised, say, `edit` would give wrong gradients without a word. So before a tool relies
on something private it calls `require`, which tries that thing on a tensor of one or two elements.

Each check is named for its subject, returns whether all is well, and passes once per process.
It must neither feel nor touch the program around it. A thread of its own sees to most of that, but
not to global module hooks. So no check calls a module, or registers a child or a buffer.

A check that cannot run says nothing about torch. The tool then goes ahead, after a warning.
"""

import contextlib
import inspect
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from . import torch_private
from .stack import backward_calls, frames
from .torch_private import NO_BACKWARD, Checkpoint

Check = Callable[[], bool]

_passed: set[Check] = set()
# Those that could not run, and never will. Some are asked for at every call of a module.
_given_up: set[Check] = set()
_warnings_given: set[str] = set()  # by their causes

# Without any wrapper that a program has put around it with `functools.wraps`.
_checkpoint = inspect.unwrap(torch.utils.checkpoint.checkpoint)


class _NoThreadError(Exception):
    """The process may start no thread, as when it is at its limit or shutting down."""


class _ReplacedError(Exception):
    """The program has replaced the part of torch that a check would try. The text says which."""


def require(tool: str, *checks: Check) -> None:
    """Raise a RuntimeError that names `tool` and torch's version, if a check fails."""
    for check in checks:
        if check in _passed or check in _given_up:
            continue
        subject = check.__name__.replace("_", " ")
        with _without_compiled_autograd(tool):
            try:
                passed = _run_in_new_thread(check)
            except _NoThreadError:
                _warn_of_skipped_check(tool, subject, "the process can start no thread")
                return  # the next use tries again
            except _ReplacedError as error:
                _warn_of_skipped_check(tool, subject, str(error))
                _given_up.add(check)
                continue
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


def _warn_of_skipped_check(tool: str, subject: str, cause: str) -> None:
    message = (
        f"trainrig.hooks.{tool} could not check the private API for {subject} in torch "
        f"{torch.__version__}, since {cause}; if that API has changed, results may be wrong"
    )
    _warn_once(message, cause=cause)


def _warn_once(message: str, *, cause: str) -> None:
    if cause in _warnings_given:
        return
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    # Only now, so that a program that makes warnings errors is stopped at every attempt.
    _warnings_given.add(cause)


def _without_compiled_autograd(tool: str) -> contextlib.AbstractContextManager[object]:
    """Return `eager_autograd`. Every check goes through it, so its loss must not be an error."""
    # Every tool loads the compiler anyway. Importing it sets up state for the importing thread,
    # which must therefore be the caller's.
    torch_private.compiler()
    try:
        return torch_private.eager_autograd()
    except (ImportError, AttributeError):
        message = (
            f"trainrig.hooks.{tool} cannot pause compiled autograd in torch {torch.__version__}; "
            "if you use it, it will also compile the tiny backward passes of our self-checks"
        )
        _warn_once(message, cause="compiled autograd")
        return contextlib.nullcontext()


def _run_in_new_thread(check: Check) -> bool:
    """Run a check out of reach of the caller's modes, checkpoints and profiler.

    Those are all state of a thread. The caller may be under `inference_mode`, say, where no check
    could run a backward pass.
    """
    outcome: list[bool | Exception] = []

    def run() -> None:
        try:
            outcome.append(check())
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=run, name="trainrig.hooks self-check")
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


def weights() -> bool:
    """What we read as a module's weights is what torch lists."""
    module = nn.Identity()
    torch_private.weight_table(module)["scale"] = nn.Parameter(torch.ones(1, device="cpu"))
    return list(dict(module.named_parameters())) == ["scale"]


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
    """Sparse values can be read, and a plain tensor is not taken for a batch of gradients."""
    dense = torch.ones(1, device="cpu")
    if torch_private.is_batched(dense):
        return False
    return torch_private.sparse_values(dense.to_sparse()).tolist() == [1]


def transforms() -> bool:
    """Plain code is not taken for a transform or a trace."""
    return not (torch_private.transforming() or torch_private.tracing())


def pausing_transforms() -> bool:
    """Code inside `vmap` can step out of it, and read the whole batch."""
    shapes = []

    def look(row: Tensor) -> Tensor:
        with torch_private.outside_transforms():
            shapes.append(torch.func.debug_unwrap(row).neg().shape)
        return row

    torch.vmap(look)(torch.ones(2, 1, device="cpu"))
    return shapes == [(2, 1)]


def fused_norms() -> bool:
    """One call gives the norm of each of several tensors."""
    tensors = [torch.ones(size, device="cpu") for size in (1, 4)]
    return list(map(float, torch_private.norm_of_each(tensors))) == [1, 2]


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


_Body = Callable[[Tensor], Tensor]


def _is_from_torch(function_or_class: object) -> bool:
    home = getattr(function_or_class, "__module__", None) or ""
    return home.startswith("torch.")


def _run_reentrant(body: _Body) -> Tensor:
    """Run `body` on a leaf, under torch's own reentrant checkpoint."""
    # Not through `checkpoint`, which some programs replace to force one kind, or none.
    function: Any = torch.utils.checkpoint.CheckpointFunction
    if not _is_from_torch(function):
        raise _ReplacedError("torch.utils.checkpoint.CheckpointFunction has been replaced")
    preserve_rng_state = False
    output: Tensor = function.apply(body, preserve_rng_state, _leaf())
    return output


def _run_non_reentrant(body: _Body) -> Tensor:
    """Run `body` on a leaf, under torch's own non-reentrant checkpoint."""
    x = _leaf()
    if _is_from_torch(_checkpoint):
        output: Tensor = _checkpoint(body, x, use_reentrant=False, preserve_rng_state=False)
        return output

    # The replacement may force the other kind, or none, and a trial of it would then blame torch.
    # So we do what `checkpoint` does. The tools themselves have no need of that private name.
    try:
        steps = torch_private.non_reentrant_steps(lambda: body(x))
    except (AttributeError, TypeError) as error:
        raise _ReplacedError("torch.utils.checkpoint.checkpoint has been replaced") from error
    next(steps)
    try:
        return body(x)
    finally:
        next(steps, None)


def checkpoint_detection() -> bool:
    """Both kinds of checkpoint give a sign that they may enclose a call."""
    signs = []

    def body(x: Tensor) -> Tensor:
        signs.append(torch_private.has_saved_tensor_hooks())
        return x

    # These come first, so that they are tried even if the non-reentrant kind cannot be.
    _visit_custom_function(_leaf(), lambda _: signs.append(torch_private.inside_custom_function()))
    if signs != [True] or torch_private.may_be_checkpointed():
        return False
    _run_non_reentrant(body)
    return signs == [True, True]


def non_reentrant_checkpoints() -> bool:
    """Such a checkpoint is found, and recomputes with the function that we give it."""

    def find() -> list[Checkpoint]:
        return list(torch_private.non_reentrant_checkpoints(torch_private.pack_hooks()))

    return _recomputation_can_be_wrapped(_run_non_reentrant, find)


def reentrant_checkpoints() -> bool:
    """Such a checkpoint is found, and recomputes with the function that we give it."""

    def find() -> list[Checkpoint]:
        return list(torch_private.reentrant_checkpoints(frames()))

    return _recomputation_can_be_wrapped(_run_reentrant, find)


def _recomputation_can_be_wrapped(
    run_checkpointed: Callable[[_Body], Tensor], find: Callable[[], list[Checkpoint]]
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

    run_checkpointed(body).backward()
    return calls == ["wrapper", "recomputation"]


def recomputation_frames() -> bool:
    """The stack shows that a checkpoint is recomputing."""
    namespace = torch_private.checkpointing_globals()
    seen = []

    def body(x: Tensor) -> Tensor:
        if torch_private.backward_id() != NO_BACKWARD:
            seen.append(any(frame.f_globals is namespace for frame in frames()))
        return x.exp()

    _run_non_reentrant(body).backward()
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


def operator_traits() -> bool:
    """Operators carry the namespace and the tags by which `find_nan` decides how to rerun them."""
    aten = torch.ops.aten
    examples = {
        torch.Tag.pointwise: aten.add_.Tensor,
        torch.Tag.nondeterministic_seeded: aten.rand.default,
        torch.Tag.inplace_view: aten.t_.default,
    }
    for tag, op in examples.items():
        if not torch_private.is_aten(op) or tag not in torch_private.op_tags(op):
            return False
    return True


def tensors_from_python() -> bool:
    """`torch.tensor` reaches the dispatcher as the op that we take for it."""
    seen = []

    def handler(op: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        seen.append(torch_private.makes_tensor_from_python(op))
        return op(*args, **kwargs)

    with torch_private.intercepting_ops(handler):
        torch.tensor(1.0, device="cpu")
    return any(seen)


def batch_norm_statistics() -> bool:
    """The running mean and variance count among what batch norm overwrites."""
    written_ids = set()

    def handler(op: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        written_names = torch_private.written_parameters(op)
        for parameter, value in zip(torch_private.op_arguments(op), args, strict=False):
            if parameter.name in written_names:
                written_ids.add(id(value))
        return op(*args, **kwargs)

    batch = torch.ones(1, 1, 2, device="cpu")
    mean = batch.new_zeros(1)
    variance = batch.new_ones(1)
    with torch_private.intercepting_ops(handler):
        nn.functional.batch_norm(batch, mean, variance, training=True)
    return id(mean) in written_ids and id(variance) in written_ids


def collectives() -> bool:
    """Both families of collective are recognised. None is run, as that needs the other ranks."""
    return all(map(torch_private.is_collective, torch_private.all_reduce_ops()))


def compiled_code() -> bool:
    """The compiler has what a watch needs of it. A real compilation would take too long."""
    tensor = torch.ones(1, device="cpu")
    torch_private.never_compile_alone(compiled_code.__code__)
    torch_private.compiled_something()
    torch_private.mark_static_address(tensor)
    torch_private.allow_writes_in_backward(tensor)
    torch_private.compiles_autograd()
    return torch_private.has_compiler_controls() and not torch_private.is_traced(tensor)


def compiled_calls() -> bool:
    """The function that calls compiled code is where we look for it on the stack."""
    return bool(torch_private.compiled_entry_code())
