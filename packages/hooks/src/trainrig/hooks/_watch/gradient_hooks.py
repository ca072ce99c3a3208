"""The hooks that a watch puts on gradients in eager code.

Compiled autograd traces them into its graph. They then write to the compiled report.
"""

from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import unserializable_hook

from .._core import torch_private
from .compiled import CompiledReport
from .events import Subject
from .model_state import WeightPlace
from .repeats import RemembersReduction


class _Listener(Protocol):
    report: CompiledReport

    def on_gradient(self, gradient: Tensor, subjects: list[Subject]) -> None: ...

    def on_weight_gradient(self, place: WeightPlace, weight: Tensor) -> None: ...


@unserializable_hook
class ActivationHook(RemembersReduction):
    """The one hook on a tensor's gradient, with a subject for each module that returns or takes it.

    One is made for most tensors of every step. An `__init__` would double the cost of that.
    """

    __slots__ = ("listener", "subjects")
    listener: _Listener
    subjects: list[Subject]

    def __call__(self, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        if is_dynamo_compiling():
            self.listener.report.trace_gradient(gradient, self.subjects)
        else:
            self.listener.on_gradient(gradient, self.subjects)


class WeightHook:
    """Runs when a weight's gradient has accumulated."""

    def __init__(self, listener: _Listener, place: WeightPlace) -> None:
        self.listener = listener
        self.place = place

    def __call__(self, weight: Tensor) -> None:
        if not is_dynamo_compiling():
            self.listener.on_weight_gradient(self.place, weight)
        elif self.place.is_watched and weight.grad is not None:
            self.listener.report.trace_weight_gradient(weight.grad, self.place.module)


def expect_gradient(tensor: Tensor, subject: Subject, listener: _Listener) -> ActivationHook | None:
    """Have the tensor's gradient recorded for `subject` too, and return the hook that will."""
    if not tensor.is_leaf:
        hooks = torch_private.gradient_hooks(tensor)
    elif isinstance(tensor, nn.Parameter) or not torch.is_grad_enabled():
        return None
    else:
        hooks = _hooks_of_leaf(tensor, listener)

    hook: ActivationHook | None = hooks.get(listener)
    if hook is None:
        hook = hooks[listener] = ActivationHook()
        hook.listener, hook.subjects, hook.reduced_version = listener, [subject], -1
    elif subject not in hook.subjects:
        hook.subjects.append(subject)
    return hook


def _hooks_of_leaf(leaf: Tensor, key: object) -> dict[Any, Any]:
    """Return a dict whose entry for `key` will be called with the leaf's gradient.

    A hook on the leaf itself would stay forever, but its node goes with the graph.
    """
    node: Any = torch.autograd.graph.get_gradient_edge(leaf).node
    hooks: dict[Any, Any] = node.metadata
    if key not in hooks:
        node.register_prehook(lambda gradients: hooks[key](gradients[0]))
    return hooks
