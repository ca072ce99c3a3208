"""Looks up the internal names of a framework, and fails loudly when one has moved."""

import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from .._errors import IncompatibleFramework


def missing(framework: str, what: str) -> IncompatibleFramework:
    """Return the error for an installed `framework`, such as "keras", that lacks `what`."""
    version = importlib.import_module(framework).__version__
    return IncompatibleFramework(
        f"{framework} {version} has no {what}, which trainrig.onnx_compat relies on; install "
        f"another version of {framework}, or a newer trainrig-onnx-compat"
    )


def attribute(framework: str, owner: Any, name: str) -> Any:
    """Return an attribute that `framework` gives one of its modules, classes or objects."""
    try:
        return getattr(owner, name)
    except AttributeError as error:
        named = owner if isinstance(owner, ModuleType | type) else type(owner)
        raise missing(framework, f"{named.__name__}.{name}") from error


def module(path: str) -> ModuleType:
    """Import a module of a framework, such as "keras.src.export.onnx"."""
    try:
        return importlib.import_module(path)
    except ImportError as error:
        raise missing(path.partition(".")[0], f"module {path}") from error


def member(path: str, name: str) -> Any:
    """Do what `from <path> import <name>` does, for a module of a framework."""
    return attribute(path.partition(".")[0], module(path), name)


@contextlib.contextmanager
def naming_tool(tool: str) -> Iterator[None]:
    """Say which of this package's functions, such as "export", a moved name has stopped."""
    try:
        yield
    except IncompatibleFramework as error:
        raise IncompatibleFramework(f"{tool} cannot run: {error}") from error
