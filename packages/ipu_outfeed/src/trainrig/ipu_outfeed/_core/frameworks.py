"""Looks up a framework's private names, and words the error for one that has moved.

Each name is looked up by the tool that needs it, when it first does. A release of a framework that
moves one name then stops that tool alone, with an error that says so.
"""

import pkgutil
import re
import sys
from typing import Any, NamedTuple

from . import stack


def lookup(path: str) -> Any:
    """Return the object at a path such as `"os.path:join"`, or None if there is none."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


class Framework(NamedTuple):
    """A framework that the caller has already imported."""

    package: str
    title: str

    @property
    def version(self) -> str:
        """The version as the framework states it, such as `"2.13.0+cpu"`."""
        return str(sys.modules[self.package].__version__)

    @property
    def release(self) -> tuple[int, ...]:
        """The major and minor version, such as `(2, 13)`."""
        numbers = re.findall(r"\d+", self.version)
        return tuple(map(int, numbers[:2]))

    def require(self, path: str, *, tool: str) -> Any:
        """Return what `lookup` finds, or raise that `tool` cannot work without it."""
        found = lookup(path)
        if found is None:
            raise self.lacks(path.replace(":", "."), tool=tool)
        return found

    def lacks(self, name: str, *, tool: str) -> RuntimeError:
        """Return the error for a name that `tool` needs and this version does not have."""
        return self.unsupported(f"it has no {name}", tool=tool)

    def unsupported(self, reason: str, *, tool: str) -> RuntimeError:
        """Return the error for a version whose internals `tool` does not fit."""
        return RuntimeError(
            f"{self.title} {self.version} is not supported by {tool}, as {reason}; upgrade "
            f"trainrig-ipu-outfeed or install an earlier {self.title}"
        )

    def is_running(self) -> bool:
        """Whether any of this framework's code is on the stack.

        Frameworks import one another, so one that is loaded may have no part in the call at hand.
        If so, it does not matter whether this package fits it.
        """
        for frame in stack.frames():
            module = frame.f_globals.get("__name__", "")
            if module.partition(".")[0] == self.package:
                return True
        return False


JAX = Framework("jax", "JAX")
KERAS = Framework("keras", "Keras")
TENSORFLOW = Framework("tensorflow", "TensorFlow")
TORCH = Framework("torch", "torch")
