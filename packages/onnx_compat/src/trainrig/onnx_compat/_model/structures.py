"""Nested inputs and outputs: naming their leaves, and lining samples up with them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from .._core.types import Array
from .._errors import summary


def to_array(value: Any) -> Array:
    """Convert a tensor to what onnxruntime uses: str for bytes, and float32 for bfloat16."""
    if isinstance(value, tf.data.Dataset | keras.utils.PyDataset | Iterator):
        raise TypeError(
            f"got a {type(value).__name__} as a sample, expected arrays; pass the inputs of one "
            "batch, as in next(iter(dataset))[0]"
        )
    array = np.asarray(value)
    if array.dtype.kind in "OSU":
        items = array.ravel().tolist()
        texts = [x.decode(errors="replace") if isinstance(x, bytes) else x for x in items]
        return np.array(texts, dtype=object).reshape(array.shape)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def named_leaves(structure: Any) -> Iterator[tuple[str, Any]]:
    """Yield the leaves that are not None. Those in a dict are named by their path, others ""."""
    for path, leaf in keras.tree.flatten_with_path(structure):
        if leaf is not None:
            has_key = any(isinstance(step, str) for step in path)
            yield "_".join(map(str, path)) if has_key else "", leaf


def distinct(names: Sequence[str], taken: Sequence[str] = ()) -> list[str]:
    result: list[str] = []
    for name in names:
        candidate, count = name, 0
        while candidate in result or candidate in taken or (count and candidate in names):
            count += 1
            candidate = f"{name}_{count}"
        result.append(candidate)
    return result


def is_array_like(value: Any) -> bool:
    """Tell an array, which may be written as nested lists of numbers, from a list of arrays."""
    if not isinstance(value, list | tuple):
        return not isinstance(value, Mapping)
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, int | float | str | bytes)


def is_shape(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(n is None or isinstance(n, int) for n in value)


def map_leaves(change: Callable[[Any], Any], structure: Any, is_leaf: Callable[[Any], bool]) -> Any:
    if is_leaf(structure):
        return change(structure)
    if isinstance(structure, Mapping):
        return {key: map_leaves(change, value, is_leaf) for key, value in structure.items()}
    items = [map_leaves(change, item, is_leaf) for item in structure]
    return tuple(items) if isinstance(structure, tuple) else items


def in_order(names: Sequence[str], given: Any, what: str) -> list[Any]:
    """Line up an array, list or dict with the inputs."""
    if isinstance(given, Mapping):
        if set(given) == set(names):
            return [given[name] for name in names]
        if all(map(is_array_like, given.values())):
            raise ValueError(f"{what} has the keys {sorted(given)}, but the inputs are {names}")
    if len(leaves := _leaves(given)) != len(names):
        raise ValueError(f"{what} has {len(leaves)} entries, but the inputs are {names}")
    return leaves


def _leaves(structure: Any) -> list[Any]:
    if is_array_like(structure):
        return [structure]
    if isinstance(structure, Mapping):
        structure = [structure[key] for key in sorted(structure)]
    return [leaf for item in structure for leaf in _leaves(item)]


def match_samples(specs: Sequence[Any], samples: Any) -> list[Array]:
    ordered = in_order([spec.name for spec in specs], samples, "sample_inputs")
    return [_as_input(spec, sample) for spec, sample in zip(specs, ordered, strict=True)]


def _as_input(spec: Any, sample: Any) -> Array:
    name, shape, array = spec.name, spec.shape, to_array(sample)
    if not array.size:
        raise ValueError(f"the sample for input {name!r} is empty: {array.shape}")
    if isinstance(array.flat[0], str) != (spec.dtype == tf.string):
        raise ValueError(f"input {name!r} takes {spec.dtype.name}, unlike its sample")
    try:
        array = array.astype(spec.dtype.as_numpy_dtype, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"bad sample for input {name!r}: {summary(error)}") from error
    if shape.is_compatible_with(array.shape):
        return array
    if array.ndim == shape.rank and shape.is_compatible_with(array[: shape[0]].shape):
        return array[: shape[0]]  # A fixed batch size takes the first rows.
    if shape.is_compatible_with((*array.shape, 1)) and shape[-1] == 1:
        return array[..., None]  # Keras accepts a missing last axis of size one, too.
    lacks_batch = shape.is_compatible_with((1, *array.shape))
    raise ValueError(
        f"input {name!r} has shape {shape}, but its sample has {array.shape}"
        + ("; add the batch axis with sample[None]" if lacks_batch else "")
    )
