"""Keeps the module paths of earlier releases importable, because pickles name them.

A pickle stores a class or function as its module's path and its own name. Whenever a module that
defines a public name moves, add it to `MOVED`.
"""

import importlib
import sys
from types import ModuleType

PACKAGE = "trainrig.ipu_outfeed"

# From the old path to the present one. `_queue`, `_recorder` and `_wrappers` need no line, as they
# still have their public names.
MOVED = {
    "_attach": "_keras.attach",
    "_shards": "_files.shards",
    "_step": "_files.step",
}


class MovedModule(ModuleType):
    """Stands at a module's old path, and looks each name up at the new one."""

    def __init__(self, old_path: str, new_path: str) -> None:
        super().__init__(old_path)
        self._new_path = new_path

    def __getattr__(self, name: str) -> object:
        # Tools that scan `sys.modules` ask for `__file__` and the like, and would take this for a
        # second copy of the new module.
        if name.startswith("__"):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(self._new_path), name)


def install() -> None:
    """Put a stand-in for each moved module where `import` and `pickle` look first."""
    for old, new in MOVED.items():
        old_path = f"{PACKAGE}.{old}"
        sys.modules[old_path] = MovedModule(old_path, f"{PACKAGE}.{new}")
