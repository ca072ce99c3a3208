"""Tensors inside what modules take and return: tuples, lists, mappings and dataclasses.

A *path* is the tuple of indices, keys or field names that leads to an item. In
`(x, {"cache": [k, v]})`, that of `v` is `(1, "cache", 1)`. Other objects are not looked into.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, MutableMapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor

Path = tuple[Any, ...]


def _items(value: Any) -> Iterable[tuple[Any, Any]]:
    """Return the keys and items of a container, and nothing for any other object."""
    if isinstance(value, tuple | list):
        return enumerate(value)
    # The common scalars leave here, since the tests below are slow.
    if value is None or isinstance(value, int | float | str):
        return ()
    if isinstance(value, MutableMapping):
        return value.items()
    if isinstance(value, SimpleNamespace):
        return vars(value).items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = dataclasses.fields(value)
        return [(field.name, getattr(value, field.name, None)) for field in fields]
    return ()


def _rebuild(container: Any, items: dict[Any, Any]) -> Any:
    """Return a container of the same type that holds `items`."""
    if isinstance(container, tuple):
        # A named tuple's constructor takes its fields one by one, and its `_make` takes a list.
        make = getattr(container, "_make", type(container))
        return make(list(items.values()))
    rebuilt = copy.copy(container)
    for key, item in items.items():
        if isinstance(container, list | MutableMapping):
            rebuilt[key] = item
        else:
            object.__setattr__(rebuilt, key, item)  # the dataclass may be frozen
    return rebuilt


def map_with_paths(fn: Callable[[Path, Tensor], Any], value: Any, path: Path = ()) -> Any:
    """Put `fn(path, tensor)` for each tensor, in copies of the containers that this changes.

    A container in which nothing changes is returned itself, so that it stays shared with its owner.
    """
    if isinstance(value, Tensor):
        return fn(path, value)
    mapped = {}
    changed = False
    for key, item in list(_items(value)):
        mapped[key] = map_with_paths(fn, item, (*path, key))
        changed = changed or mapped[key] is not item
    if not changed:
        return value
    return _rebuild(value, mapped)


def map_tensors(fn: Callable[[Tensor], Any], value: Any) -> Any:
    """Put `fn(tensor)` for each tensor, as `map_with_paths` does."""
    if isinstance(value, Tensor):
        return fn(value)
    return map_with_paths(lambda _, tensor: fn(tensor), value)


def leaves(value: Any, path: Path = ()) -> dict[Path, Any]:
    """Return everything in `value` that has no items of its own, by its path.

    >>> leaves((1.5, {"cache": [None, "v"]}))
    {(0,): 1.5, (1, 'cache', 0): None, (1, 'cache', 1): 'v'}
    """
    if isinstance(value, Tensor):
        return {path: value}
    found: dict[Path, Any] = {}
    for key, item in _items(value):
        found |= leaves(item, (*path, key))
    return found or {path: value}


def contains(value: Any, kind: type) -> bool:
    """Tell whether `value`, or anything in it, is a `kind`, which may be a container itself."""
    return isinstance(value, kind) or any(contains(item, kind) for _, item in _items(value))


def tensors_by_path(value: Any) -> dict[Path, Tensor]:
    """Return the tensors in `value`, by their paths."""
    return {path: leaf for path, leaf in leaves(value).items() if isinstance(leaf, Tensor)}


def tensors(value: Any) -> list[Tensor]:
    """Return the tensors in `value`, in order."""
    if isinstance(value, Tensor):
        return [value]
    if type(value) is tuple:
        return tensors_among(value)
    return tensors_among([item for _, item in _items(value)])


def tensors_among(values: Iterable[Any]) -> list[Tensor]:
    """Return the tensors in all `values`, in few calls: a watch does this for every module."""
    found = []
    for value in values:
        if value is None or type(value) is bool:
            continue
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) is tuple:
            found += tensors_among(value)
        else:
            found += tensors(value)
    return found
