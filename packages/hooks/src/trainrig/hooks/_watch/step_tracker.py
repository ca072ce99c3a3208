"""What a watch does in eager code: it follows each step, and records its tensors in order.

There is no hook for "a step begins" or "a backward pass begins". Both are inferred, from the first
module call after a weight got its gradient, and from the first gradient with a new `backward_id`.
"""

import enum
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from .._core import self_checks, torch_private
from .._core.nested import tensors, tensors_among, tensors_by_path
from .._core.stack import backward_calls
from .._core.torch_private import NO_BACKWARD
from .._health.sampler import Sampler
from .compiled import CompiledReport
from .cuda_graphs import is_capturing
from .event_log import EventLog
from .events import INPUT_GRAD, MODEL_INPUT, OUTPUT, OUTPUT_GRAD, OUTSIDE, Moment, Subject
from .gradient_hooks import WeightHook, expect_gradient
from .model_state import ModelState, Owner, WeightPlace, Weights, stamp

_LOSS = [Subject(OUTSIDE, OUTPUT)]
_MOST_CONCURRENT_PASSES = 64
# For checks in the middle of a step. An Inf in this state stays, and so is found late but surely.
_STEPS_PER_OPTIMIZER_STATE = 16


class _Stage(enum.Enum):
    """The latest thing to have happened to the weights, which tells when to record them again."""

    RECORDED = enum.auto()  # at the start of a forward pass
    AWAITING_UPDATE = enum.auto()  # a backward pass has run
    UNKNOWN = enum.auto()  # an update by hand may come at any time, and leaves no sign
    UPDATED = enum.auto()  # by an optimizer
    UPDATE_RECORDED = enum.auto()  # by a check


class WatchedModule:
    """A module's number, and its subjects, worked out once and not at each call."""

    __slots__ = ("as_consumer", "as_output", "as_producer", "number")

    def __init__(self, number: int) -> None:
        self.number = number
        self.as_output = [Subject(number, OUTPUT, may_be_mask=True)]
        self.as_producer = Subject(number, OUTPUT_GRAD)
        self.as_consumer = Subject(number, INPUT_GRAD)


class _ForwardPass:
    """One call of the model, or a run of calls of its parts if the model itself is not called."""

    def __init__(self, moment: Moment, backward_passes: int, *, is_model_call: bool) -> None:
        self.moment = moment
        self.backward_passes = backward_passes  # how many had begun before it
        self.is_model_call = is_model_call
        self.first_module: WatchedModule | None = None  # to return


class _ThreadState(threading.local):
    forward: _ForwardPass | None = None  # that is running
    calls_model = False  # which a device's backward thread does not


