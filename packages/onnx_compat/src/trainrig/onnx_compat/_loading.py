"""Loads a model from a .keras file, an .h5 file or a SavedModel folder."""

import contextlib
import re
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py  # type: ignore[import-untyped]
import keras
import tensorflow as tf

from ._errors import summary

_EXPECTED = "expected a .keras file, an .h5 file or a SavedModel folder"
_UNKNOWN = re.compile(r"(?:Could not locate (?:class|function)|Unknown (?:layer|\w+)):? '([^']+)'")
_SAVED_MODEL = ("saved_model.pb", "saved_model.pbtxt")


def load(path: Path) -> Any:
    """Load by content rather than by suffix, in Keras's safe mode."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist; {_EXPECTED}")
    folder = path.parent if path.name in _SAVED_MODEL else path
    is_saved_model = any((folder / name).is_file() for name in _SAVED_MODEL)
    suffix = "" if is_saved_model else _keras_format(path)
    try:
        if is_saved_model:
            return tf.saved_model.load(str(folder))
        with _named_with(path, suffix) as readable:
            return keras.saving.load_model(readable, compile=False, safe_mode=True)
    except Exception as error:  # A damaged file can fail in any layer of three libraries.
        raise ValueError(f"cannot load {path}: {_explain(error)}") from error


def _keras_format(path: Path) -> str:
    """Return the suffix that Keras wants for this content."""
    if path.is_dir():
        if (path / "config.json").is_file():
            return path.suffix
        raise ValueError(f"the folder {path} holds no model; {_EXPECTED}")
    with path.open("rb") as file:
        start = file.read(8)
    if start.startswith(b"PK"):
        try:
            with zipfile.ZipFile(path) as archive:
                if "config.json" in archive.namelist():
                    return ".keras"
        except zipfile.BadZipFile:
            raise ValueError(f"{path} is truncated or damaged; save or copy it again") from None
    elif start.startswith(b"\x89HDF"):
        try:
            with h5py.File(path) as file:
                if "model_config" in file.attrs:
                    return ".h5"
        except OSError:
            raise ValueError(f"{path} is truncated or damaged; save or copy it again") from None
        raise ValueError(
            f"{path} holds weights but no model; build the model, load them, and call model.save()"
        )
    elif start == b"version ":
        raise ValueError(f"{path} is a Git LFS pointer; fetch the model with `git lfs pull`")
    raise ValueError(f"{path} is {'not a Keras model' if start else 'empty'}; {_EXPECTED}")


@contextlib.contextmanager
def _named_with(path: Path, suffix: str) -> Iterator[Path]:
    if path.suffix == suffix:
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, f"model{suffix}")
        link.symlink_to(path.resolve())
        yield link


def _explain(error: BaseException) -> str:
    texts = []
    cause: BaseException | None = error
    while cause is not None:
        texts.append(str(cause))
        cause = cause.__cause__ or cause.__context__
    text = " ".join(reversed(texts))
    if "safe_mode" in text or "enable_unsafe_deserialization" in text:
        return (
            "it holds Python code (a Lambda layer), which Keras's safe mode will not run. If you "
            "trust the file, load it in Python with safe_mode=False and pass the model to export()"
        )
    if unknown := _UNKNOWN.search(text):
        return (
            f"it uses the custom object {unknown[1]!r}. Import the module that registers it with "
            "@keras.saving.register_keras_serializable() first (on the command line: --import)"
        )
    if "MetaGraph" in text and "tags" in text:
        return "its saved_model.pb is empty or damaged, or holds several graphs; save it again"
    return summary(error)
