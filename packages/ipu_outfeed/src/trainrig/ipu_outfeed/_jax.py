"""Reaches the JAX primitive, or refuses a JAX that it does not fit.

TensorFlow and others import whichever JAX is installed, so an unfit one must not get in the way of
code that never uses it.
"""

import functools
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

from . import _stack
from ._block import Route

OLDEST = (0, 10)
Stage = Callable[[Route, Sequence[Any]], bool]


@functools.cache
def _load() -> Stage | str:
    """Return the function that stages an entry, or the reason why there is none."""
    version = sys.modules["jax"].__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST:
        return f"JAX {version} is not supported; install jax>={OLDEST[0]}.{OLDEST[1]}"
    try:
        from ._jax_private import stage
    except (ImportError, AttributeError, TypeError) as error:
        return (
            f"JAX {version} is not supported, as its internals differ ({error}); upgrade "
            "trainrig-ipu-outfeed or install an earlier JAX"
        )
    return stage


def check_supported() -> None:
    if isinstance(reason := _load(), str):
        raise RuntimeError(reason)


def stage(route: Route, leaves: Sequence[Any]) -> bool:
    """Enqueue through the transformation that is under way; return False if there is none."""
    if not isinstance(loaded := _load(), str):
        return loaded(route, leaves)
    if any(module.startswith("jax.") for module, _ in _stack.callers()):
        raise RuntimeError(loaded)
    return False
