"""Nested dicts, lists and tuples, in Python plain enough for `torch.compile` to trace.

The frameworks' own tree modules each need their framework, and disagree on `None` and key order.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

# Hashable: LEAF, NONE, or (container type, dict keys, the children's specs).
Spec = Any
LEAF = "leaf"
NONE = "none"


def flatten(value: Any) -> tuple[list[Any], Spec]:
    leaves: list[Any] = []
    spec = _describe(value, leaves)
    return leaves, spec


def _describe(value: Any, leaves: list[Any]) -> Spec:
    if value is None:
        return NONE
    if isinstance(value, Mapping):
        keys = tuple(value.keys())
        return (dict, keys, tuple([_describe(value[key], leaves) for key in keys]))
    if isinstance(value, (list, tuple)):
        children = tuple([_describe(item, leaves) for item in value])
        if isinstance(value, list):
            return (list, (), children)
        return (type(value) if hasattr(value, "_fields") else tuple, (), children)
    leaves.append(value)
    return LEAF


def unflatten(spec: Spec, leaves: Iterable[Any]) -> Any:
    return _build(spec, iter(leaves))


def _build(spec: Spec, leaves: Iterator[Any]) -> Any:
    if spec == LEAF:
        return next(leaves)
    if spec == NONE:
        return None
    kind, keys, children = spec
    items = [_build(child, leaves) for child in children]
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    return kind(items) if kind in (list, tuple) else kind(*items)


def paths(spec: Spec) -> list[tuple[Any, ...]]:
    """Return the keys and indices that lead to each leaf, in the order of `flatten`."""
    if spec in (LEAF, NONE):
        return [()] if spec == LEAF else []
    _, keys, children = spec
    named = zip(keys or range(len(children)), children, strict=True)
    return [(key, *rest) for key, child in named for rest in paths(child)]
