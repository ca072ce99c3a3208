"""The hooks that a watch puts on modules and optimizers, in eager code and under the compiler."""

import contextlib
import itertools
import operator
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from .._core import torch_private
from .._core.attachment import Hook, Site, register, sites_of, takes_hooks
from .._core.patterns import Pattern, named_modules, prefix_of, select
from .._core.values import is_distributed
from .codes import MOST_MODULES, code_of
from .compiled import GraphWriter
from .events import OUTPUT
from .gradient_hooks import ActivationHook, WeightHook
from .model_state import Owner, Weights
from .step_tracker import StepTracker, WatchedModule


class ModuleHook(Hook, GraphWriter):
    """Runs after each call of a watched module. `depth` watched modules enclose that one."""

    def __init__(self, tracker: StepTracker, number: int, depth: int) -> None:
        super().__init__(tracker.report, code_of(number, OUTPUT), depth)
        self.tracker = tracker
        self.watched = WatchedModule(number)

    def __call__(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if not is_compiling():
            self.tracker.on_call(self.watched, args, kwargs, output)
        elif not torch.compiler.is_exporting():  # an exported program must hold nothing of ours
            # Through the class, since `self.trace_call` would add guards for each hook.
            GraphWriter.trace_call(self, args, kwargs, output)


class ModelCallHook(Hook):
    """Runs before each call of the model."""

    def __init__(self, tracker: StepTracker) -> None:
        self.tracker = tracker

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not is_compiling():
            self.tracker.on_model_call(args, kwargs)
        elif not torch.compiler.is_exporting():
            self.tracker.report.trace_inputs(args, kwargs)


class ModelReturnHook(Hook):
    """Runs after each call of the model, whether or not the pattern selects it."""

    def __init__(self, tracker: StepTracker) -> None:
        self.tracker = tracker

    def __call__(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if not is_compiling():
            self.tracker.on_model_return()


class UnshardHook(Hook):
    """Finds FSDP2's full weights, which a module has only while it runs.

    Their gradients are this rank's own and not yet the average, so they tell which rank went bad.
    """

    def __init__(self, tracker: StepTracker, owner: Owner) -> None:
        self.tracker = tracker
        self.owner = owner

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not is_compiling():
            self.tracker.on_full_weights(self.owner)


class UpdateHook:
    """Runs after the step of every optimizer in the process."""

    def __init__(self, tracker: StepTracker) -> None:
        # torch keeps this hook, which must not keep the model of a watch that is never closed.
        self.tracker = weakref.ref(tracker)

    def __call__(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if is_compiling():
            return
        tracker = self.tracker()
        if tracker:
            tracker.on_update(optimizer)


_HOOK_CLASSES = (
    ModuleHook,
    ModelCallHook,
    ModelReturnHook,
    UnshardHook,
    UpdateHook,
    ActivationHook,
    WeightHook,
)


class ModelHooks:
    """Keeps a watch's hooks on a model, also when its modules or weights are replaced."""

    def __init__(self, model: nn.Module, pattern: Pattern, tracker: StepTracker) -> None:
        self.numbers: dict[str, int] = {}  # by name; a name keeps its number for good
        self._model = model
        self._pattern = pattern
        self._tracker = tracker
        self._handles: list[RemovableHandle] = []
        self._call_handles: dict[tuple[int, int], RemovableHandle] = {}  # by number and id
        self._unshard_handles: dict[int, RemovableHandle] = {}  # by number
        # A live view of each module's children, and what they held when we last looked.
        self._child_views: list[Iterable[nn.Module | None]] = []
        self._children: list[nn.Module | None] = []

    def add(self, sites: list[Site]) -> None:
        """Hook the model for the first time."""
        # Where the model itself is not being traced, a hook would become a graph of its own.
        for kind in _HOOK_CLASSES:
            torch_private.never_compile_alone(kind.__call__.__code__)
        torch_private.forget_compiled_code()

        self._hook_modules(sites)
        root = self._tracker.state.owners[0].module
        if takes_hooks(root):
            self._handles.append(register(root, ModelCallHook(self._tracker), before=True))
            self._handles.append(register(root, ModelReturnHook(self._tracker), before=False))
        self._handles.append(register_optimizer_step_post_hook(UpdateHook(self._tracker)))
        self._tracker.follow_model = self._follow
        self._follow()

    def remove(self) -> None:
        """Take all hooks off."""
        self._tracker.close()
        for handle in *self._handles, *self._call_handles.values(), *self._unshard_handles.values():
            handle.remove()

    def _follow(self) -> Weights:
        """Hook what is new in the model, and return the new weights. This runs in every step."""
        children = self._present_children()
        is_same = len(children) == len(self._children)
        if not (is_same and all(map(operator.is_, children, self._children))):
            self._hook_modules(self._select_again())

        new_weights = self._tracker.hook_new_weights()
        sharded = {place.module for place, weight in new_weights if is_distributed(weight)}
        if sharded:
            self._hook_unsharding(sharded)
        return new_weights

    def _present_children(self) -> list[nn.Module | None]:
        return list(itertools.chain.from_iterable(self._child_views))

    def _select_again(self) -> list[Site]:
        is_list = isinstance(self._pattern, list | tuple | set)
        parts: Any = self._pattern if is_list else [self._pattern]
        chosen: dict[str, nn.Module] = {}
        for part in parts:
            with contextlib.suppress(ValueError):  # all that it matched has left the model
                chosen |= select(self._model, part, "watch")
        in_order = {
            name: chosen[name] for name in named_modules(self._model, "watch") if name in chosen
        }
        return [site for site in sites_of(in_order) if takes_hooks(site.module)]

    def _hook_modules(self, sites: list[Site]) -> None:
        by_name = named_modules(self._model, "watch")
        if len(by_name.keys() | self.numbers.keys()) > MOST_MODULES:
            raise ValueError(f"cannot watch {len(by_name)} modules; pass a part of the model")
        # By id. A module with several names has the number of the first.
        numbers: dict[int, int] = {}
        for name, module in by_name.items():
            numbers.setdefault(id(module), self.numbers.setdefault(name, len(self.numbers)))

        modules = {id(module): module for module in by_name.values()}.values()
        self._hook_calls(sites, numbers)
        self._set_owners(list(modules), sites, numbers)
        self._child_views = [torch_private.children(module).values() for module in modules]
        self._children = self._present_children()
        self._tracker.has_several_sites = len(sites) > 1

    def _hook_calls(self, sites: list[Site], numbers: dict[int, int]) -> None:
        """Hook the sites and no other modules. Hooks that stay keep their place among others."""
        left_over = set(self._call_handles)
        enclosing: list[str] = []  # the name prefixes of the sites around the present one
        for site in sites:
            enclosing = [prefix for prefix in enclosing if site.name.startswith(prefix)]
            number = numbers[id(site.module)]
            key = number, id(site.module)
            if key not in left_over:
                hook = ModuleHook(self._tracker, number, depth=len(enclosing))
                self._call_handles[key] = register(site.module, hook, before=False)
            left_over.discard(key)
            enclosing.append(prefix_of(site.name))
        for key in left_over:
            self._call_handles.pop(key).remove()

    def _set_owners(
        self, modules: list[nn.Module], sites: list[Site], numbers: dict[int, int]
    ) -> None:
        """Give the state all modules. Those inside a site count as watched, matching or not."""
        inside_sites: set[int] = set()
        for site in sites:
            if id(site.module) not in inside_sites:
                inside_sites.update(map(id, site.module.modules()))
        self._tracker.state.set_owners(
            [
                Owner(module, numbers[id(module)], is_watched=id(module) in inside_sites)
                for module in modules
            ]
        )
        while self._unshard_handles:  # `_follow` adds them again, with the weights' hooks
            self._unshard_handles.popitem()[1].remove()

    def _hook_unsharding(self, numbers: set[int]) -> None:
        for owner in self._tracker.state.owners:
            if owner.number in numbers and owner.number not in self._unshard_handles:
                hook = UnshardHook(self._tracker, owner)
                self._unshard_handles[owner.number] = register(owner.module, hook, before=True)
