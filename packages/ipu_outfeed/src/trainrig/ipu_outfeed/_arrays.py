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


def unwrap(value: Any) -> Any:
    """Return a Keras variable's tensor, and anything else as it is."""
    variable: Any = getattr(sys.modules.get("keras"), "Variable", ())
    return value.value if isinstance(value, variable) else value


def snapshot(value: Any) -> Any:
    """Return a copy that later writes cannot reach. A torch tensor stays on its device."""
    if is_torch(value):
        if value.layout != sys.modules["torch"].strided:
            raise not_an_array(value)
        return value.detach().clone()
    array = np.array(value)
    if array.dtype.kind in "OSU":
        raise not_an_array(value)
    return array


def to_numpy(value: Any) -> NDArray[Any]:
    """Return a writable array with the bits of a snapshot, or of a compiled step's result."""
    if isinstance(value, np.ndarray):
        return value
    if not is_torch(value):
        return np.array(value)
    name = str(value.dtype).removeprefix("torch.")
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes

        torch = sys.modules["torch"]
        bits = value.view(torch.int16 if value.itemsize == 2 else torch.int8)
        return np.asarray(to_numpy(bits).view(getattr(ml_dtypes, name)))
    return np.asarray(value.numpy(force=True))
