"""`find_nan` runs a step op by op, and shows each op to the tracker and to the judge of harm."""

import gc
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._core import self_checks, torch_private
from .._core.attachment import Hook, eager, takes_hooks
from .._core.nested import tensors
from .._core.patterns import named_modules, require_arguments
from .._core.restore import same_buffers, same_random_state
from .._core.stack import inside_compiled_function
from .elements import all_finite
from .finding import Finding
from .harm import Judge
from .locations import Locator
from .ops import Op, own_ops
from .phases import call_outside_optimizer
from .storages import storages_of
from .tracker import Tracker
from .training_state import TrainingState

_CHECKS = (
    self_checks.buffers,
    self_checks.weights,
    self_checks.views,
    self_checks.special_tensors,
    self_checks.transforms,
    self_checks.operators,
    self_checks.operator_traits,
    self_checks.tensors_from_python,
    self_checks.batch_norm_statistics,
    self_checks.backward_ids,
    self_checks.backward_passes,
    self_checks.gradient_seeding,
    self_checks.autograd_nodes,
    self_checks.recomputation_frames,
    self_checks.compiled_calls,
)


RAN_EAGERLY = (
    "compiled code ran eagerly, so a fault that appears only under torch.compile would not show"
)
_OTHER_THREAD = "part of the step ran on another thread, whose ops are not tracked"
_BAD_COPY = (
    "a tensor that the step made from its updated weights and still holds, such as their average, "
    "which has NaN or Inf in it; leave that part out of the step"
)


class Investigation(NamedTuple):
    """The root of a fault, if one was found, and what the run could not cover."""

    finding: Finding | None
    unseen: tuple[str, ...]  # each a clause that says what a None does not cover
    unrestored: tuple[str, ...]  # each a clause that says what the step changed for good
    ran_compiled_code_eagerly: bool


class _ModuleHook(Hook):
    def __init__(self, fn: Callable[..., None]) -> None:
        self._fn = fn

    def __call__(self, *call: Any) -> None:
        self._fn(*call)


