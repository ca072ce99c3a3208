"""The paths that users give for recorded files."""

import os
import re
from pathlib import Path

PathLike = str | os.PathLike[str]


def local(argument: str, path: PathLike) -> Path:
    """Return a path on this machine; `argument` is its name in errors."""
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"{argument} must be a path, got {path!r}")
    # Path would take gs://bucket for a local folder named "gs:". One letter is a Windows drive.
    if re.match(r"[a-zA-Z][\w+.-]+:/", os.fspath(path)):
        raise ValueError(
            f"{argument} must be a local path, got {os.fspath(path)!r}; mount the storage, or "
            "copy the files"
        )
    return Path(path).expanduser()
