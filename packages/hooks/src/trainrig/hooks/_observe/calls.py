"""Hooks that see each call of a module once, in eager mode, whatever checkpointing does."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._core import torch_private
from .._core.attachment import Attachment, Hook, Site, eager, register
from .._core.gradients import on_gradient
from .._core.nested import Path, tensors_by_path
from .._core.patterns import Pattern, select
from .checkpointing import Action, Position, repeat_in_recompute, repeating


class Inputs(NamedTuple):
    """The arguments of one call of a module."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class CallHook(Hook):
    """Calls `fn(hook, args, kwargs[, output])`, except when a checkpoint recomputes the call."""

    def __init__(self, site: Site, fn: Action, *, before: bool) -> None:
        self.site = site
        self._fn = fn
        self._fallback: Action | None = None
        self.handle = register(site.module, self, before=before)
        self._before = before

    def __call__(self, module: nn.Module, *call: Any) -> Any:
        if torch_private.backward_id() == -1:
            self.site.fired = True
            return self._fn(self, *call)
        return None if self._fallback is None or repeating() else self._fallback(*call)

    def repeat(self, action: Action, *, same_for_all_calls: bool = False) -> None:
        """Have `action(args, kwargs[, output])` be the hook if the present call is recomputed."""
        if torch_private.may_be_checkpointed():
            position = Position(self.site.module, self._before, self.handle.id)
            if not repeat_in_recompute(position, action) and same_for_all_calls:
                self._fallback = action  # for another library's checkpoint, while we are attached


class CallAttachment(Attachment):
    """Runs `before` and `after` around each call of the matching modules."""

    def __init__(
        self, model: nn.Module, pattern: Pattern, before: Action | None, after: Action | None
    ) -> None:
        super().__init__(select(model, pattern))
        self._leaf_handles: set[RemovableHandle] = set()

        def add_hooks(sites: list[Site]) -> None:
            for site in sites:
                if before:
                    self._handles.append(CallHook(site, before, before=True).handle)
                if after:
                    self._handles.append(CallHook(site, after, before=False).handle)

        self._install(eager, add_hooks)

    def _detach(self) -> None:
        while self._leaf_handles:
            self._leaf_handles.pop().remove()
        super()._detach()

    def _on_gradients(
        self, hook: CallHook, output: Any, fn: Callable[[Path, Tensor], Tensor | None]
    ) -> None:
        """Call `fn(path, gradient)` for each tensor in this call's output."""

        def add_to_graph(args: Any, kwargs: Any, output: Any) -> None:
            for path, tensor in tensors_by_path(output).items():
                if tensor.grad_fn is not None:
                    on_gradient(tensor, partial(fn, path))

        for path, tensor in tensors_by_path(output).items():
            if tensor.requires_grad and tensor.is_leaf:
                self._on_leaf_gradient(tensor, partial(fn, path))
        add_to_graph((), {}, output)
        # A reentrant checkpoint builds its graph only when it recomputes. The other kind throws
        # that second graph away, so hooks on it do no harm.
        hook.repeat(add_to_graph)

    def _on_leaf_gradient(self, leaf: Tensor, fn: Callable[[Tensor], Tensor | None]) -> None:
        """Hook a tensor that outlives the graph, such as a parameter, for one backward pass."""

        def once(gradient: Tensor) -> Tensor | None:
            handle.remove()
            self._leaf_handles.discard(handle)
            return fn(gradient)

        handle = on_gradient(leaf, once)
        self._leaf_handles.add(handle)
