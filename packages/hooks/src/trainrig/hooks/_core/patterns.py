"""Module names without wrappers' prefixes, and the patterns that select among them.

Each `tool` argument here is the name of the public function at work, for error messages.
"""

import difflib
import fnmatch
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from . import self_checks, torch_private

_SinglePattern = str | type[nn.Module] | nn.Module | Callable[[str, nn.Module], object]
Pattern = _SinglePattern | Sequence[_SinglePattern]

_MOST_NEAR_NAMES = 5
_MOST_EXAMPLE_NAMES = 8


def named_modules(model: nn.Module, tool: str) -> dict[str, nn.Module]:
    """Return every module under each of its names, as they are before any wrapping.

    >>> shared = nn.Tanh()
    >>> list(named_modules(nn.DataParallel(nn.Sequential(shared, shared)), "capture"))
    ['', '0', '1']
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module as the model, got {type(model).__name__}")
    self_checks.require(tool, self_checks.submodules)
    walk = _ModuleWalk(tool)
    walk.visit({"": model}, prefix="")
    return walk.found


class _ModuleWalk:
    """Collects the modules of a tree in `found`, parents first."""

    def __init__(self, tool: str) -> None:
        self.found: dict[str, nn.Module] = {}
        self._tool = tool
        # The ids of the modules above the present one. A child may refer back to one of them.
        self._ancestors: set[int] = set()
        # Classes known to wrap nothing. A model has few classes, so this spares most of the tests.
        self._plain_classes: set[type] = set()

    def visit(self, children: Mapping[str, Any], prefix: str) -> None:
        """Add `children` and everything below them."""
        found, plain_classes = self.found, self._plain_classes
        for key, module in children.items():
            if type(module) not in plain_classes:
                if module is None:
                    continue
                module = _unwrapped(module, self._tool)
                plain_classes.add(type(module))

            grandchildren = torch_private.children(module)
            if not grandchildren:
                found[prefix + key] = module
            elif id(module) not in self._ancestors:
                name = prefix + key
                found[name] = module
                self._ancestors.add(id(module))
                self.visit(grandchildren, prefix_of(name))
                self._ancestors.remove(id(module))


def _unwrapped(module: nn.Module, tool: str) -> nn.Module:
    """Return the module inside any number of torch's wrappers."""
    attribute = torch_private.wrapped_attribute(type(module))
    if attribute is None and not torch_private.is_moved_wrapper(module):
        return module
    # Carrying on with a wrapper that we cannot open would change every name below it.
    if attribute is None or not hasattr(module, attribute):
        raise self_checks.unsupported(tool, f"unwrapping {type(module).__name__}")
    return _unwrapped(getattr(module, attribute), tool)


def prefix_of(name: str) -> str:
    """Return what the names below this module start with: "a.b." for "a.b", and "" for ""."""
    return f"{name}." if name else ""


def label(name: str) -> str:
    """Return a module's name for a message, where the model's empty one would not show."""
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


def select(model: nn.Module, pattern: Pattern, tool: str) -> dict[str, nn.Module]:
    """Return the matching modules by name, in the model's order, without containers.

    Every item of a list must match something, so that a misspelt one does not go unnoticed.
    """
    modules = named_modules(model, tool)
    parts: list[Any] = [pattern]
    if isinstance(pattern, list | tuple | set):
        parts = list(pattern)
    if not parts:
        raise ValueError("the list of patterns is empty; pass '*' for every module")

    chosen: set[str] = set()
    for part in parts:
        names = _matches(part, modules, tool)
        if not names:
            raise ValueError(f"no module matches {part!r}; {_suggestions(part, modules)}")
        runnable = [name for name in names if can_run(modules[name])]
        if not runnable:
            children = f"{prefix_of(names[0])}?"
            raise ValueError(
                f"{part!r} matches only containers, which have no forward to hook; "
                f"name their children, as in {children!r}"
            )
        chosen.update(runnable)
    return {name: modules[name] for name in filter(chosen.__contains__, modules)}


def _matches(pattern: _SinglePattern, modules: dict[str, nn.Module], tool: str) -> list[str]:
    if isinstance(pattern, str):
        # An exact name goes first, since a name such as "a[0]" is also a glob for another.
        if pattern in modules:
            return [pattern]
        glob = re.compile(fnmatch.translate(pattern))
        return list(filter(glob.match, modules))
    if isinstance(pattern, type):
        return [name for name, module in modules.items() if isinstance(module, pattern)]
    if isinstance(pattern, nn.Module):
        target = _unwrapped(pattern, tool)
        return [name for name, module in modules.items() if module is target]
    if not callable(pattern):
        raise TypeError(
            "expected a glob, a module class, a module, a predicate of (name, module) or a list "
            f"of these as the pattern, got {pattern!r}"
        )
    require_arguments(pattern, "name", "module")
    return [name for name, module in modules.items() if pattern(name, module)]


def _suggestions(pattern: _SinglePattern, modules: dict[str, nn.Module]) -> str:
    """Say what the user may have meant by a pattern that matched nothing."""
    if isinstance(pattern, type):
        classes = sorted({type(module).__name__ for module in modules.values()})
        return f"the model's classes are {', '.join(classes)}"

    names = [name for name, module in modules.items() if name and can_run(module)]
    if isinstance(pattern, str):
        # The commonest slip is to leave out the parents, as "act" for "net.act".
        near = fnmatch.filter(names, f"*.{pattern}")
        if not near:
            near = difflib.get_close_matches(pattern, names, _MOST_NEAR_NAMES)
        if near:
            return f"did you mean {', '.join(map(repr, near[:_MOST_NEAR_NAMES]))}?"
    examples = ["", *names[:_MOST_EXAMPLE_NAMES]]
    return f"names begin with {', '.join(map(repr, examples))} ('' is the model itself)"
