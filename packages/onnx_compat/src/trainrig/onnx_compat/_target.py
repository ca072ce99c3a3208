"""Where an export is written: the checks on the path, and the move into place."""

import contextlib
import itertools
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_MODEL_SUFFIXES = (".keras", ".h5", ".hdf5")


def check_target(path: Path, model: Any) -> None:
    """Refuse a path that cannot or should not be written, before the work starts."""
    target = path.resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name the file, as in {path / 'model.onnx'}")
    if isinstance(model, str | os.PathLike):
        _check_is_no_part_of(path, Path(model).expanduser().resolve())
    # Swapped arguments must not cost anyone a trained model.
    if target.suffix.lower() in _MODEL_SUFFIXES or target.name.startswith("saved_model.pb"):
        raise ValueError(f"{path} is the name of a Keras or TensorFlow model; write a .onnx file")
    if target.exists() and not _is_writable_file(target):
        raise PermissionError(f"cannot write {path}: it is read-only, or not a regular file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")


def _check_is_no_part_of(path: Path, model: Path) -> None:
    target = path.resolve()
    if not target.exists() or not model.exists():
        return
    if target.samefile(model):
        raise ValueError(f"{path} is the model itself; name another file to write")
    folder = model.parent if model.name.startswith("saved_model.pb") else model
    if target.is_relative_to(folder) and target.suffix != ".onnx":
        raise ValueError(f"{path} is a part of the model; name another file to write")


def _is_writable_file(path: Path) -> bool:
    return path.is_file() and os.access(path, os.W_OK)


def data_path_for(path: Path) -> Path:
    """Choose the file for the weights: `<path>.data`, unless that would cost someone theirs.

    An earlier version that was copied or renamed still names the data file that it was written
    with. So an existing one is replaced only if it belongs to the file at `path` and to no other.
    """
    target = path.resolve()
    for number in itertools.count(1):
        suffix = "data" if number == 1 else f"{number}.data"
        candidate = target.with_name(f"{target.name}.{suffix}")
        if not os.path.lexists(candidate) or _belongs_only_to(candidate, target):
            return candidate
    raise AssertionError("unreachable")


def _belongs_only_to(data: Path, owner: Path) -> bool:
    if not _is_writable_file(data) or not owner.is_file() or not _mentions(owner, data.name):
        return False
    # Runtimes look for the data beside the file, so no other folder can depend on it.
    for other in owner.parent.glob("*.onnx*"):
        is_other_model = other.is_file() and other.suffix != ".data" and other.resolve() != owner
        if is_other_model and _mentions(other, data.name):
            return False
    return True


def _mentions(model: Path, name: str) -> bool:
    """Tell whether an ONNX file holds this exact string. One that cannot be read may."""
    encoded = os.fsencode(name)
    # In protobuf a short string follows its length, which tells "a.data" from "data.data".
    wanted = bytes([len(encoded)]) + encoded if len(encoded) < 0x80 else encoded
    if not model.stat().st_size:
        return False
    try:
        with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as view:
            return view.find(wanted) >= 0
    except OSError:
        return True


@contextlib.contextmanager
def staging_folder(path: Path) -> Iterator[Path]:
    """Make a temporary folder beside the target, from which a file can be moved in one step."""
    try:
        staging = tempfile.TemporaryDirectory(prefix=".trainrig-onnx-", dir=path.resolve().parent)
    except OSError as error:
        raise type(error)(f"cannot write {path}: {error.strerror}") from error
    with staging as folder:
        yield Path(folder)


def move_into_place(staged: Path, path: Path, data_path: Path | None) -> None:
    """Replace the file at `path`, and its weights. They keep their owners and permissions."""
    target = path.resolve()
    _copy_access(target, staged)
    if data_path is not None:
        staged_data = staged.with_name(data_path.name)
        # The weights of a private model are private too.
        _copy_access(data_path if data_path.exists() else target, staged_data)
        if data_path.exists():
            # Should we die in between, no file is better than an old graph with new weights.
            target.unlink(missing_ok=True)
        staged_data.replace(data_path)
    staged.replace(target)


def _copy_access(old: Path, new: Path) -> None:
    if not old.exists():
        return
    if hasattr(os, "chown"):
        status = old.stat()
        # Anyone may set a group of their own, and only root another owner.
        with contextlib.suppress(OSError):
            os.chown(new, -1, status.st_gid)
            os.chown(new, status.st_uid, -1)
    shutil.copystat(old, new)  # Unlike copymode, this takes an access control list along.
    os.utime(new)
