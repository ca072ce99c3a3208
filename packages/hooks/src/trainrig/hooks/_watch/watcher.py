"""`watch`, and the `Watch` that it returns: installing the hooks, and asking what they saw."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._core import self_checks, torch_private
from .._core.attachment import Attachment, SharedSetting, Site, register
from .._core.patterns import Pattern, named_modules, prefix_of, select
from .._core.values import is_distributed
from .._health.report import DTYPES, Health
from .._health.sampler import Sampler
from .codes import MOST_MODULES
from .compiled import CompiledReport
from .event_log import EventLog
from .module_hooks import ModuleHook, UnshardHook
from .step_tracker import StepTracker
from .verdict import raise_if_bad

_CHECKS = (
    self_checks.backward_ids,
    self_checks.views,
    self_checks.special_tensors,
    self_checks.gradient_hooks,
    self_checks.checkpoint_detection,
    self_checks.compiled_code,
)

_compiler_sees_hooks = SharedSetting(torch_private.guarding_on_hooks)


class Watch(Attachment):
    """Watches outputs and gradients until it is closed. See `watch`."""

    def __init__(self, model: nn.Module, pattern: Pattern, health_every: int) -> None:
        sampler = Sampler(health_every)
        super().__init__(select(model, pattern, "watch"))
        self_checks.require("watch", *_CHECKS)
        by_name = named_modules(model, "watch")
        if len(by_name) > MOST_MODULES:
            raise ValueError(f"cannot watch {len(by_name)} modules; pass a part of the model")

        # A module's number is its index in these two lists.
        self._names = list(by_name)
        modules = list(by_name.values())
        log = EventLog(CompiledReport(modules, _device_of(model)))
        self._tracker = StepTracker(log, sampler, has_several_sites=len(self._sites) > 1)
        self._install(_compiler_sees_hooks, partial(self._add_hooks, modules))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_tracker" not in state:
            # From release 0.1.0. Only a removed watch pickles, and it needs no more than these two.
            self._tracker = StepTracker(state["_log"], state["_sampler"], has_several_sites=False)
            self._tracker.close()

    def check(self, *, group: "dist.ProcessGroup | None" = None, local: bool = False) -> None:
        """Raise `NonFiniteError` for the first NaN or Inf since the last check. One sync.

        Once `torch.distributed` is initialised, every rank of `group` must call this, and all
        raise the same error. With `local=True`, a rank checks itself alone.
        """
        self._tracker.before_check()
        raise_if_bad(self._tracker.log, self._names, group, local=local)

    def health(self, dtype: torch.dtype = torch.float16) -> Health:
        """Tell how the values of the latest sampled step would fare in `dtype`."""
        if dtype not in DTYPES:
            raise ValueError(f"expected one of {', '.join(map(str, DTYPES))}, got {dtype!r}")
        sampler = self._tracker.sampler
        return Health(sampler.on_host(self._names), dtype, sampler.sampled_step)

    def _add_hooks(self, modules: list[nn.Module], sites: list[Site]) -> None:
        # Where the model itself is not being traced, a hook would become a graph of its own.
        torch_private.never_compile_alone(ModuleHook.__call__.__code__)
        torch_private.forget_compiled_code()
        self._hook_calls(modules, sites)
        self._hook_weights(modules)

    def _hook_calls(self, modules: list[nn.Module], sites: list[Site]) -> None:
        numbers: dict[int, int] = {}  # by id; a module with several names has that of the first
        for number, module in enumerate(modules):
            numbers.setdefault(id(module), number)

        enclosing: list[str] = []  # the name prefixes of the sites around the present one
        for site in sites:
            enclosing = [prefix for prefix in enclosing if site.name.startswith(prefix)]
            hook = ModuleHook(self._tracker, numbers[id(site.module)], depth=len(enclosing))
            self._handles.append(register(site.module, hook, before=False))
            enclosing.append(prefix_of(site.name))

    def _hook_weights(self, modules: list[nn.Module]) -> None:
        """Hook the weights of the sites and of all modules inside them, matching or not."""
        inside_sites: set[int] = set()
        for site in self._sites:
            inside_sites.update(map(id, site.module.modules()))

        for number, module in enumerate(modules):
            if id(module) not in inside_sites:
                continue
            self._tracker.add_weights(module, number)
            if any(map(is_distributed, module.parameters(recurse=False))):
                hook = UnshardHook(self._tracker, number)
                self._handles.append(register(module, hook, before=True))

    def _detach(self) -> None:
        try:
            self._tracker.close()
        finally:
            super()._detach()

    def _unfired(self) -> list[str]:
        """Name modules only if none ran: a quiet part is covered by the module around it."""
        if self._tracker.saw_anything():
            return []
        return super()._unfired()


def _device_of(model: nn.Module) -> torch.device:
    """Return the device on which to keep the log."""
    for tensor in (*model.parameters(), *model.buffers()):
        if not tensor.is_meta:
            return tensor.device
    return torch.device("cpu")


def watch(model: nn.Module, pattern: Pattern = "*", *, health_every: int = 200) -> Watch:
    """Watch the outputs and gradients of the matching modules for NaN and Inf.

    Each tensor costs one reduction, which stays on the device until `check()`. The first step, and
    then one in `health_every`, also takes the histograms for `health()`.

    >>> model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    >>> with watch(model) as watcher:
    ...     _ = nn.init.constant_(model[1].bias, torch.nan)
    ...     model(torch.ones(2)).sum().backward()
    ...     watcher.check()
    Traceback (most recent call last):
    trainrig.hooks.NonFiniteError: NaN in the output of 1 (forward pass); ...
    """
    return Watch(model, pattern, health_every)