class _Run:
    """One run of the step. Each op of it goes through `run_op`."""

    def __init__(self, modules: dict[str, nn.Module], state: TrainingState) -> None:
        self._state = state
        self._locator = Locator(modules)
        self._tracker = Tracker(modules, self._locator)
        self._judge = Judge(modules, state, self._tracker, self._locator)
        self._thread = threading.get_ident()
        self._ran_compiled_code = False
        weights = [
            weight for weight in modules[""].parameters() if not nn.parameter.is_lazy(weight)
        ]
        self._weight_storages = weakref.WeakSet(storages_of(weights))
        self._weight_shapes = {weight.shape for weight in weights}
        self._has_updated_weights = False
        # Those of them that outlive the restoring are in the hands of the user's code.
        self._bad_copies: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._locator.gradient_data.add(tensors([weight.grad for weight in weights]))
        self._add_hooks(modules)

    def _add_hooks(self, modules: dict[str, nn.Module]) -> None:
        hold, steps = self._state.enter_context, self._locator.optimizer_steps
        self._state.callback(steps.close)
        # We are not told of the step's optimizers, so each is met as it is about to step.
        hold(register_optimizer_step_pre_hook(steps.before_step))
        hold(register_optimizer_step_pre_hook(self._before_optimizer_step))
        hold(register_optimizer_step_post_hook(self._after_optimizer_step))

        # A hook in such a layer would turn off its fused path, which treats masks differently.
        fused = [
            layer for layer in modules.values() if isinstance(layer, nn.TransformerEncoderLayer)
        ]
        unhooked = {id(module) for layer in fused for module in layer.modules()}
        for module in modules.values():
            if id(module) not in unhooked and takes_hooks(module):
                hold(module.register_forward_pre_hook(_ModuleHook(self._note_thread)))
        if takes_hooks(modules[""]):
            hold(modules[""].register_forward_hook(_ModuleHook(self._judge.on_model_output)))

    def run(self, step: Callable[[], object]) -> Finding | None:
        # An accelerator's own thread would number its autograd nodes from 0 again, and we could
        # not tell them from those of the forward pass.
        backward_on_this_thread = torch.autograd.set_multithreading_enabled(mode=False)
        try:
            with backward_on_this_thread, torch_private.intercepting_ops(self.run_op):
                result = call_outside_optimizer(step)  # which may be what called us
        except Exception as error:
            finding = self._judge.explain(error)
            if finding is None:
                raise
            return finding
        return self._judge.verdict(result)

    def report(self, finding: Finding | None) -> Investigation:
        """Call this once the state is restored."""
        unseen = list(self._judge.unseen)
        if self._ran_compiled_code:
            unseen.append(RAN_EAGERLY)
        if self._tracker.sources.other_thread_ran:
            unseen.append(_OTHER_THREAD)
        if self._bad_copies:
            gc.collect()  # since garbage is in nobody's hands
        unrestored = (_BAD_COPY,) if self._bad_copies else ()
        return Investigation(finding, tuple(unseen), unrestored, self._ran_compiled_code)

    def run_op(self, func: Any, subclasses: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if own_ops.depth:
            return func(*args, **kwargs)
        if any(map(torch_private.dispatches_itself, subclasses)):
            return NotImplemented  # the subclass goes first, and its ops on plain tensors come here

        op = Op(func, args, kwargs)
        self._ran_compiled_code = self._ran_compiled_code or inside_compiled_function()
        self._locator.note(op)
        self._state.before_op(op)
        self._judge.before_op(op)
        if self._judge.has_found_harm:
            result, outputs = op.run()
        elif op.is_collective:
            suspects = self._tracker.before_collective(op)
            result, outputs = op.run()
            self._tracker.sources.after_collective(op, result, suspects)
        else:
            result, outputs = self._run_tracked(op)
        self._state.after_op(op, result)
        if self._locator.works_on_gradients:
            self._follow_update(outputs)
        return result

    def _run_tracked(self, op: Op) -> tuple[Any, list[Tensor]]:
        inputs = self._tracker.before(op)
        try:
            result, outputs = op.run()
        except RuntimeError:
            self._judge.on_failed_op(op)
            raise
        self._tracker.after(op, inputs, outputs)
        self._judge.after_op(op, result)
        return result, outputs

    def _follow_update(self, outputs: list[Tensor]) -> None:
        """Follow the gradients into the weights, and those into copies that we cannot restore."""
        self._locator.gradient_data.add(outputs)
        for values in outputs:
            storage = values.untyped_storage()
            if storage in self._weight_storages:
                self._has_updated_weights = True
                continue
            may_be_copy = self._has_updated_weights and values.shape in self._weight_shapes
            if may_be_copy and self._state.is_new(values) and not all_finite(values):
                self._bad_copies.add(storage)

    def _note_thread(self, *call: Any) -> None:
        if threading.get_ident() != self._thread:
            self._tracker.sources.other_thread_ran = True

    def _before_optimizer_step(self, optimizer: Optimizer, *call: Any) -> None:
        self._note_thread()
        with own_ops:
            self._state.add_optimizer(optimizer)
            self._judge.before_optimizer_step(optimizer)

    def _after_optimizer_step(self, optimizer: Optimizer, *call: Any) -> None:
        with own_ops:
            self._judge.after_optimizer_step(optimizer)
            self._bad_copies.difference_update(storages_of(tensors(optimizer.state)))  # restored


def find_nan(model: nn.Module, step: Callable[[], object]) -> Finding | None:
    """Run `step()` once, op by op, and return the root of any NaN or Inf that does harm.

    A value does harm if it reaches the loss, a gradient, a weight, a buffer, an optimizer's state,
    what `step` returns, a decision such as `argmax`, or a check that raises. Values that are masked
    away are ignored. Under DDP, FSDP2 or tensor parallelism, call this on every rank.

    Afterwards the global random state of Python, NumPy and torch is as it was, and so is every
    tensor that the step wrote to or replaced in the model. Python objects, such as an iterator, a
    scheduler, a counter or your own `torch.Generator`, are not rewound. The copies go to a
    temporary file.

    Args:
        model: The model, which gives the modules their names.
        step: A function of no arguments. It runs the forward pass, and may go on to the backward
            pass, clipping and the optimizer's step. For inference, return the result.

    Returns:
        The finding, or `None` if no value did harm.

    Raises:
        ValueError: If `step` did not call the model, run backward or return a tensor.
        OSError: If `TMPDIR` has no room for the trained weights, their gradients and the
            optimizer's state.
        Exception: Whatever `step` raises, unless a NaN or Inf had done harm by then. In that case
            the finding quotes the error.

    Warns:
        RuntimeWarning: If a `None` does not cover the whole step, as with compiled code, or if
            something that the step spoiled could not be restored.

    Examples:
        >>> import torch
        >>> model = nn.Linear(2, 2)
        >>> finding = find_nan(model, lambda: (model(torch.ones(2)) * 0).sqrt().sum().backward())
        >>> finding.op, finding.phase
        ('sqrt', 'backward')
    """
    finding, unseen, unrestored, _ = investigate(model, step)
    if unrestored:
        warnings.warn(f"find_nan could not restore {'; '.join(unrestored)}", RuntimeWarning, 2)
    if finding is None and unseen:
        warnings.warn(f"find_nan found nothing, but {'; '.join(unseen)}", RuntimeWarning, 2)
    return finding


def investigate(model: nn.Module, step: Callable[[], object]) -> Investigation:
    """Do the work of `find_nan`, and return what that would warn of."""
    modules = named_modules(model, "find_nan")
    require_arguments(step)
    self_checks.require("find_nan", *_CHECKS)
    if dist.is_available() and dist.is_initialized():
        self_checks.require("find_nan", self_checks.collectives)
    with same_random_state(), same_buffers(model), eager, TrainingState() as state:
        state.add_model(model)
        run = _Run(modules, state)
        finding = run.run(step)
    return run.report(finding)
