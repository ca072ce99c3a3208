"""Copies of concrete tensors, of whichever frameworks the caller has loaded."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# NumPy's letters for the dtypes of objects, bytes and text.
_NOT_NUMERIC = "OSU"
# How the names begin of the torch dtypes that NumPy has only through the package ml_dtypes.
_ML_DTYPES = ("bfloat", "float8")


def is_torch(value: object) -> bool:
    """Whether `value` is a torch tensor. This never imports torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def not_an_array(value: object) -> TypeError:
    """Return the error for a leaf that is no dense array of numbers or booleans."""
    return TypeError(
        f"cannot send a {type(value).__name__} of dtype {getattr(value, 'dtype', 'unknown')} to "
        "the host; expected dense tensors of numbers or booleans, in dicts, lists, tuples, "
        "dataclasses or JAX pytrees. Make sparse or ragged tensors dense, and send ids in place "
        "of strings"
    )


def in_a_map(name: str) -> NotImplementedError:
    """Return the error for an enqueue inside the vectorising or parallel map called `name`."""
    return NotImplementedError(
        f"cannot enqueue inside {name}; return the value from the mapped function and enqueue it "
        "outside"
    )


def unwrap(value: Any) -> Any:
    """Return a Keras variable's tensor, and anything else as it is."""
    # Without Keras 3, this is the empty tuple of classes, of which nothing is an instance.
    variable_class: Any = getattr(sys.modules.get("keras"), "Variable", ())
    if isinstance(value, variable_class):
        return value.value
    return value


def snapshot(value: Any) -> Any:
    """Return a copy that later writes cannot reach. A torch tensor stays on its device."""
    if is_torch(value):
        _check_readable(value)
        return value.detach().clone()
    try:
        array = np.array(value)
    except ValueError as error:  # its rows differ in length
        raise not_an_array(value) from error
    if array.dtype.kind in _NOT_NUMERIC:
        raise not_an_array(value)
    return array


def _check_readable(tensor: Any) -> None:
    """Refuse now a torch tensor that would otherwise fail when it is read, or never arrive."""
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_nested:
        raise not_an_array(tensor)
    if tensor.is_meta:
        raise TypeError("cannot send a meta tensor to the host, as it has no data; use a real one")
    # Under vmap, a tensor hides the mapped axis of the one that it wraps.
    if torch.func.debug_unwrap(tensor).ndim != tensor.ndim:
        raise in_a_map("torch.vmap")
    if torch.jit.is_tracing():
        raise NotImplementedError(
            "cannot enqueue inside torch.jit.trace, whose result would not; use torch.compile"
        )


def to_numpy(value: Any) -> Array:
    """Return a writable array with the bits of a snapshot, or of a compiled step's result.

    This waits for the device. A NumPy array is returned as it is, not copied.
    """
    if isinstance(value, np.ndarray):
        return value
    if not is_torch(value):
        return np.array(value)
    dtype_name = str(value.dtype).removeprefix("torch.")
    if dtype_name.startswith(_ML_DTYPES):
        return _to_ml_dtype(value, dtype_name)
    return np.asarray(value.numpy(force=True))


def _to_ml_dtype(tensor: Any, dtype_name: str) -> Array:
    """Convert a tensor that torch itself cannot, by passing its bits as integers."""
    try:
        import ml_dtypes
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"NumPy has no {dtype_name} of its own; install trainrig-ipu-outfeed[torch]",
            name=error.name,
        ) from error

    torch = sys.modules["torch"]
    same_width = torch.int16 if tensor.itemsize == 2 else torch.int8
    bits = to_numpy(tensor.view(same_width))
    return np.asarray(bits.view(getattr(ml_dtypes, dtype_name)))


# The arrays of consecutive entries, indexed [replica][leaf]. Each has the steps on its first axis,
# and may be a framework's tensor that is still on its device.
Stacked = Sequence[Sequence[Any]]


def one_step(leaves: Sequence[Any]) -> list[Any]:
    """Give each leaf of a single entry a step axis of length 1."""
    return [leaf[None] for leaf in leaves]


def count_bytes(replicas: Stacked) -> int:
    """Return the size of all the arrays, without waiting for the device."""
    total = 0
    for leaves in replicas:
        for leaf in leaves:
            total += int(leaf.nbytes)
    return total


def fetch(replicas: Stacked) -> list[list[Array]]:
    """Wait for the device, and return the same arrays in NumPy."""
    return [list(map(to_numpy, leaves)) for leaves in replicas]


def unstack(stacked: Array) -> list[Array]:
    """Return a view of each step."""
    # Plain iteration would give NumPy scalars in place of zero-dimensional arrays.
    return [stacked[step, ...] for step in range(len(stacked))]


def whole_batches(shards: Sequence[Array]) -> Array:
    """Join one leaf's arrays from all replicas, so that each step has its whole batch.

    Shards of `[steps, 3, 10]` and `[steps, 2, 10]` give `[steps, 5, 10]`. Where each replica has
    one number per step, there is no batch axis to join, and the result is `[steps, replicas]`.
    """
    if len(shards) == 1:
        return shards[0]
    if shards[0].ndim > 1:
        return np.concatenate(shards, axis=1)
    return np.stack(shards, axis=1)
