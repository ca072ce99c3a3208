"""Loads a model from a .keras file, an .h5 file or a SavedModel folder."""

import contextlib
import functools
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import h5py  # type: ignore[import-untyped]
import keras
import tensorflow as tf

from .._core.keras_private import allows_python_code
from .._core.log import logger
from .._core.tensorflow_private import count_saved_graphs
from .._errors import UnknownObject, summary
from . import saved_config

_EXPECTED = "expected a .keras file, an .h5 file or a SavedModel folder"
_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")

# How each kind of file begins.
_ZIP_START = b"PK"
_HDF5_START = b"\x89HDF"
_GIT_LFS_START = b"version "


class _KerasFile(NamedTuple):
    """What a look inside a saved Keras model shows, before Keras loads it."""

    suffix: str
    """The suffix that Keras wants for this content."""
    config: Any
    """The model's configuration, parsed."""


def load(path: Path) -> Any:
    """Load by content rather than by suffix, in Keras's safe mode.

    Raises FileNotFoundError or ValueError, with one line that says what to do about the file.
    """
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist; {_EXPECTED}")

    folder = path.parent if path.name in _SAVED_MODEL_FILES else path
    if any((folder / name).is_file() for name in _SAVED_MODEL_FILES):
        try:
            return tf.saved_model.load(str(folder))
        except Exception as error:  # A damaged file can fail anywhere in TensorFlow or protobuf.
            raise _saved_model_error(path, folder, error) from error

    file = _inspect(path)
    callers_error = sys.exception()  # Set if the caller is in an `except` block.
    try:
        with _named_with(path, file.suffix) as readable:
            return _load_keras(readable, file.config)
    except Exception as error:  # A damaged file can fail in any layer of three libraries.
        first_error = _first_in_chain(error, after=callers_error)
        raise _keras_error(path, file, error, first_error) from error


def _inspect(path: Path) -> _KerasFile:
    if path.is_dir():  # As `model.save(path, zipped=False)` writes.
        config_file = path / "config.json"
        if not config_file.is_file():
            raise ValueError(f"the folder {path} holds no model; {_EXPECTED}")
        return _KerasFile(path.suffix, saved_config.parse(config_file.read_bytes()))

    with path.open("rb") as file:
        start = file.read(len(_GIT_LFS_START))
    if start.startswith(_ZIP_START):
        return _inspect_zip(path)
    if start.startswith(_HDF5_START):
        return _inspect_hdf5(path)
    if start == _GIT_LFS_START:
        raise ValueError(f"{path} is a Git LFS pointer; fetch the model with `git lfs pull`")
    if not start:
        raise ValueError(f"{path} is empty; {_EXPECTED}")
    raise ValueError(f"{path} is not a Keras model; {_EXPECTED}")


def _inspect_zip(path: Path) -> _KerasFile:
    try:
        with zipfile.ZipFile(path) as archive:
            if "config.json" in archive.namelist():
                return _KerasFile(".keras", saved_config.parse(archive.read("config.json")))
    except (zipfile.BadZipFile, zlib.error):
        raise ValueError(f"{path} is truncated or damaged; save or copy it again") from None
    raise ValueError(f"{path} is not a Keras model; {_EXPECTED}")


def _inspect_hdf5(path: Path) -> _KerasFile:
    try:
        with h5py.File(path) as file:
            if "model_config" in file.attrs:
                return _KerasFile(".h5", saved_config.parse(file.attrs["model_config"]))
    except OSError:
        raise ValueError(f"{path} is truncated or damaged; save or copy it again") from None
    raise ValueError(
        f"{path} holds weights but no model; build the model, load them, and call model.save()"
    )


@contextlib.contextmanager
def _named_with(path: Path, suffix: str) -> Iterator[Path]:
    """Yield a path to the same file that ends in `suffix`, by which Keras picks its reader."""
    if path.suffix == suffix:
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, f"model{suffix}")
        link.symlink_to(path.resolve())
        yield link


def _load_keras(path: Path, config: Any) -> Any:
    """If need be, load under the mixed-precision policy that the model was made under.

    A file does not record the policy of the layers that a custom layer creates. They take the
    global one, and then their dtype may clash with their parent's.
    """
    load_model = functools.partial(keras.saving.load_model, path, compile=False, safe_mode=True)
    policy = saved_config.mixed_policy(config)
    if policy is None:
        return load_model()

    # A Sequential or subclassed model states the policy that it was made under. A Functional one
    # does not, and may just have a few mixed layers; but it fails to load if there is a clash.
    states_policy = saved_config.mixed_policy(config["config"].get("dtype")) is not None
    if not states_policy:
        with contextlib.suppress(Exception):
            return load_model()

    logger.info("loading under the policy %s", policy)
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(policy)
    try:
        return load_model()
    finally:
        keras.config.set_dtype_policy(before)


def _saved_model_error(path: Path, folder: Path, error: Exception) -> ValueError:
    reason = summary(error)
    # Unless there is exactly one graph, TensorFlow asks for `tags`, which users cannot pass here.
    with contextlib.suppress(OSError):  # The file does not parse, and `error` says so.
        if count_saved_graphs(folder) != 1:
            reason = (
                "its saved_model.pb is empty or damaged, or holds several graphs; save it again"
            )
    return ValueError(f"cannot load {path}: {reason}")


def _first_in_chain(error: BaseException, *, after: BaseException | None) -> BaseException:
    """Return the error that started it all. Keras wraps it once for each enclosing layer."""
    while error.__context__ is not None and error.__context__ is not after:
        error = error.__context__
    return error


def _keras_error(
    path: Path, file: _KerasFile, error: Exception, first_error: BaseException
) -> ValueError:
    """Say why Keras could not load a file.

    The usual causes show in the file's configuration. Keras's own error has no class for any of
    them, and buries them under that whole configuration.
    """
    if saved_config.needs_keras_2(file.config):
        return ValueError(
            f"cannot load {path}: it was saved by Keras 2, in a form that Keras 3 cannot read; "
            "load it with tf_keras, write a SavedModel with model.export(folder), and export that"
        )

    # An unknown name need not be the fault. A custom layer may rebuild its own parts, in a file
    # whose weights are damaged. Keras names the object that it stopped at, whatever its wording.
    names = saved_config.unknown_names(file.config)
    if any(name in str(first_error) for name in names):
        return _unknown_object_error(path, file, names)

    if saved_config.holds_python_code(file.config) and not allows_python_code():
        return ValueError(
            f"cannot load {path}: it holds Python code (a Lambda layer), which Keras's safe mode "
            "will not run; if you trust the file, load it in Python with safe_mode=False and pass "
            "the model to export()"
        )
    return ValueError(f"cannot load {path}: {summary(error)}")


def _unknown_object_error(path: Path, file: _KerasFile, names: list[str]) -> UnknownObject:
    listed = repr(names[0])
    if len(names) > 1:
        listed += f" (and {', '.join(map(repr, names[1:]))})"
    message = (
        f"cannot load {path}: it uses the custom object {listed}; name the file that defines it "
        "with --import, or in Python load the model with custom_objects"
    )
    if file.suffix == ".h5":
        message += (
            ". If it is an op used outside any layer, save as .keras or as a SavedModel instead"
        )
    unknown = UnknownObject(message)
    unknown.name = names[0]
    unknown.names = tuple(names)
    return unknown
