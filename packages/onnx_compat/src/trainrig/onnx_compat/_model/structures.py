"""Nested inputs and outputs: finding and naming their leaves, and turning those into arrays."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from .._core.types import Array


def to_array(value: Any) -> Array:
    """Convert a tensor to what onnxruntime uses: str for bytes, and float32 for bfloat16."""
    if isinstance(value, tf.data.Dataset | keras.utils.PyDataset | Iterator):
        raise TypeError(
            f"got a {type(value).__name__} as a sample, expected arrays; pass the inputs of one "
            "batch, as in next(iter(dataset))[0]"
        )
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    array = np.asarray(value)
    if array.dtype.kind in "OSU":  # Objects, bytes or str.
        texts = list(map(_decoded, array.ravel().tolist()))
        return np.array(texts, dtype=object).reshape(array.shape)
    if array.dtype.name == "bfloat16":
        return array.astype(np.float32)
    return array


def _decoded(item: Any) -> Any:
    if isinstance(item, bytes):
        return item.decode(errors="backslashreplace")
    return item


def named_leaves(structure: Any) -> Iterator[tuple[str, Any]]:
    """Yield the leaves that are not None. Those in a dict are named by their path, others "".

    >>> list(named_leaves([1, None, {"boxes": [2, 3]}]))
    [('', 1), ('2_boxes_0', 2), ('2_boxes_1', 3)]
    """
    for path, leaf in keras.tree.flatten_with_path(structure):
        if leaf is None:
            continue
        if any(isinstance(step, str) for step in path):
            yield "_".join(map(str, path)), leaf
        else:
            yield "", leaf


def distinct(names: Sequence[str], taken: Sequence[str] = ()) -> list[str]:
    """Add a suffix to each name that is repeated or `taken`, without taking a later one's name.

    >>> distinct(["y", "y", "y_1", "x"], taken=["x"])
    ['y', 'y_2', 'y_1', 'x_1']
    """
    result: list[str] = []
    for name in names:
        candidate = name
        count = 0
        while candidate in result or candidate in taken or (count and candidate in names):
            count += 1
            candidate = f"{name}_{count}"
        result.append(candidate)
    return result


def is_array_like(value: Any) -> bool:
    """Tell an array, which may be written as nested lists of numbers, from a list of arrays.

    >>> is_array_like([[1, 2]]), is_array_like([np.ones(2)])
    (True, False)
    """
    if not isinstance(value, list | tuple):
        return not isinstance(value, Mapping)
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, int | float | str | bytes)


def is_shape(value: Any) -> bool:
    """Recognise a plain shape, such as (1, None, 3)."""
    if not isinstance(value, list | tuple):
        return False
    return all(size is None or isinstance(size, int) for size in value)


def map_leaves(change: Callable[[Any], Any], structure: Any, is_leaf: Callable[[Any], bool]) -> Any:
    """Apply `change` to each leaf. Unlike in keras.tree, a list or a tuple can be a leaf."""
    if is_leaf(structure):
        return change(structure)
    if isinstance(structure, Mapping):
        return {key: map_leaves(change, value, is_leaf) for key, value in structure.items()}
    items = [map_leaves(change, item, is_leaf) for item in structure]
    if isinstance(structure, tuple):
        return tuple(items)
    return items


def in_order(names: Sequence[str], given: Any, what: str) -> list[Any]:
    """Return one entry of an array, list or dict for each of the inputs called `names`.

    A dict whose keys are those names is matched by key. Anything nested is flattened, and matched
    by position. `what` is the argument that `given` came in, for the error.
    """
    if isinstance(given, Mapping):
        if set(given) == set(names):
            return [given[name] for name in names]
        if all(map(is_array_like, given.values())):
            raise ValueError(f"{what} has the keys {sorted(given)}, but the inputs are {names}")
    leaves = list(_leaves(given))
    if len(leaves) != len(names):
        raise ValueError(f"{what} has {len(leaves)} entries, but the inputs are {names}")
    return leaves


def _leaves(structure: Any) -> Iterator[Any]:
    """Yield the arrays in a structure; a dict gives its own in the order of their keys."""
    if is_array_like(structure):
        yield structure
    elif isinstance(structure, Mapping):
        for key in sorted(structure):
            yield from _leaves(structure[key])
    else:
        for item in structure:
            yield from _leaves(item)
