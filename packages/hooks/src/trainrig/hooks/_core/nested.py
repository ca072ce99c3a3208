"""Tensors inside what modules take and return: tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, MutableMapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor

Path = tuple[Any, ...]


def _items(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, tuple | list):
        return enumerate(value)
    if value is None or isinstance(value, int | float | str):
        return ()
    if isinstance(value, MutableMapping):
        return value.items()
    if isinstance(value, SimpleNamespace):
        return vars(value).items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return ()


def _rebuild(value: Any, items: dict[Any, Any]) -> Any:
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(list(items.values()))
    rebuilt = copy.copy(value)
    for key, item in items.items():
        if isinstance(value, list | MutableMapping):
            rebuilt[key] = item
        else:
            object.__setattr__(rebuilt, key, item)  # the dataclass may be frozen
    return rebuilt


def map_with_paths(fn: Callable[[Path, Tensor], Any], value: Any, path: Path = ()) -> Any:
    """Put `fn(path, tensor)` for each tensor, in copies of the containers that this changes."""
    if isinstance(value, Tensor):
        return fn(path, value)
    old = dict(_items(value))
    new = {key: map_with_paths(fn, item, (*path, key)) for key, item in old.items()}
    return value if all(new[key] is item for key, item in old.items()) else _rebuild(value, new)


def map_tensors(fn: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return fn(value)
    return map_with_paths(lambda _, tensor: fn(tensor), value)


def leaves(value: Any, path: Path = ()) -> dict[Path, Any]:
    """Return everything in `value` that is not a container, by its path."""
    if isinstance(value, Tensor) or not (items := list(_items(value))):
        return {path: value}
    return {p: leaf for key, item in items for p, leaf in leaves(item, (*path, key)).items()}


def tensors_by_path(value: Any) -> dict[Path, Tensor]:
    return {path: leaf for path, leaf in leaves(value).items() if isinstance(leaf, Tensor)}


def tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return tensors_among(value if type(value) is tuple else [item for _, item in _items(value)])


def tensors_among(values: Iterable[Any]) -> list[Tensor]:
    """Return the tensors in all `values`, in few calls: a watch does this for every module."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif value is not None and type(value) is not bool:
            found += tensors(value)
    return found
