"""Imports an optional dependency, or names the extra that installs it."""

import importlib
from typing import Any


def require(module: str, *, extra: str, tool: str) -> Any:
    """Return the module, which `tool` needs and the package's `extra` installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{tool} needs {error.name!r}; install trainrig-ipu-outfeed[{extra}]", name=error.name
        ) from error
