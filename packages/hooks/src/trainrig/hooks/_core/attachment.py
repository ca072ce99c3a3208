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

from .patterns import label

_MOST_NAMES_IN_WARNING = 8


class UnfiredHookWarning(UserWarning):
    """A hook came off without ever having been called. A watch warns only if none was."""


UnfiredHookWarning.__module__ = "trainrig.hooks"


def inert(*args: object) -> None:
    """Stand in for a hook in a copied or saved model. Saved models refer to it by its path."""


class Hook:
    """A module hook that stays with the original when the model is copied or pickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle wants a call that makes the copy. This one gives `inert` itself.
        return next, (iter([inert]),)


class SharedSetting:
    """Holds a process-wide setting for as long as any tool needs it, in whatever order they end.

    A plain context manager would not do. If A starts, B starts, A ends and B ends, then A's end
    would take the setting from B, and B's end would bring it back for good.
    """

    def __init__(self, setting: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._setting = setting
        self._lock = threading.RLock()
        self._users = 0

    @property
    def is_held(self) -> bool:
        return self._users > 0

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


# Compiled code would not call a hook that was added after it was traced, so it must run eagerly.
eager = SharedSetting(lambda: torch.compiler.set_stance("force_eager"))


@dataclass(eq=False)
class Site:
    """A hooked module, with every name of it that matched."""

    module: nn.Module
    names: list[str]
    fired: bool = False

    @property
    def name(self) -> str:
        """The first name, which stands for the module where only one can be given."""
        return self.names[0]


def sites_of(modules: dict[str, nn.Module]) -> list[Site]:
    """Return one site for each distinct module, in the order of their first names."""
    sites: dict[int, Site] = {}
    for name, module in modules.items():
        if id(module) in sites:
            sites[id(module)].names.append(name)
        else:
            sites[id(module)] = Site(module, [name])
    return list(sites.values())


def takes_hooks(module: nn.Module) -> bool:
    """Tell whether a hook can be added. Scripted TorchScript modules refuse one."""
    # torch is withdrawing TorchScript name by name, and plain modules must not depend on it.
    if not isinstance(module, getattr(torch.jit, "ScriptModule", ())):
        return True
    try:
        module.register_forward_hook(inert).remove()
    except RuntimeError:
        return False
    return True


def register(module: nn.Module, hook: Callable[..., Any], *, before: bool) -> RemovableHandle:
    """Add `hook(module, args, kwargs)` before forward, or one with `output` too after it."""
    if before:
        return module.register_forward_pre_hook(hook, with_kwargs=True)
    return module.register_forward_hook(hook, with_kwargs=True)


class Attachment:
    """Hooks on a model. They come off at `close()` or `remove()`, or when a `with` block ends.

    A forward pass made under `attach`, `edit` or `capture` keeps its gradient hooks for a later
    backward pass. The exception is an output that is a leaf, such as a parameter returned as it is.
    In a `deepcopy` or a saved copy of the model, the hooks do nothing.
    """

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self._sites = sites_of(modules)
        self._handles: list[RemovableHandle] = []
        self._setting: SharedSetting | None = None
        self._removed = False

    def remove(self) -> None:
        """Take the hooks off, and warn of any that never fired. A second call does nothing."""
        self._finish()

    def close(self) -> None:
        """The same as `remove()`."""
        self._finish()

    def __enter__(self) -> Self:
        if self._removed:
            raise RuntimeError("these hooks were removed; call the tool again for new ones")
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self._finish()
        else:
            self._detach()  # the exception is reason enough for a hook not to have fired

    def _install(self, setting: SharedSetting, add_hooks: Callable[[list[Site]], None]) -> None:
        """Hold `setting` and hook the sites, or undo it all if that is interrupted.

        `add_hooks` must put each handle in `self._handles` as soon as it has it.
        """
        sites = [site for site in self._sites if takes_hooks(site.module)]
        if not sites:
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
        """Take the hooks off and release the setting, without a warning."""
        self._removed = True
        try:
            while self._handles:
                self._handles.pop().remove()
        finally:
            setting, self._setting = self._setting, None
            if setting:
                setting.__exit__()

    def _unfired(self) -> list[str]:
        """Return the names to warn of at removal."""
        names = []
        for site in self._sites:
            if not site.fired:
                names += site.names
        return names

    def _finish(self) -> None:
        """Detach, and warn. The warning points at the caller of the method that called this."""
        if self._removed:
            return
        self._detach()
        names = self._unfired()
        if not names:
            return
        listed = ", ".join(map(label, names[:_MOST_NAMES_IN_WARNING]))
        if len(names) > _MOST_NAMES_IN_WARNING:
            listed += f" and {len(names) - _MOST_NAMES_IN_WARNING} more"
        warnings.warn(
            f"hooks never fired on {listed}. Either the module did not run, or it ran "
            "without hooks: through .forward(), inside TorchScript, or by a parent that reads "
            "its weights, as MultiheadAttention does with out_proj. Hook the parent instead.",
            UnfiredHookWarning,
            stacklevel=3,
        )
