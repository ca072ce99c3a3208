"""Copies of concrete tensors, of whichever frameworks the caller has loaded."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def not_an_array(value: object) -> TypeError:
    return TypeError(
        f"cannot send a {type(value).__name__} of dtype {getattr(value, 'dtype', 'unknown')} to "
        "the host; expected dense tensors of numbers or booleans, in dicts, lists and tuples. "
        "Make sparse or ragged tensors dense, and send ids in place of strings"
    )


def in_a_map(name: str) -> NotImplementedError:
    return NotImplementedError(
        f"cannot enqueue inside {name}; return the value from the mapped function and enqueue it "
        "outside"
    )


def unwrap(value: Any) -> Any:
    """Return a Keras variable's tensor, and anything else as it is."""
    variable: Any = getattr(sys.modules.get("keras"), "Variable", ())
    return value.value if isinstance(value, variable) else value


def snapshot(value: Any) -> Any:
    """Return a copy that later writes cannot reach. A torch tensor stays on its device."""
    if is_torch(value):
        _check_readable(value)
        return value.detach().clone()
    try:
        array = np.array(value)
    except ValueError as error:  # ragged
        raise not_an_array(value) from error
    if array.dtype.kind in "OSU":
        raise not_an_array(value)
    return array


def _check_readable(tensor: Any) -> None:
    """Refuse now what would otherwise fail when it is read, or never arrive."""
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_nested:
        raise not_an_array(tensor)
    if tensor.is_meta:
        raise TypeError("cannot send a meta tensor to the host, as it has no data; use a real one")
    if torch.func.debug_unwrap(tensor).ndim != tensor.ndim:
        raise in_a_map("torch.vmap")
    if torch.jit.is_tracing():
        raise NotImplementedError(
            "cannot enqueue inside torch.jit.trace, whose result would not; use torch.compile"
        )


def to_numpy(value: Any) -> NDArray[Any]:
    """Return a writable array with the bits of a snapshot, or of a compiled step's result."""
    if isinstance(value, np.ndarray):
        return value
    if not is_torch(value):
        return np.array(value)
    name = str(value.dtype).removeprefix("torch.")
    if name.startswith(("bfloat", "float8")):
        try:
            import ml_dtypes
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                f"NumPy has no {name} of its own; install trainrig-ipu-outfeed[torch]",
                name=error.name,
            ) from error

        torch = sys.modules["torch"]
        bits = value.view(torch.int16 if value.itemsize == 2 else torch.int8)
        return np.asarray(to_numpy(bits).view(getattr(ml_dtypes, name)))
    return np.asarray(value.numpy(force=True))
