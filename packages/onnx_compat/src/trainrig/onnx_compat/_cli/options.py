"""Reads the values of the command's options: --shape, --dynamic-axes, --inputs and --import.

Each function raises ValueError or OSError, with one line for the user, if a value is bad.
"""

import importlib
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._errors import summary


def read_shapes(texts: Sequence[str]) -> Any:
    """Turn the values of --shape into an input_signature. A single one needs no name.

    >>> read_shapes(["image=1,None,3", "ids=(8,)"])
    {'image': (1, None, 3), 'ids': (8,)}
    >>> read_shapes(["1,None"])
    (1, None)
    """
    shapes = {}
    for text in texts:
        name, _, sizes = text.rpartition("=")
        shape = _read_sizes(sizes, text)
        if name in shapes or (not name and len(texts) > 1):
            raise ValueError(f"--shape is {text!r}; expected each to name another input")
        shapes[name] = shape
    if "" in shapes:
        return shapes[""]
    return shapes or None


def _read_sizes(sizes: str, option_text: str) -> tuple[int | None, ...]:
    shape: list[int | None] = []
    # People paste shapes as Python prints them, with brackets and perhaps a trailing comma.
    for size in map(str.strip, sizes.strip("()[] ").rstrip(",").split(",")):
        if size == "None":
            shape.append(None)
        elif size.isdecimal():
            shape.append(int(size))
        else:
            raise ValueError(
                f"--shape is {option_text!r}; expected sizes or None, as in image=1,None,3"
            )
    return tuple(shape)


def read_dynamic_axes(texts: Sequence[str]) -> dict[str, dict[int, str | None]]:
    """Turn the values of --dynamic-axes into the argument of that name.

    >>> read_dynamic_axes(["tokens=0:batch,1"])
    {'tokens': {0: 'batch', 1: None}}
    """
    result: dict[str, dict[int, str | None]] = {}
    for text in texts:
        name, _, entries = text.rpartition("=")
        for entry in entries.split(","):
            axis, _, label = map(str.strip, entry.partition(":"))
            if not name or not axis.removeprefix("-").isdecimal():
                raise ValueError(
                    f"--dynamic-axes is {text!r}; expected a name and axes, as in "
                    "tokens=0:batch,1:length"
                )
            result.setdefault(name, {})[int(axis)] = label or None
    return result


def read_definitions(module: str) -> dict[str, Any]:
    """Run a module or a .py file, and return its classes and functions by name."""
    is_file = module.lower().endswith(".py")
    # It can import its neighbours, as it could under `python file.py` or `python -m module`.
    folder = Path(module).resolve().parent if is_file else Path.cwd()
    sys.path.append(str(folder))

    # A training script may parse the arguments, and would reject ours.
    own_arguments = sys.argv
    sys.argv = [module]
    try:
        if is_file:
            namespace = runpy.run_path(module, run_name=Path(module).stem)
        else:
            namespace = vars(importlib.import_module(module))
    except (Exception, SystemExit) as error:  # It is the user's code, and may raise anything.
        problem = f"{type(error).__name__}: {summary(error)}"
        raise ValueError(f"cannot import {module}: {problem}") from error
    finally:
        sys.argv = own_arguments
    return {name: value for name, value in namespace.items() if callable(value)}


def read_samples(path: Path) -> Any:
    """Return the array of an .npy file, or the arrays of an .npz file as a list or a dict."""
    import numpy as np  # Here, so that --help does not wait for it.

    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            arrays = dict(loaded)
        if not all(isinstance(array, np.ndarray) for array in arrays.values()):
            raise ValueError("a zip file of something else")
    except OSError as error:
        raise type(error)(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:  # A damaged header can fail anywhere in Python's own parser.
        raise ValueError(
            f"cannot read {path}: expected a complete .npy or .npz file without Python objects; "
            "save text with array.astype(str)"
        ) from error

    # These are the keys that np.savez makes up. A single array can only be meant for one input.
    default_keys = {f"arr_{position}" for position in range(len(arrays))}
    if len(arrays) == 1 or set(arrays) == default_keys:
        return list(arrays.values())
    return arrays
