"""Nested dicts, lists and tuples, in Python plain enough for `torch.compile` to trace.

The frameworks' own tree modules each need their framework, and disagree on `None` and key order.
Here a dict keeps its order, and `None` is part of the structure rather than a leaf.

>>> leaves, spec = flatten({"b": [1, None], "a": 2})
>>> leaves, paths(spec)
([1, 2], [('b', 0), ('a',)])
>>> unflatten(spec, [10, 20])
{'b': [10, None], 'a': 20}
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

# How a value nests: LEAF, NONE, or (container type, dict keys, the children's specs). It is made of
# plain tuples so that it is hashable, and so that `torch.compile` takes it for a constant.
Spec = Any
LEAF = "leaf"
NONE = "none"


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
    leaves.append(value)
    return LEAF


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
    return container(*items)  # a named tuple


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
