"""The error for a trace that cannot be read, and atomic writing."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

# No protobuf message can be larger, so neither can an XSpace. JSON gets the same limit.
MAX_BYTES = 2**31 - 1

# `Path` has made one slash of the two in "gs://bucket". One letter is a drive on Windows.
_URL = re.compile(r"[A-Za-z][\w+.-]+:/")


class TraceError(ValueError):
    """A trace is missing, empty, cut off, too large or not a trace, or could not be captured.

    It is a `ValueError`.
    """


# Tracebacks and pickles then name it by its public path.
TraceError.__module__ = "trainrig.profiler"


def output_path(name: str | os.PathLike[str]) -> Path:
    """Return the path of a file to be written later, or raise OSError now if it cannot be."""
    path = Path(name)
    check_writable(path)
    return path


def check_writable(path: Path) -> None:
    """Raise now, and create nothing, if `replacing(path)` would be refused after a long run."""
    if _URL.match(path.as_posix()):
        raise OSError(
            f"cannot write {path}: it looks like a URL; give a local path, and copy the file"
        )
    if path.exists() and not path.is_file():
        raise OSError(f"cannot write {path}: it is not a regular file; give a file's name")
    # Missing folders will be made, so what counts is the nearest one that exists.
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise OSError(f"cannot write {path}: {folder} is not a folder that you can write to")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once the block has ended without an error."""
    check_writable(path)
    target = path.resolve()  # write through a symbolic link, instead of replacing it
    # In the same folder, since a rename is atomic only within one file system.
    partial = target.with_name(f".{os.urandom(6).hex()}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            yield file
        partial.replace(target)
    except OSError as error:
        # A full disk's error names no file, and others name the temporary one.
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        partial.unlink(missing_ok=True)
