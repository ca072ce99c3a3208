"""A list of callbacks with the contract of MS-AMP's `HookManager`."""

import threading
from collections.abc import Callable
from typing import Any, Self

from torch import nn

Hook = Callable[[nn.Module, tuple[Any, ...], Any], object]

# Programs keep one manager per weight, so all share one lock and one module to pass to the hooks.
# Having no lock of its own also lets a manager be copied and pickled.
_LOCK = threading.RLock()
_MODULE = nn.Identity()

# Marks an argument that was not passed, since None is a value like any other.
_ABSENT: Any = object()


class HookManager:
    """Hooks that are called in order with a value, as in MS-AMP's class of this name.

    `manager(v)` calls `hook(module, (v,), v)` and `manager(x=v)` calls `hook(module, (), v)`, where
    `module` is an `nn.Identity`. What a hook returns is ignored; what it raises propagates and
    skips the later hooks. Hooks may be added and removed from any thread or from inside a hook,
    with effect from the next call.

    Attributes:
        hooks: The hooks by id, in the order of their calls.
        history_counter: The next id. No id is used twice.

    Examples:
        >>> manager = HookManager()
        >>> with manager.register_hook(lambda module, args, value: print(value)):
        ...     manager(3)
        3
        >>> manager.hooks, manager.history_counter
        ({}, 1)
    """

    def __init__(self) -> None:
        self.hooks: dict[int, Hook] = {}
        self.history_counter = 0

    def register_hook(self, fn: Hook) -> "HookHandle":
        """Add `fn(module, args, value)` after the present hooks, and return its handle.

        Raises:
            TypeError: If `fn` is not callable.
        """
        if not callable(fn):
            raise TypeError(f"expected a callable fn(module, args, value), got {fn!r}")
        with _LOCK:
            hook_id = self.history_counter
            self.history_counter = hook_id + 1
            self.hooks[hook_id] = fn
        return HookHandle(self, hook_id)

    def __call__(self, value: Any = _ABSENT, /, x: Any = _ABSENT) -> None:
        """Call each hook with the value. Passing none or both is a `TypeError`."""
        if x is _ABSENT and value is not _ABSENT:
            args: tuple[Any, ...] = (value,)
        elif value is _ABSENT and x is not _ABSENT:
            args, value = (), x
        else:
            raise TypeError("expected exactly one value: call manager(value) or manager(x=value)")
        # Over a copy, since a hook or another thread may change the dict meanwhile.
        for hook in self.hooks.copy().values():
            hook(_MODULE, args, value)


class HookHandle:
    """One hook in a `HookManager`. It ends at `close()`, `remove()` or a `with` block's end.

    Attributes:
        manager: The manager that holds the hook.
        hook_id: The hook's key in `manager.hooks`.
    """

    def __init__(self, manager: HookManager, hook_id: int) -> None:
        self.manager = manager
        self.hook_id = hook_id

    def remove(self) -> None:
        """Unregister the hook. A second call does nothing."""
        self.manager.hooks.pop(self.hook_id, None)

    def close(self) -> None:
        """The same as `remove()`."""
        self.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class _Hooks(dict[int, Hook]):
    """The class of `HookManager.hooks` in pickles of release 0.1.0, which look for it here."""

    def __setstate__(self, state: object) -> None:
        """Drop the stored state, which was only a copy of the values."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())
