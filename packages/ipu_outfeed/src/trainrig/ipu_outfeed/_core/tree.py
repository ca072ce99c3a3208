"""Nested dicts, lists and tuples, in Python plain enough for `torch.compile` to trace.

The frameworks' own tree modules each need their framework, and disagree on `None` and key order.
Here a dict keeps its order, and `None` is part of the structure rather than a leaf. Dataclasses and
the classes registered with JAX are containers too.

>>> leaves, spec = flatten({"b": [1, None], "a": 2})
>>> leaves, paths(spec)
([1, 2], [('b', 0), ('a',)])
>>> unflatten(spec, [10, 20])
{'b': [10, None], 'a': 20}
"""

import dataclasses
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

# How a value nests: LEAF, NONE, or (container type, dict keys, the children's specs). It is made of
# plain tuples so that it is hashable, and so that `torch.compile` takes it for a constant.
Spec = Any
LEAF = "leaf"
NONE = "none"


class _JaxNode(NamedTuple):
    """Stands for the container type of a class that is registered as a JAX pytree."""

    structure: Any


def flatten(value: Any) -> tuple[list[Any], Spec]:
    """Return the leaves of `value`, depth first, and the spec that puts them back."""
    leaves: list[Any] = []
    spec = _describe(value, leaves)
    return leaves, spec


def _describe(value: Any, leaves: list[Any]) -> Spec:
    """Return the spec of `value`, and append its leaves to `leaves`."""
    if value is None:
        return NONE
    if isinstance(value, Mapping):
        keys = tuple(value.keys())
        children = [_describe(value[key], leaves) for key in keys]
        return (dict, keys, tuple(children))
    if isinstance(value, (list, tuple)):
        children = [_describe(item, leaves) for item in value]
        return (_sequence_type(value), (), tuple(children))
    is_array = hasattr(value, "dtype") and hasattr(value, "ndim")
    if not is_array and not isinstance(value, (int, float, complex)):
        container, keys, items = _open_object(value)
        if container is not None:
            return (container, keys, tuple([_describe(item, leaves) for item in items]))
    leaves.append(value)
    return LEAF


def _open_object(value: Any) -> tuple[Any, tuple[str, ...], list[Any]]:
    """Return the container type, keys and items of a pytree or dataclass; else no type."""
    jax = sys.modules.get("jax")
    if jax is not None and not jax.tree_util.all_leaves([value]):
        items, structure = jax.tree.flatten(value, is_leaf=lambda item: item is not value)
        return _JaxNode(structure), (), items
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = tuple([field.name for field in dataclasses.fields(value)])
        return type(value), names, [getattr(value, name) for name in names]
    return None, (), []


def _sequence_type(value: Any) -> type:
    """A named tuple keeps its class. Other subclasses, such as Keras's tracked lists, do not."""
    if isinstance(value, list):
        return list
    if hasattr(value, "_fields"):
        return type(value)
    return tuple


def unflatten(spec: Spec, leaves: Iterable[Any]) -> Any:
    """Nest `leaves` as `spec` says."""
    return _build(spec, iter(leaves))


def _build(spec: Spec, leaves: Iterator[Any]) -> Any:
    if spec == LEAF:
        return next(leaves)
    if spec == NONE:
        return None
    container, keys, children = spec
    items = [_build(child, leaves) for child in children]
    if container is dict:
        return dict(zip(keys, items, strict=True))
    if container in (list, tuple):
        return container(items)
    if isinstance(container, _JaxNode):
        return container.structure.unflatten(items)
    if issubclass(container, tuple):  # a named one
        return container(*items)
    # A dataclass. Its constructor may check shapes, which a step axis has changed.
    instance = object.__new__(container)
    for name, item in zip(keys, items, strict=True):
        object.__setattr__(instance, name, item)
    return instance


def rearrange(leaves: Sequence[Any], spec: Spec, *, like: Spec) -> Sequence[Any] | None:
    """Return the leaves in the order of `like`, or None if more differs than the order of keys.

    >>> rearrange(*flatten({"a": 1, "b": 2}), like=flatten({"b": 0, "a": 0})[1])
    [2, 1]
    """
    if spec == like:
        return leaves
    if _unordered(spec) != _unordered(like):
        return None
    by_path = dict(zip(paths(spec), leaves, strict=True))
    return [by_path[path] for path in paths(like)]


def _unordered(spec: Spec) -> Any:
    """Return what is equal for two specs if they differ only in the order of their dicts' keys."""
    if spec in (LEAF, NONE):
        return spec
    container, keys, children = spec
    names = keys or range(len(children))
    return container, dict(zip(names, map(_unordered, children), strict=True))


def paths(spec: Spec) -> list[tuple[Any, ...]]:
    """Return the keys and indices that lead to each leaf, in the order of `flatten`."""
    if spec == LEAF:
        return [()]
    if spec == NONE:
        return []
    _, keys, children = spec
    found = []
    for key, child in zip(keys or range(len(children)), children, strict=True):
        for rest in paths(child):
            found.append((key, *rest))
    return found
