"""Reads the values of the command's options: --shape, --inputs and --import."""

import importlib
import runpy
import sys
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._errors import summary


def read_shapes(texts: Sequence[str]) -> Any:
    """Turn each "NAME=1,None,3" into an input_signature. A single one needs no name."""
    shapes = {}
    for text in texts:
        name, _, sizes = text.rpartition("=")
        axes = [size.strip() for size in sizes.strip("()[] ").rstrip(",").split(",")]
        if not all(size.isdecimal() or size == "None" for size in axes):
            raise ValueError(f"--shape is {text!r}; expected sizes or None, as in image=1,None,3")
        if name in shapes or (not name and len(texts) > 1):
            raise ValueError(f"--shape is {text!r}; expected each to name another input")
        shapes[name] = tuple(None if size == "None" else int(size) for size in axes)
    return shapes.get("", shapes or None)


def read_definitions(module: str) -> dict[str, Any]:
    """Run a module or a .py file, and return its classes and functions by name."""
    is_file = module.endswith(".py")
    sys.path.append(str(Path(module).resolve().parent if is_file else Path.cwd()))
    arguments, sys.argv = sys.argv, [module]  # A training script may parse them.
    try:
        if is_file:
            names = runpy.run_path(module, run_name=Path(module).stem)
        else:
            names = vars(importlib.import_module(module))
    except (Exception, SystemExit) as error:  # It is the user's code, and may raise anything.
        problem = f"{type(error).__name__}: {summary(error)}"
        raise ValueError(f"cannot import {module}: {problem}") from error
    finally:
        sys.argv = arguments
    return {name: value for name, value in names.items() if callable(value)}


def read_samples(path: Path) -> Any:
    import numpy as np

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
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(
            f"cannot read {path}: expected a complete .npy or .npz file without Python objects; "
            "save text with array.astype(str)"
        ) from error
    unnamed = [f"arr_{i}" for i in range(len(arrays))]
    by_position = len(arrays) == 1 or set(arrays) == set(unnamed)
    return list(arrays.values()) if by_position else arrays
