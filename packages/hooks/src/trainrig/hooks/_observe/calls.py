"""Hooks that see each call of a module once, in eager mode, whatever checkpointing does."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._core import self_checks, torch_private
from .._core.attachment import Attachment, Hook, Site, eager, register
from .._core.gradients import GradientHook, on_gradient
from .._core.nested import Path, tensors_by_path
from .._core.patterns import Pattern, select
from .._core.torch_private import NO_BACKWARD
from .checkpointing import Action, Position, is_replaying, replay_in_recomputation, require_replay


class Inputs(NamedTuple):
    """The arguments of one call of a module.

    Attributes:
        args: The positional arguments.
        kwargs: The keyword arguments.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class CallHook(Hook):
    """Calls `fn(hook, args, kwargs[, output])`, except when a checkpoint recomputes the call."""

    def __init__(self, site: Site, fn: Callable[..., Any], tool: str, *, before: bool) -> None:
        self.site = site
        self._fn = fn
        self._tool = tool
        self._before = before
        # What to do in the recomputation of a checkpoint that we could not leave an action with.
        self._fallback: Action | None = None
        self.handle = register(site.module, self, before=before)

    def __call__(self, module: nn.Module, *call: Any) -> Any:
        if torch_private.backward_id() == NO_BACKWARD:
            self.site.fired = True
            return self._fn(self, *call)
        if self._fallback is None or is_replaying():
            return None
        return self._fallback(*call)

    def replay(self, action: Action, *, same_for_all_calls: bool = False) -> None:
        """Have `action(args, kwargs[, output])` be the hook if the present call is recomputed.

        A home-made checkpoint cannot hold an action. If the action is `same_for_all_calls`, this
        hook runs it in such a recomputation, for as long as it stays attached.
        """
        if not torch_private.may_be_checkpointed():
            return
        require_replay(self._tool)
        position = Position(self.site.module, self._before, self.handle.id)
        taken = replay_in_recomputation(position, action)
        if not taken and same_for_all_calls:
            self._fallback = action


class CallAttachment(Attachment):
    """Runs `before` and `after`, as a `CallHook` does, around each call of the matching modules.

    `edits` and `gradients` say whether they will use `CallHook.replay` and `_on_gradients`.
    """

    def __init__(
        self,
        model: nn.Module,
        pattern: Pattern,
        tool: str,
        *,
        before: Callable[..., Any] | None = None,
        after: Callable[..., Any] | None = None,
        edits: bool = False,
        gradients: bool = False,
    ) -> None:
        super().__init__(select(model, pattern, tool))
        self_checks.require(tool, self_checks.backward_ids)
        if edits or gradients:
            self_checks.require(tool, self_checks.checkpoint_detection)
        if gradients:
            self_checks.require(tool, self_checks.views)
        self._leaf_handles: set[RemovableHandle] = set()

        def add_hooks(sites: list[Site]) -> None:
            for site in sites:
                if before:
                    self._handles.append(CallHook(site, before, tool, before=True).handle)
                if after:
                    self._handles.append(CallHook(site, after, tool, before=False).handle)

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
        hook.replay(add_to_graph)

    def _on_leaf_gradient(self, leaf: Tensor, fn: GradientHook) -> None:
        """Hook a tensor that outlives the graph, such as a parameter, for one backward pass."""

        def once(gradient: Tensor) -> Tensor | None:
            handle.remove()
            self._leaf_handles.discard(handle)
            return fn(gradient)

        handle = on_gradient(leaf, once)
        self._leaf_handles.add(handle)
