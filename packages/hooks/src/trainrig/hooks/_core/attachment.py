"""What every tool shares: hooks that come off again, copy as nothing, and report silence."""

import contextlib
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from . import torch_private
from .patterns import label


class UnfiredHookWarning(UserWarning):
    """A hook was removed without ever having been called."""


def inert(*args: object) -> None:
    """Stand in for a hook in a copied or saved model. Pickles refer to it, so it cannot move."""


class Hook:
    """A module hook that stays with the original when the model is copied or pickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter([inert]),)


class SharedSetting:
    """Holds a process-wide setting for as long as any tool needs it, in whatever order they end."""

    def __init__(self, setting: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._setting = setting
        self._lock = threading.RLock()
        self._users = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._held = self._setting()
                self._held.__enter__()
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._held.__exit__(None, None, None)


eager = SharedSetting(lambda: torch.compiler.set_stance("force_eager"))


@dataclass(eq=False)
class Site:
    """A hooked module, with every name of it that matched."""

    module: nn.Module
    names: list[str]
    fired: bool = False


def sites_of(modules: dict[str, nn.Module]) -> list[Site]:
    sites: dict[int, Site] = {}
    for name, module in modules.items():
        sites.setdefault(id(module), Site(module, [])).names.append(name)
    return list(sites.values())


def takes_hooks(module: nn.Module) -> bool:
    return not isinstance(module, torch_private.RecursiveScriptModule)


def register(module: nn.Module, hook: Callable[..., Any], *, before: bool) -> RemovableHandle:
    """Add `hook(module, args, kwargs)` before forward, or one with `output` too after it."""
    add = module.register_forward_pre_hook if before else module.register_forward_hook
    return add(hook, with_kwargs=True)


class Attachment:
    """Hooks on a model. They come off at `remove()`, or at the end of a `with` block."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self._sites = sites_of(modules)
        self._handles: list[RemovableHandle] = []
        self._setting: SharedSetting | None = None
        self._removed = False

    def _install(self, setting: SharedSetting, add_hooks: Callable[[list[Site]], None]) -> None:
        """Hold `setting` and hook the sites, or undo it all if that is interrupted."""
        if not (sites := [site for site in self._sites if takes_hooks(site.module)]):
            raise TypeError(
                "cannot hook TorchScript modules; use the model as it was before "
                "torch.jit.script, or name a plain module around the scripted one"
            )
        setting.__enter__()
        try:
            self._setting = setting
            add_hooks(sites)
        except BaseException:
            self._detach()
            raise

    def _detach(self) -> None:
        self._removed = True
        try:
            while self._handles:
                self._handles.pop().remove()
        finally:
            setting, self._setting = self._setting, None
            if setting:
                setting.__exit__()

    def _unfired(self) -> list[str]:
        return [name for site in self._sites if not site.fired for name in site.names]

    def _finish(self) -> None:
        if self._removed:
            return
        self._detach()
        if names := self._unfired():
            shown = ", ".join(map(label, names[:8]))
            more = f" and {len(names) - 8} more" if len(names) > 8 else ""
            warnings.warn(
                f"hooks never fired on {shown}{more}. Either the module did not run, or it ran "
                "without hooks: through .forward(), inside TorchScript, or by a parent that reads "
                "its weights, as MultiheadAttention does with out_proj. Hook the parent instead.",
                UnfiredHookWarning,
                stacklevel=3,
            )

    def remove(self) -> None:
        """Take the hooks off, and warn of any that never fired. A second call does nothing."""
        self._finish()

    def __enter__(self) -> Self:
        if self._removed:
            raise RuntimeError("these hooks were removed; call the tool again for new ones")
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self._finish()
        else:
            self._detach()
