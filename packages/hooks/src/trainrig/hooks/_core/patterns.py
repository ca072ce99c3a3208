"""Module names without wrappers' prefixes, and the patterns that select among them."""

import difflib
import fnmatch
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from . import torch_private

_One = str | type[nn.Module] | nn.Module | Callable[[str, nn.Module], object]
Pattern = _One | Sequence[_One]


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return every module under each of its names, as they are before any wrapping."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module as the model, got {type(model).__name__}")
    found: dict[str, nn.Module] = {}
    _visit({"": model}, "", found, set(), set())
    return found


def _visit(
    children: Mapping[str, Any],
    prefix: str,
    found: dict[str, nn.Module],
    ancestors: set[int],
    plain: set[type],
) -> None:
    """Add `children` and all below them to `found`. `plain` has classes known to wrap nothing."""
    for key, module in children.items():
        if type(module) not in plain:
            if (module := _unwrapped(module)) is None:
                continue
            plain.add(type(module))
        if not (below := torch_private.children(module)):
            found[prefix + key] = module
        elif (identity := id(module)) not in ancestors:
            found[name := prefix + key] = module
            ancestors.add(identity)
            _visit(below, name and name + ".", found, ancestors, plain)
            ancestors.remove(identity)


def _unwrapped(module: Any) -> Any:
    while attribute := torch_private.wrapped_attribute(type(module)):
        module = getattr(module, attribute)
    return module


def label(name: str) -> str:
    return name or "(model)"


def can_run(module: nn.Module) -> bool:
    """Tell a layer from a container such as ModuleList, which has no forward."""
    return getattr(module.forward, "__func__", None) is not nn.Module.forward


def require_arguments(fn: Any, *names: str) -> None:
    """Fail now, and not deep inside a forward pass, if `fn` cannot take these arguments."""
    expected = f"expected a function of ({', '.join(names)})"
    if not callable(fn):
        raise TypeError(f"{expected}, got {fn!r}")
    try:
        signature = inspect.signature(fn)
    except ValueError:  # many built-ins have none
        return
    try:
        signature.bind(*names)
    except TypeError:
        raise TypeError(f"{expected}, got one of {signature}") from None


def _matches(pattern: _One, modules: dict[str, nn.Module]) -> list[str]:
    if isinstance(pattern, str):
        if pattern in modules:
            return [pattern]
        return list(filter(re.compile(fnmatch.translate(pattern)).match, modules))
    if isinstance(pattern, type):
        return [name for name, module in modules.items() if isinstance(module, pattern)]
    if isinstance(pattern, nn.Module):
        target = _unwrapped(pattern)
        return [name for name, module in modules.items() if module is target]
    if not callable(pattern):
        raise TypeError(
            "expected a glob, a module class, a module, a predicate of (name, module) or a list "
            f"of these as the pattern, got {pattern!r}"
        )
    require_arguments(pattern, "name", "module")
    return [name for name, module in modules.items() if pattern(name, module)]


def _suggestions(pattern: _One, modules: dict[str, nn.Module]) -> str:
    names = [name for name, module in modules.items() if name and can_run(module)]
    if isinstance(pattern, type):
        classes = sorted({type(module).__name__ for module in modules.values()})
        return f"the model's classes are {', '.join(classes)}"
    if isinstance(pattern, str):
        near = fnmatch.filter(names, f"*.{pattern}") or difflib.get_close_matches(pattern, names, 5)
        if near:
            return f"did you mean {', '.join(map(repr, near[:5]))}?"
    return f"names begin with {', '.join(map(repr, ['', *names[:8]]))} ('' is the model itself)"


def select(model: nn.Module, pattern: Pattern) -> dict[str, nn.Module]:
    """Return the matching modules by name. Every item of a list must match something."""
    modules = named_modules(model)
    parts: list[Any] = list(pattern) if isinstance(pattern, list | tuple | set) else [pattern]
    if not parts:
        raise ValueError("the list of patterns is empty; pass '*' for every module")
    chosen: set[str] = set()
    for part in parts:
        names = _matches(part, modules)
        if not names:
            raise ValueError(f"no module matches {part!r}; {_suggestions(part, modules)}")
        if not (runnable := [name for name in names if can_run(modules[name])]):
            children = f"{names[0]}.?".lstrip(".")
            raise ValueError(
                f"{part!r} matches only containers, which have no forward to hook; "
                f"name their children, as in {children!r}"
            )
        chosen.update(runnable)
    return {name: modules[name] for name in filter(chosen.__contains__, modules)}
