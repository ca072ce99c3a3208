"""Reaches the JAX primitive, or refuses a JAX that it does not fit.

TensorFlow and others import whichever JAX is installed, so an unfit one must not get in the way of
code that never uses it.
"""

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from ..._core import extras
from ..._core.frameworks import JAX
from ..._core.routes import Route

OLDEST = (0, 10)


@functools.cache
def _load(name: str) -> ModuleType | str:
    """Return a module of this folder, or what went wrong in importing it under this JAX."""
    if JAX.release < OLDEST:
        return "it is too old"
    try:
        return importlib.import_module(f".{name}", __package__)
    except (ImportError, AttributeError, TypeError) as error:
        return f"its internals differ ({error})"


def _refusal(reason: str, *, tool: str) -> RuntimeError:
    if JAX.release < OLDEST:
        oldest = ".".join(map(str, OLDEST))
        return RuntimeError(f"JAX {JAX.version} is not supported; install jax>={oldest}")
    return JAX.unsupported(reason, tool=tool)


def require(name: str, *, tool: str) -> Any:
    """Return a module of this folder, or raise that `tool` does not fit this JAX."""
    extras.require("jax", extra="jax", tool=tool)
    loaded = _load(name)
    if isinstance(loaded, str):
        raise _refusal(loaded, tool=tool)
    return loaded


def check_capture(*, tool: str) -> None:
    """Raise unless a step can return what it enqueues under this JAX."""
    require("harvest", tool=tool)


def try_enqueue(route: Route, leaves: Sequence[Any]) -> bool:
    """Enqueue through the transformation that is under way; return False if there is none."""
    loaded = _load("private")
    if not isinstance(loaded, str):
        taken = bool(loaded.try_enqueue(route, leaves))
        if taken:  # JAX applies the rules of a loop or branch only after it has traced the body
            require("nesting_private", tool="enqueue in JAX code")
        return taken
    if JAX.is_running():
        raise _refusal(loaded, tool="enqueue in JAX code")
    return False