class StepTracker:
    """The state that all hooks of one watch share. They call its `on_...` methods."""

    def __init__(self, log: EventLog, report: CompiledReport, sampler: Sampler) -> None:
        self.log = log
        self.report = report
        self.sampler = sampler
        self.state = ModelState(log)
        self.has_several_sites = False
        # Hooks the modules and weights that have replaced others, and returns the new weights.
        self.follow_model: Callable[[], Weights] = list
        self._closed = False
        self._saw_transform = False
        self._local = _ThreadState()
        self._training_thread = threading.get_ident()

        self._step = 0
        self._calls = 0
        self._backward_passes = 0
        self._is_counted = True  # False once a step has run with no Python that we could hook
        self._forward = self._backward = log.begin_moment(step=-1, call=-1)  # the latest of each
        self._awaits_backward = False  # whether a forward pass began after the last backward pass
        self._step_has_gradients = False
        self._stage = _Stage.UNKNOWN
        self._gradients_are_news = True  # False once they are spent, or a check has raised for them
        self._optimizer_state_step = 0  # when that was last recorded

        self._backward_id = NO_BACKWARD  # of the latest hook
        self._outer_backward_ids: deque[int] = deque(maxlen=_MOST_CONCURRENT_PASSES)
        # The versions of the report's cells when we last looked; 0 until compiled code has run.
        self._forward_version = 0
        self._weights_version = 0

    def close(self) -> None:
        """Unhook the weights. Hooks in graphs that have yet to run backward do nothing from now."""
        self._closed = True
        self.follow_model = list
        self.state.set_owners([])

    def saw_anything(self) -> bool:
        """Tell whether any module's hook has run, in eager or in compiled code."""
        compiled = torch_private.version(self.report.forward)
        return bool(self.sampler.steps or compiled or self._backward_passes or self._saw_transform)

    # The forward pass

    def on_model_call(self, args: Any, kwargs: Any) -> None:
        """Begin a forward pass, and record the batch."""
        if _is_first_run():
            self._begin_forward(args, kwargs, is_model_call=True)

    def on_model_return(self) -> None:
        """End the forward pass."""
        forward = self._local.forward
        if forward and _is_first_run():
            if self._compiled_code_ran():
                self._collect_forward(forward.moment)
            self._local.forward = None

    def on_call(self, module: WatchedModule, args: Any, kwargs: Any, output: Any) -> None:
        """Record a module's outputs, and hook their gradients and its inputs'. This is hot."""
        if torch_private.tracing():
            return
        if torch_private.transforming():
            self._record_transformed(module, output)
            return
        # A checkpoint's recomputation is not recorded again, but its gradients are.
        moment = None
        if torch_private.backward_id() == NO_BACKWARD:
            forward = self._local.forward
            if forward is None or not forward.is_model_call or forward.first_module is None:
                forward = self._find_forward(module, args, kwargs)
            moment = forward.moment
            if torch_private.version(self.report.forward) != self._forward_version:
                self._collect_forward(moment)

        outputs = (output,) if type(output) is Tensor else tensors(output)
        if self.sampler.active:
            self.sampler.on_outputs(module.number, outputs)
        for tensor in outputs:
            hook = None
            if tensor.requires_grad:
                hook = expect_gradient(tensor, module.as_producer, self)
            if moment and (hook is None or hook.needs_reduction(tensor)):
                self.log.record(tensor, module.as_output, moment)

        takes_one_tensor = not kwargs and len(args) == 1 and type(args[0]) is Tensor
        for tensor in args if takes_one_tensor else tensors_among((*args, *kwargs.values())):
            if tensor.requires_grad and tensor is not output:
                expect_gradient(tensor, module.as_consumer, self)

    def _record_transformed(self, module: WatchedModule, output: Any) -> None:
        """Record the values behind an output under `vmap` or `torch.func.grad`."""
        self_checks.require("watch", self_checks.pausing_transforms)
        forward = self._local.forward
        if forward and forward.is_model_call:
            moment = forward.moment
        else:
            moment = self.log.begin_moment(self._step, self._calls, is_counted=False)
        self._saw_transform = True
        with torch_private.outside_transforms():
            for tensor in tensors(output):
                self.log.record(torch.func.debug_unwrap(tensor), module.as_output, moment)

    def _find_forward(self, module: WatchedModule, args: Any, kwargs: Any) -> _ForwardPass:
        """Return the forward pass that a module's call belongs to, which it may begin.

        Programs such as PEFT's `generate` call parts of the model, and never the model itself. A
        new forward pass then shows in a backward pass, or in the first module's next call.
        """
        forward = self._local.forward
        if forward and not forward.is_model_call:
            follows_backward = forward.backward_passes != self._backward_passes
            if follows_backward or module is forward.first_module:
                forward = None
        if forward is None:
            forward = self._begin_forward(args, kwargs, is_model_call=False)
        if forward.first_module is None:
            forward.first_module = module
            self._begin_sample(forward, module)
        return forward

    def _begin_forward(self, args: Any, kwargs: Any, *, is_model_call: bool) -> _ForwardPass:
        with self.log.lock:
            self._notice_compiled_autograd()
            self.follow_model()
            self._record_updated_state()
            moment = self._next_forward_moment()
            forward = _ForwardPass(moment, self._backward_passes, is_model_call=is_model_call)
        self._local.forward = forward
        self._local.calls_model = True
        if torch.is_grad_enabled():
            self._training_thread = threading.get_ident()

        by_name = {f"args[{index}]": value for index, value in enumerate(args)} | kwargs
        for (name, *keys), tensor in tensors_by_path(by_name).items():
            if tensor.is_floating_point() or tensor.is_complex():
                name += "".join(f"[{key!r}]" for key in keys)
                subject = Subject(OUTSIDE, MODEL_INPUT, name, may_be_mask=True)
                self.log.record(tensor, [subject], moment)
        return forward

    def _next_forward_moment(self) -> Moment:
        if self._step_has_gradients:
            self._step += 1
            self._step_has_gradients = False
        self._forward = self.log.begin_moment(self._step, self._calls, is_counted=self._is_counted)
        self._calls += 1
        self._awaits_backward = True
        return self._forward

    def _begin_sample(self, forward: _ForwardPass, first_module: WatchedModule) -> None:
        compiled = torch_private.version(self.report.forward) != self._forward_version
        # The "eager" backend leaves no sign of having run, except that no layer's hook was called.
        if not compiled and first_module.number == 0 and self.has_several_sites:
            compiled = torch_private.compiled_something()
        if compiled:
            self._collect_forward(forward.moment)

        possible = not compiled and not is_capturing()
        with self.log.lock:
            self.sampler.begin_call(self._step, possible=possible, is_whole=forward.is_model_call)
            if self.sampler.sampled_step == self.sampler.steps:
                self.state.sample_weights(self.sampler)

    # The backward pass

    def on_gradient(self, gradient: Tensor, subjects: list[Subject]) -> None:
        """Record the gradient of a module's input or output. This is hot."""
        if self._closed:
            return
        if torch_private.backward_id() != self._backward_id:
            self._enter_backward()
        if self._forward_version:  # a compiled part of the model may have run just before
            self.log.collect(self.report.backward, self._backward)
        self.log.record(gradient, subjects, self._backward)

    def on_weight_gradient(self, place: WeightPlace, weight: Tensor) -> None:
        """Record a weight's gradient, before any other rank's is mixed in. This is hot."""
        if torch_private.backward_id() != self._backward_id:
            self._enter_backward()
        self._step_has_gradients = self.log.history.has_trained = True
        gradient = weight.grad
        if gradient is None or not place.is_watched:
            return
        # FSDP2 calls the hook of a shard itself, once it has averaged the gradient.
        if place.full_weight_id not in (None, id(weight)):
            self.log.record(gradient, place.as_final_gradient, self._state_moment())
            return
        self.log.record(gradient, place.as_gradient, self._backward)
        place.gradient_stamp = stamp(gradient)
        if self.sampler.training_step == self._step:
            self.sampler.on_weight_gradient(place.module, weight, gradient)

    def _enter_backward(self) -> None:
        """Tell a new backward pass from the inner pass of a checkpoint, or a return from one."""
        self._backward_id = backward_id = torch_private.backward_id()
        if backward_id == NO_BACKWARD or backward_id in self._outer_backward_ids:
            return
        # Not before now, since a process that has run a backward pass can no longer fork safely.
        self_checks.require("watch", self_checks.backward_passes)

        thread = threading.get_ident()
        calls = backward_calls(thread)
        # On an accelerator, this is the device's thread, and the user's pass began in another.
        if not self._local.calls_model and thread != self._training_thread:
            calls += backward_calls(self._training_thread)
        is_inner = len(calls) > 1
        if not is_inner:
            self._outer_backward_ids.append(backward_id)
        # The first gradient of all may come from inside a checkpoint.
        if not is_inner or self._awaits_backward:
            roots = torch_private.backward_ends(calls[-1]).roots if calls else []
            with self.log.lock:
                self._begin_backward(roots)
        if torch_private.compiled_something():
            torch_private.after_backward(self._end_compiled_backward)

    def _begin_backward(self, roots: list[Tensor]) -> None:
        """Record the loss, after what compiled code reported of the forward pass."""
        # A lazy module has its weights only now, and traced hooks have not looked for new ones.
        if not (self._backward_passes and self._awaits_backward):
            self.follow_model()
        if torch_private.compiled_something():
            # If the model's own hooks were traced too, this is the first that we hear of the step.
            has_run = self._compiled_code_ran() or not self.sampler.steps
            if has_run and not self._awaits_backward:
                self._record_updated_state()
                self._next_forward_moment()
            self._collect_forward(self._forward)
        for root in roots:
            if root.numel() == 1:
                self.log.record(root, _LOSS, self._forward)
        self._next_backward_moment()

    def _next_backward_moment(self) -> None:
        call = self._forward.call
        self._backward = self.log.begin_moment(self._step, call, is_counted=self._is_counted)
        self._backward_passes += 1
        self._awaits_backward = False
        self._stage = _Stage.AWAITING_UPDATE
        self._gradients_are_news = True

    def _end_compiled_backward(self) -> None:
        self._compiled_code_ran()  # so that the next step does not take a recomputation for its own
        self.log.collect(self.report.backward, self._backward)

    # Compiled code

    def _compiled_code_ran(self) -> bool:
        """Tell whether a compiled forward pass has run since we last asked."""
        seen = self._forward_version
        self._forward_version = torch_private.version(self.report.forward)
        return seen != self._forward_version

    def _collect_forward(self, moment: Moment) -> None:
        self._compiled_code_ran()
        self.log.collect(self.report.inputs, moment)
        self.log.collect(self.report.forward, moment)

    def _notice_compiled_autograd(self) -> None:
        """Catch up with a backward pass whose hooks were all traced, if one has run."""
        version = torch_private.version(self.report.weights)
        if version == self._weights_version:
            return
        self._weights_version = version
        if not self._awaits_backward:
            self._is_counted = False
            self._next_forward_moment()
        self._collect_forward(self._forward)
        self._next_backward_moment()
        self._step_has_gradients = self.log.history.has_trained = True
        self.log.collect(self.report.backward, self._backward)
        self.log.collect(self.report.weights, self._backward)

    # Between the passes

    def hook_new_weights(self, owners: list[Owner] | None = None) -> Weights:
        """Hook the trained weights that have no hook yet, and return them."""
        return self.state.hook_new_weights(partial(WeightHook, self), owners)

    def on_full_weights(self, owner: Owner) -> None:
        """Hook the weights that FSDP2 has gathered for a module's call."""
        with self.log.lock:
            self.hook_new_weights([owner])
        for place, weight in self.state.weights([owner]):
            place.full_weight_id = id(weight)

    def on_update(self, optimizer: Optimizer) -> None:
        """Note an optimizer's step, and record its gradients if other ranks have had a part."""
        with self.log.lock:
            self._notice_compiled_autograd()
            if not self.state.adopt(optimizer):
                return
            self._stage = _Stage.UPDATED
            # What replays found is read only at a check, and must not come after its effects.
            if self.log.captured.exist:
                return
            self._gradients_are_news = False
            # With one process, what spoils a gradient after its backward pass is the optimizer's
            # phase, and the weights will show it.
            if _is_distributed():
                weights, moment = self.state.weights_of(optimizer), self._state_moment()
                self.state.record_final_gradients(weights, moment, if_changed=False)

    def before_check(self, *, is_last: bool) -> None:
        """Record all that compiled code has reported, and the state of the model."""
        with self.log.lock:
            self._notice_compiled_autograd()
            self.log.collect_replays(self._step)
            # Between backward and the optimizer's step, the state has just been recorded. Any other
            # check may come before a checkpoint is saved, and takes nothing on trust.
            is_mid_step = self._stage is _Stage.AWAITING_UPDATE and self.state.knows_optimizer()
            if is_mid_step and not is_last and self._trusts_stamps():
                self._record_changed_state()
            else:
                self._record_whole_state()

            if self._stage is _Stage.AWAITING_UPDATE:
                self._stage = _Stage.UNKNOWN
            elif self._stage is _Stage.UPDATED:
                self._stage = _Stage.UPDATE_RECORDED

    def _record_changed_state(self) -> None:
        weights = self.state.weights()
        if not self.state.are_as_recorded(weights):
            self._record_whole_state()
            return
        self.state.record_final_gradients(weights, self._state_moment(), if_changed=True)
        self._collect_uncounted_steps()
        self.state.record_buffers(self._state_moment())
        if self._step >= self._optimizer_state_step + _STEPS_PER_OPTIMIZER_STATE:
            self._record_optimizer_state()

    def _record_whole_state(self) -> None:
        # Compiled code may have run with no Python around it. Weights that an update has ruined
        # are the cause of what it found. Other bad weights are the effect.
        if self._stage is _Stage.RECORDED or self.log.captured.exist:
            self._collect_uncounted_steps()

        new_weights, weights = self.follow_model(), self.state.weights()
        # A graph that was captured before the watch began makes gradients with no hook at all.
        is_unhooked = self._gradients_are_news and not self._backward_passes
        unhooked = weights if is_unhooked else new_weights
        self.state.record_unhooked_gradients(unhooked, self._state_moment())

        moment = self._state_moment()
        if self._gradients_are_news and not is_unhooked:
            self.state.record_final_gradients(weights, moment, if_changed=False)
        self.state.record_weights(weights, moment, frozen_too=True)
        self._collect_uncounted_steps()
        self.state.record_buffers(self._state_moment())
        self._record_optimizer_state()

    def _record_optimizer_state(self) -> None:
        self._optimizer_state_step = self._step
        # It is not read in every step, so the step in which it went bad is not known.
        self.state.record_optimizer_state(self._state_moment()._replace(is_counted=False))

    def _trusts_stamps(self) -> bool:
        """Tell whether a write to a tensor changes its version. Collectives and replays do not."""
        return not _is_distributed() and not self.log.captured.exist

    def after_error(self) -> None:
        """Let the next check pass over the gradients that this one has raised for."""
        self._gradients_are_news = False

    def _collect_uncounted_steps(self) -> None:
        moment = self.log.begin_moment(self._step, self._calls, is_counted=False)
        self._collect_forward(moment)
        self.log.collect(self.report.backward, moment)

    def _record_updated_state(self) -> None:
        """Record the weights and buffers, if an update may have come since we last did.

        Doing so before their next use covers any optimizer, and updates that are written by hand.
        """
        stage, self._stage = self._stage, _Stage.RECORDED
        if stage is _Stage.RECORDED:
            return
        weights, moment = self.state.weights(), self._state_moment()
        if not (stage is _Stage.UPDATE_RECORDED and self.state.are_as_recorded(weights)):
            self.state.record_weights(weights, moment, frozen_too=not self._calls)
        self.state.record_buffers(moment)

    def _state_moment(self) -> Moment:
        """Return a moment for what the latest backward pass, and the update after it, have left."""
        is_counted = self._is_counted and not self.log.captured.exist
        return self.log.begin_moment(self._backward.step, self._calls, is_counted=is_counted)


def _is_first_run() -> bool:
    """Tell an ordinary call from a checkpoint's recomputation, a transform or a trace."""
    if torch_private.transforming() or torch_private.tracing():
        return False
    return torch_private.backward_id() == NO_BACKWARD


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
