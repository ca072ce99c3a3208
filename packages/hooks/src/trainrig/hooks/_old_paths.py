"""Lets pickles of release 0.1.0 open, though the modules that they name have moved.

A pickle stores a class or function as the path of its module and its name. Each old path gets a
stand-in module, which looks the name up in its new home. The old `_compare`, `_find_nan`, `_health`
and `_watch` need none: they are folders now, and export the same names.
"""

import importlib
import sys
from types import ModuleType

_PACKAGE = "trainrig.hooks"

_MOVED_MODULES = {
    "_alarm": "_core.errors",
    "_attach": "_observe.attach",
    "_attachment": "_core.attachment",
    "_calls": "_observe.calls",
    "_capture": "_observe.capture",
    "_comparison": "_compare.run",
    "_events": "_watch.event_log",
    "_finding": "_find_nan.finding",
    "_mailbox": "_watch.compiled",
    "_sampler": "_health.sampler",
}

# A class whose attributes were renamed translates them in its own `__setstate__`.
_RENAMED_CLASSES = {
    "_ByName": "CallsByName",
    "_Callback": "Callback",
    "_Pool": "ResultPool",
    "Mailbox": "CompiledReport",
}


class _StandIn(ModuleType):
    """An old module, whose attributes are those of the module that it became."""

    def __getattr__(self, name: str) -> object:
        # Tools such as `inspect` ask every loaded module for `__file__`. A stand-in has none.
        if name.startswith("__"):
            raise AttributeError(name)
        old_path = self.__name__.removeprefix(f"{_PACKAGE}.")
        home = importlib.import_module(f"{_PACKAGE}.{_MOVED_MODULES[old_path]}")
        return getattr(home, _RENAMED_CLASSES.get(name, name))


def install() -> None:
    """Make the old paths importable. Pickle imports the package, and so calls this, first."""
    for old_path in _MOVED_MODULES:
        name = f"{_PACKAGE}.{old_path}"
        sys.modules[name] = _StandIn(name)
