"""Loads a model from a .keras file, an .h5 file or a SavedModel folder."""

import contextlib
import functools
import json
import logging
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py  # type: ignore[import-untyped]
import keras
import tensorflow as tf

from .._errors import UnknownObject, summary

_EXPECTED = "expected a .keras file, an .h5 file or a SavedModel folder"
_UNKNOWN = re.compile(r"(?:Could not locate (?:class|function)|Unknown (?:layer|\w+)):? '([^']+)'")
_OPS_IN_H5 = ". If it is an op used outside any layer, save as .keras or as a SavedModel instead"
_MIXED = re.compile(r'"(mixed_b?float16)"')
_SAVED_MODEL = ("saved_model.pb", "saved_model.pbtxt")


def load(path: Path) -> Any:
    """Load by content rather than by suffix, in Keras's safe mode."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist; {_EXPECTED}")
    folder = path.parent if path.name in _SAVED_MODEL else path
    is_saved_model = any((folder / name).is_file() for name in _SAVED_MODEL)
    suffix, config = ("", "") if is_saved_model else _keras_format(path)
    try:
        if is_saved_model:
            return tf.saved_model.load(str(folder))
        with _named_with(path, suffix) as readable:
            return _load_keras(readable, config)
    except Exception as error:  # A damaged file can fail in any layer of three libraries.
        raise _restated(error, path, suffix) from error


def _load_keras(path: Path, config: str) -> Any:
    """If need be, load under the mixed-precision policy that the model was made under.

    A file does not record the policy of the layers that a custom layer creates. They take the
    global one, and then their dtype may clash with their parent's.
    """
    load_model = functools.partial(keras.saving.load_model, path, compile=False, safe_mode=True)
    if not (policy := _MIXED.search(config)):
        return load_model()
    # A Sequential or subclassed model states its own policy; a Functional one fails on a clash.
    if not _MIXED.search(json.dumps(json.loads(config)["config"].get("dtype"))):
        with contextlib.suppress(Exception):
            return load_model()
    logging.getLogger("trainrig.onnx_compat").info("loading under the policy %s", policy[1])
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(policy[1])
    try:
        return load_model()
    finally:
        keras.config.set_dtype_policy(before)


def _keras_format(path: Path) -> tuple[str, str]:
    """Return the suffix that Keras wants for this content, and the model's configuration."""
    if path.is_dir():
        if (path / "config.json").is_file():
            return path.suffix, (path / "config.json").read_text("utf-8", "replace")
        raise ValueError(f"the folder {path} holds no model; {_EXPECTED}")
    with path.open("rb") as file:
        start = file.read(8)
    if start.startswith(b"PK"):
        try:
            with zipfile.ZipFile(path) as archive:
                if "config.json" in archive.namelist():
                    return ".keras", archive.read("config.json").decode(errors="replace")
        except (zipfile.BadZipFile, zlib.error):
            raise ValueError(f"{path} is truncated or damaged; save or copy it again") from None
    elif start.startswith(b"\x89HDF"):
        try:
            with h5py.File(path) as file:
                if "model_config" in file.attrs:
                    return ".h5", tf.compat.as_text(file.attrs["model_config"])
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


def _restated(error: BaseException, path: Path, suffix: str) -> ValueError:
    texts = []
    cause: BaseException | None = error
    while cause is not None:
        texts.append(str(cause))
        cause = cause.__cause__ or cause.__context__
    text, reason = " ".join(reversed(texts)), summary(error)
    if "safe_mode" in text or "enable_unsafe_deserialization" in text:
        reason = (
            "it holds Python code (a Lambda layer), which Keras's safe mode will not run; if you "
            "trust the file, load it in Python with safe_mode=False and pass the model to export()"
        )
    elif found := _UNKNOWN.search(text):
        unknown = UnknownObject(
            f"cannot load {path}: it uses the custom object {found[1]!r}; name the file that "
            "defines it with --import, or in Python load the model with custom_objects"
            + (_OPS_IN_H5 if suffix == ".h5" else "")
        )
        unknown.name = found[1]
        return unknown
    elif "MetaGraph" in text and "tags" in text:
        reason = "its saved_model.pb is empty or damaged, or holds several graphs; save it again"
    return ValueError(f"cannot load {path}: {reason}")
