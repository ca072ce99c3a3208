"""`find_nan` runs a step op by op, and shows each op to the tracker and to the judge of harm."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._core import self_checks, torch_private
from .._core.attachment import eager, takes_hooks
from .._core.patterns import named_modules, require_arguments
from .._core.restore import TrainingState, same_buffers, same_random_state
from .._core.stack import inside_compiled_function
from .finding import Finding
from .harm import Judge
from .locations import Locator
from .ops import Op
from .tracker import Tracker

_CHECKS = (
    self_checks.buffers,
    self_checks.views,
    self_checks.special_tensors,
    self_checks.operators,
    self_checks.operator_traits,
    self_checks.tensors_from_python,
    self_checks.batch_norm_statistics,
    self_checks.backward_ids,
    self_checks.backward_passes,
    self_checks.gradient_seeding,
    self_checks.autograd_nodes,
    self_checks.recomputation_frames,
)


_RAN_EAGERLY = (
    "compiled code ran eagerly, so a fault that appears only under torch.compile would not show"
)


class Investigation(NamedTuple):
    """The root of a fault, if one was found, and what the run could not cover."""

    finding: Finding | None
    unseen: tuple[str, ...]  # each a clause that says what a None does not cover
    unrestored: tuple[str, ...]  # each a clause that says what the step changed for good
    ran_compiled_code_eagerly: bool


class _Run:
    """One run of the step. Each op of it goes through `run_op`."""

    def __init__(self, model: nn.Module, state: TrainingState) -> None:
        modules = named_modules(model, "find_nan")
        self._state = state
        self._locator = Locator(modules)
        self._tracker = Tracker(model, self._locator)
        self.judge = Judge(modules, state, self._tracker, self._locator.gradient_data)
        self._ran_compiled_code = False
        before_step = self._locator.optimizer_steps.before_step
        state.enter_context(register_optimizer_step_pre_hook(before_step))

    def result(self, finding: Finding | None) -> Investigation:
        unseen = (_RAN_EAGERLY,) if self._ran_compiled_code else ()
        return Investigation(finding, unseen, (), self._ran_compiled_code)

    def run_op(self, func: Any, subclasses: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.judge.is_reading:  # the op is our own
            return func(*args, **kwargs)
        if any(map(torch_private.dispatches_itself, subclasses)):
            return NotImplemented  # the subclass goes first, and its ops on plain tensors come here

        op = Op(func, args, kwargs)
        self._locator.note(op)
        self._ran_compiled_code = self._ran_compiled_code or inside_compiled_function()
        self._set_gradients_aside(op)
        self.judge.before_op(op)
        for values in op.written:
            self._state.before_write(values)

        input_origins = self._tracker.before(op)
        try:
            result, outputs = op.run()
        except RuntimeError:
            self.judge.on_failed_op(op)
            raise
        self._tracker.after(op, input_origins, outputs)
        if self._locator.works_on_gradients and not op.targets:
            self._locator.gradient_data.add(outputs)
        self.judge.after_op(op, result)
        return result

    def _set_gradients_aside(self, op: Op) -> None:
        """Find the leaves that are not the model's weights, such as an input with a gradient."""
        if torch_private.backward_id() != torch_private.NO_BACKWARD:
            return
        for tensor in op.tensors:
            if tensor.requires_grad and tensor.is_leaf:
                self._state.add_leaf(tensor)


def find_nan(model: nn.Module, step: Callable[[], object]) -> Finding | None:
    """Run `step()` once, and return the root of any NaN or Inf that does harm, or None.

    `step` does the forward and usually the backward pass. Harm is a bad value in the loss, in a
    gradient, in what `step` returns, or newly in a weight or buffer; values that are masked away
    are ignored. Random state, buffers, gradients, weights and optimizer state are restored.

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
    unwrapped_model = named_modules(model, "find_nan")[""]
    require_arguments(step)
    self_checks.require("find_nan", *_CHECKS)
    if dist.is_available() and dist.is_initialized():
        self_checks.require("find_nan", self_checks.collectives)
    torch_private.compiled_entry_code()  # now, since its first call must not be inside an op
    with same_random_state(), same_buffers(model), eager, TrainingState(model) as state:
        run = _Run(model, state)
        if takes_hooks(unwrapped_model):
            state.enter_context(unwrapped_model.register_forward_hook(run.judge.on_model_output))
        try:
            with torch_private.intercepting_ops(run.run_op):
                result = step()
        except Exception as error:
            finding = run.judge.explain(error)
            if finding is None:
                raise
            return run.result(finding)
        return run.result(run.judge.verdict(result))
