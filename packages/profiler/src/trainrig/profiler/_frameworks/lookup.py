"""Fetch a framework's private names, and say so clearly when one has moved.

A path is written "module:attribute.attribute", and starts with the framework's name. A *tool* is
what the user loses without it, in words that fit the sentence "... will not work".
"""

import inspect
import pkgutil
import sys
import warnings
from collections.abc import Collection
from types import CodeType
from typing import Any

# A warning is attributed to the first caller outside this package.
_PACKAGE = "trainrig.profiler."


def moved(framework: str, tool: str, what: str) -> RuntimeError:
    """Return the error for a framework that is not as a tool expects, in the way `what` says."""
    version = getattr(sys.modules.get(framework), "__version__", "(version unknown)")
    return RuntimeError(
        f"{tool} will not work with {framework} {version}: {what}; upgrade trainrig-profiler, "
        f"or install a {framework} that 'trainrig-profiler[{framework}]' supports"
    )


def warn(problem: Exception) -> None:
    """Report a problem that costs the user one tool, and should not stop their program."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(str(problem), RuntimeWarning, stacklevel=level)


def _framework_of(path: str) -> str:
    return path.partition(":")[0].partition(".")[0]


def find(path: str, tool: str) -> Any:
    """Return the object at a path, or raise RuntimeError.

    >>> find("json:JSONDecoder.decode", "reading").__name__
    'decode'
    """
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError) as error:
        name = path.replace(":", ".").rstrip(".")
        raise moved(_framework_of(path), tool, f"{name} is gone") from error


def find_code(path: str, tool: str, variables: Collection[str]) -> CodeType:
    """Return the code of a function whose local `variables` will be read from the call stack."""
    code = getattr(inspect.unwrap(find(path, tool)), "__code__", None)
    if isinstance(code, CodeType) and {*code.co_varnames, *code.co_cellvars} >= set(variables):
        return code
    what = f"{path.replace(':', '.')} no longer has the variables {', '.join(variables)}"
    raise moved(_framework_of(path), tool, what)


def variables_of_caller(code: CodeType) -> dict[str, Any] | None:
    """Return the local variables of the innermost running call of `code`, if there is one."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is code:
            return dict(frame.f_locals)
        frame = frame.f_back
    return None
