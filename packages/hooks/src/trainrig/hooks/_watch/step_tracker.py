"""What a watch does in eager code: it follows each step, and records its tensors in order.

There is no hook for "a step begins" or "a backward pass begins". Both are inferred, from the first
module call after the last step, and from the first gradient with a new `backward_id`.
"""

import threading
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from .._core import self_checks, torch_private
from .._core.nested import tensors, tensors_among
from .._core.stack import backward_calls
from .._core.torch_private import NO_BACKWARD
from .._core.values import is_distributed
from .._health.sampler import Sampler
from .codes import INPUT_GRAD, OUTPUT, OUTPUT_GRAD, OUTSIDE, WEIGHT_GRAD, code_of
from .event_log import EventLog

_LOSS_CODES = [code_of(OUTSIDE, OUTPUT)]


class WatchedModule:
    """A module's number, and its codes, worked out once and not at each call."""

    __slots__ = ("input_grad_code", "is_root", "number", "output_codes", "output_grad_code")

    def __init__(self, number: int) -> None:
        self.number = number
        self.is_root = number == 0
        self.output_codes = [code_of(number, OUTPUT)]
        self.output_grad_code = code_of(number, OUTPUT_GRAD)
        self.input_grad_code = code_of(number, INPUT_GRAD)


@unserializable_hook
class EagerGradientHook:
    """The one hook on a tensor's gradient, with a code for each module that returns or takes it.

    One is made for most tensors of every step. An `__init__` would double the cost of that.
    """

    __slots__ = ("codes", "tracker", "version")
    tracker: "StepTracker"
    codes: list[int]
    version: int  # of the tensor when it was last reduced

    def __call__(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.tracker.on_gradient(gradient, self.codes)


class StepTracker:
    """The state that all hooks of one watch share. They call its `on_...` methods."""

    def __init__(self, log: EventLog, sampler: Sampler, *, has_several_sites: bool) -> None:
        self.log = log
        self.sampler = sampler
        self._has_several_sites = has_several_sites
        self._closed = False
        self._in_step = False  # whether the next module call belongs to the same forward pass
        self._thread = threading.get_ident()  # that runs the steps
        self._backward_id = NO_BACKWARD  # of the latest pass that we have seen
        self._report_version = 0  # when we last looked; 0 as long as no compiled code has run
        self._weight_ids: set[int] = set()
        self._weight_handles: list[RemovableHandle] = []

    def close(self) -> None:
        """Unhook the weights. Hooks in graphs that have yet to run backward do nothing from now."""
        self._closed = True
        while self._weight_handles:
            self._weight_handles.pop().remove()

    def saw_anything(self) -> bool:
        """Tell whether any hook has run, in eager or in compiled code."""
        saw_backward = self._backward_id != NO_BACKWARD
        return bool(self.sampler.steps or self.log.report.version() or saw_backward)

    def before_check(self) -> None:
        """End the step. The check reads the compiled report, so that is no news afterwards."""
        self._in_step = False
        self._compiled_code_ran()

    def _compiled_code_ran(self) -> bool:
        """Tell whether compiled code has run since we last asked."""
        seen = self._report_version
        self._report_version = torch_private.version(self.log.report.forward)
        return seen != self._report_version

    # The forward pass

    def on_call(self, module: WatchedModule, args: Any, kwargs: Any, output: Any) -> None:
        """Record a module's outputs, and hook their gradients and its inputs'. This is hot."""
        if torch_private.transforming() or torch_private.tracing():
            return
        # A checkpoint's recomputation is not recorded again, but its gradients are.
        first_run = torch_private.backward_id() == NO_BACKWARD
        if first_run:
            if not self._in_step:
                self._begin_step(module)
            elif self._compiled_code_ran():
                self.log.collect_report()
            self._in_step = not module.is_root

        for tensor in (output,) if type(output) is Tensor else tensors(output):
            if self.sampler.active:
                self.sampler.on_output(module.number, tensor)
            hook = None
            if tensor.requires_grad:
                hook = self._expect_gradient(tensor, module.output_grad_code)

            # A parent that returns its child's output unchanged needs no second reduction. The
            # hook stays with the tensor, so it remembers which version was reduced. A leaf's
            # hook is not trusted, since it may be left from an earlier step.
            is_reduced = False
            if hook is not None:
                version = torch_private.version(tensor)
                is_reduced = version == hook.version and not tensor.is_leaf
                hook.version = version
            if first_run and not is_reduced:
                self.log.record(tensor, module.output_codes, strict=False)

        takes_one_tensor = not kwargs and len(args) == 1 and type(args[0]) is Tensor
        for tensor in args if takes_one_tensor else tensors_among((*args, *kwargs.values())):
            if tensor.requires_grad and tensor is not output:
                self._expect_gradient(tensor, module.input_grad_code)

    def _begin_step(self, first_module: WatchedModule) -> None:
        self.log.next_step()
        self._thread = threading.get_ident()
        compiled = self._compiled_code_ran()
        # The "eager" backend leaves no sign of having run, except that no layer's hook was called.
        if not compiled and first_module.is_root and self._has_several_sites:
            compiled = torch_private.compiled_something()
        if compiled:
            self.log.collect_report()
        self.sampler.begin_step(self._weight_ids, possible=not compiled)

    def _expect_gradient(self, tensor: Tensor, code: int) -> EagerGradientHook | None:
        """Have the tensor's gradient recorded under `code` too, and return the hook that will."""
        if not tensor.is_leaf:
            hooks = torch_private.gradient_hooks(tensor)
        elif isinstance(tensor, nn.Parameter) or not torch.is_grad_enabled():
            return None
        else:
            hooks = self._hooks_of_leaf(tensor)

        hook: EagerGradientHook | None = hooks.get(self)
        if hook is None:
            hook = hooks[self] = EagerGradientHook()
            hook.tracker, hook.codes, hook.version = self, [code], -1
        elif code not in hook.codes:
            hook.codes.append(code)
        return hook

    def _hooks_of_leaf(self, leaf: Tensor) -> dict[Any, Any]:
        """Return a dict whose entry for this tracker will be called with the leaf's gradient.

        A hook on the leaf itself would stay forever, but its node goes with the graph.
        """
        node: Any = torch.autograd.graph.get_gradient_edge(leaf).node
        hooks: dict[Any, Any] = node.metadata
        if self not in hooks:
            node.register_prehook(lambda gradients: hooks[self](gradients[0]))
        return hooks

    # The backward pass

    def on_gradient(self, gradient: Tensor, codes: list[int]) -> None:
        """Record the gradient of a module's input or output. This is hot."""
        if self._closed:
            return
        if torch_private.backward_id() != self._backward_id:
            self._begin_backward()
        if self._report_version:  # a compiled part of the model may have run just before
            self.log.collect_report()
        self.log.record(gradient, codes, strict=True)

    def add_weights(self, module: nn.Module, number: int) -> None:
        """Hook the gradients of the module's own weights, unless they are hooked already."""
        for weight in module.parameters(recurse=False):
            if id(weight) in self._weight_ids or not _can_have_gradient(weight):
                continue
            self._weight_ids.add(id(weight))
            hook = partial(self._on_weight_gradient, number, [code_of(number, WEIGHT_GRAD)])
            # torch refuses a hook on a frozen weight, which may yet be thawed.
            was_trained = weight.requires_grad
            weight.requires_grad_()
            self._weight_handles.append(weight.register_post_accumulate_grad_hook(hook))
            weight.requires_grad_(was_trained)

    def _on_weight_gradient(self, number: int, codes: list[int], weight: Tensor) -> None:
        if torch_private.backward_id() != self._backward_id:
            self._begin_backward()
        # A compiled graph hands over its weight gradients after all that happened inside it. Its
        # report is collected later still, and must sort before them.
        self.log.backdate_next_report()
        self._in_step = False
        gradient = weight.grad
        if gradient is None:
            return
        self.log.record(gradient, codes, strict=True)
        # Under FSDP2 the full weight is sampled, and so its shard is not.
        if id(weight) in self.sampler.weights_left and not is_distributed(gradient):
            self.sampler.on_weight_gradient(number, weight, gradient)

    def _begin_backward(self) -> None:
        """Record the loss, after what compiled code reported of the forward pass."""
        self._backward_id = torch_private.backward_id()
        if self._backward_id == NO_BACKWARD:  # FSDP2 calls the hooks of sharded weights itself
            return
        # Not before now, since a process that has run a backward pass can no longer fork safely.
        self_checks.require("watch", self_checks.backward_passes)

        calls = backward_calls(self._thread)
        before_loss = self.log.reserve_time()
        if calls:
            for root in torch_private.backward_ends(calls[-1]).roots:
                if root.numel() == 1:
                    self.log.record(root, _LOSS_CODES, strict=True)
        if self._compiled_code_ran() or torch_private.compiled_something():
            self.log.collect_report(forward_time=before_loss)

        inside_checkpoint = len(calls) > 1  # whose pass ends before the user's does
        if not inside_checkpoint:
            torch_private.after_backward(self._end_backward)

    def _end_backward(self) -> None:
        self._compiled_code_ran()  # so that the next step does not take this one's code for its own
        self.log.collect_report()
        self.log.next_step()


def _can_have_gradient(weight: Tensor) -> bool:
    if nn.parameter.is_lazy(weight) or not weight.is_leaf:
        return False
    return (weight.is_floating_point() or weight.is_complex()) and not weight.is_inference()
