"""Really changes a loaded framework, as one of its later releases might."""

import contextlib
import sys
from types import CodeType, FunctionType

import pytest


@contextlib.contextmanager
def later_release():
    """Give a `MonkeyPatch` whose changes the package sees as if it had just been imported."""
    forget_lookups()
    try:
        with pytest.MonkeyPatch.context() as patch:
            yield patch
    finally:
        forget_lookups()


def forget_lookups():
    for name, module in list(sys.modules.items()):
        if name.startswith("trainrig.ipu_outfeed._backends."):
            for value in vars(module).values():
                if hasattr(value, "cache_clear"):
                    value.cache_clear()


def rename(patch, module, old):
    """Rename a function, class or local name throughout one module, which goes on working."""
    new = f"{old}_renamed"

    def in_names(names):
        return tuple(new if name == old else name for name in names)

    def in_code(code):
        constants = [in_code(c) if isinstance(c, CodeType) else c for c in code.co_consts]
        return code.replace(
            co_name=new if code.co_name == old else code.co_name,
            co_qualname=".".join(in_names(code.co_qualname.split("."))),
            co_names=in_names(code.co_names),
            co_consts=tuple(constants),
        )

    changed = False
    for function in functions_of(module):
        code = in_code(function.__code__)
        if code != function.__code__:
            patch.setattr(function, "__code__", code)
            changed = True
    if old in vars(module):
        patch.setattr(module, new, getattr(module, old), raising=False)
        patch.delattr(module, old)
        changed = True
    assert changed, f"{module.__name__} has no {old}"


def functions_of(module):
    candidates = list(vars(module).values())
    for value in vars(module).values():
        if isinstance(value, type):
            candidates += vars(value).values()
    found = set()
    for value in candidates:
        while callable(value):  # down through its decorators
            if isinstance(value, FunctionType) and value.__globals__ is vars(module):
                found.add(value)
            value = getattr(value, "__wrapped__", None)
    return found
