"""A list of callbacks with the contract of MS-AMP's `HookManager`."""

import threading
from collections.abc import Callable
from typing import Any, Self

from torch import nn

Hook = Callable[[nn.Module, tuple[Any, ...], Any], object]

# Programs keep one manager per weight, so all share these two. Having no lock of its own also
# lets a manager be copied and pickled.
_LOCK = threading.RLock()
_MODULE = nn.Identity()
_ABSENT: Any = object()


def _changing(method: Callable[..., Any]) -> Any:
    def change(self: "_Hooks", *args: Any, **kwargs: Any) -> Any:
        with _LOCK:
            try:
                return method(self, *args, **kwargs)
            finally:
                self.snapshot = None

    return change


class _Hooks(dict[int, Hook]):
    """A dict that keeps a tuple of its values; making one per call would cost a third more."""

    __slots__ = ("snapshot",)

    def __init__(self) -> None:
        self.snapshot: tuple[Hook, ...] | None = ()

    def refresh(self) -> tuple[Hook, ...]:
        with _LOCK:
            self.snapshot = snapshot = tuple(self.values())
        return snapshot

    __setitem__ = _changing(dict.__setitem__)
    __delitem__ = _changing(dict.__delitem__)
    __ior__ = _changing(dict.__ior__)
    clear = _changing(dict.clear)
    pop = _changing(dict.pop)
    popitem = _changing(dict.popitem)
    setdefault = _changing(dict.setdefault)
    update = _changing(dict.update)


class HookManager:
    """Hooks that are called in order with a value, as forward hooks of an identity module are.

    `manager(v)` calls `hook(module, (v,), v)` and `manager(x=v)` calls `hook(module, (), v)`.
    What a hook returns is ignored; what it raises propagates and skips the later hooks. Hooks may
    be added and removed from any thread or from inside a hook, with effect from the next call.

    >>> manager = HookManager()
    >>> with manager.register_hook(lambda module, args, value: print(value)):
    ...     manager(3)
    3
    >>> manager.hooks, manager.history_counter
    ({}, 1)
    """

    def __init__(self) -> None:
        self.hooks = _Hooks()
        self.history_counter = 0

    def register_hook(self, fn: Hook) -> "HookHandle":
        """Add `fn(module, args, value)` after the present hooks."""
        if not callable(fn):
            raise TypeError(f"expected a callable fn(module, args, value), got {fn!r}")
        with _LOCK:
            hook_id = self.history_counter
            self.history_counter = hook_id + 1
            self.hooks[hook_id] = fn
        return HookHandle(self, hook_id)

    def __call__(self, value: Any = _ABSENT, /, x: Any = _ABSENT) -> None:
        if x is _ABSENT and value is not _ABSENT:
            args: tuple[Any, ...] = (value,)
        elif value is _ABSENT and x is not _ABSENT:
            args, value = (), x
        else:
            raise TypeError("expected exactly one value: call manager(value) or manager(x=value)")
        hooks = self.hooks.snapshot
        for hook in self.hooks.refresh() if hooks is None else hooks:
            hook(_MODULE, args, value)


class HookHandle:
    """One registration with a `HookManager`. It ends at `remove()`, or with a `with` block."""

    def __init__(self, manager: HookManager, hook_id: int) -> None:
        self.manager = manager
        self.hook_id = hook_id

    def remove(self) -> None:
        """Unregister the hook. A second call does nothing."""
        self.manager.hooks.pop(self.hook_id, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
