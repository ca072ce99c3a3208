"""Exports a model that lives on Keras's torch or JAX back end.

Tracing needs TensorFlow, and a process has one back end. So a child process loads a **twin** of the
model on TensorFlow, and does the work. The twin may compute something else, as the back ends differ
in some layers. So whenever the child wants a reference result, it asks the model itself.
"""

import dataclasses
import inspect
import json
import logging
import os
import pickle
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import keras

from .._core import keras_private
from .._core.child import Channel, Child, ChildDied, channel_to_parent
from .._core.log import logger
from .._core.quiet import quietly
from .._core.swap import intercepted
from .._core.types import Array
from .._errors import ExportError, summary
from .loading import load
from .request import Request
from .source import Source, is_function
from .structures import is_array_like, map_leaves, to_array
from .tracing import layer_results

_Result = TypeVar("_Result")


class _Job(NamedTuple):
    """All that the child needs. It goes by cloudpickle, which can send a class from a notebook."""

    saved: Path
    custom_objects: dict[str, Any]
    settings: dict[str, str]
    request: Request
    work: Callable[[Source], Any]


def with_source(model: Any, request: Request, work: Callable[[Source], _Result]) -> _Result:
    """Return `work(source)`, run in a process whose Keras has the TensorFlow back end."""
    if keras.backend.backend() == "tensorflow" or is_function(model):
        return work(request.source_for(model))
    if isinstance(model, str | os.PathLike):
        model = load(Path(model).expanduser())
    source = request.source_for(model)
    if not source.layers:  # A SavedModel, which has no use for Keras.
        return work(source)

    if request.sample_inputs is not None:
        arrays = map_leaves(to_array, request.sample_inputs, is_array_like)
        request = dataclasses.replace(request, sample_inputs=arrays)
    if not model.built and source.samples is not None:
        source.run([sample[:1] if sample.ndim else sample for sample in source.samples])

    logger.info("loading a twin of the model on TensorFlow")
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "model.keras")
        try:
            job = _Job(saved, _save(source, saved), _settings(), request, work)
            message = cloudpickle.dumps(job)
        except Exception as error:  # The model's own code may raise anything.
            raise _no_twin(source.name, "save it", error) from error
        result: _Result = _serve(source, message)
        return result


def _settings() -> dict[str, str]:
    """Return the global settings of Keras that a layer may read without saving them."""
    return {
        "floatx": keras.config.floatx(),
        "image_data_format": keras.config.image_data_format(),
        "dtype_policy": keras.config.dtype_policy().name,
    }


def _save(source: Source, path: Path) -> dict[str, Any]:
    """Save a model, and return the classes and functions that loading it needs."""
    objects = dict(keras.saving.get_custom_objects())
    for layer in source.layers:
        for value in (layer, *vars(layer).values()):
            definition = value if inspect.isfunction(value) else type(value)
            is_saved = inspect.isfunction(value) or hasattr(value, "get_config")
            if is_saved and not definition.__module__.startswith("keras."):
                objects[keras.saving.get_registered_name(definition)] = definition

    def by_name(plain: Callable[..., Any], layer: Any, function: Any) -> Any:
        """Keras would save the bytecode of a `lambda`, without the globals that it uses."""
        name = f"function_{len(objects)}"
        objects[name] = function
        return {"module": None, "class_name": "function", "config": name, "registered_name": name}

    with quietly(), intercepted(keras.layers.Lambda, keras_private.SAVE_FUNCTION, by_name):
        keras.saving.save_model(source.owner, path)

    # A layer also holds functions that it does not save, and that would drag it along.
    with zipfile.ZipFile(path) as archive:
        config = archive.read("config.json").decode()
    return {name: value for name, value in objects.items() if f": {json.dumps(name)}" in config}


def _no_twin(name: str, step: str, error: BaseException) -> ExportError:
    return ExportError(
        f"cannot export {name!r}: converting needs a copy of it on Keras's TensorFlow back end, "
        f"and Keras cannot {step}. Its layers need get_config(), and must be written with "
        f"keras.ops. {type(error).__name__}: {summary(error)}"
    )


def _serve(source: Source, job: bytes) -> Any:
    """Answer the child's requests until it has a result."""
    services: dict[str, Callable[[Any], Any]] = {
        "run": source.run,
        "layer_results": lambda arrays: layer_results(source, arrays),
        "log": logger.info,
    }
    # Converting needs no GPU, and the user's framework may have taken all of its memory.
    child = Child(__name__, {"KERAS_BACKEND": "tensorflow", "CUDA_VISIBLE_DEVICES": ""})
    try:
        kind, content = child.ask((source.name, keras.backend.backend(), job))
        while kind in services:
            answer: tuple[Any, str | None]
            try:
                with quietly():
                    answer = services[kind](content), None
            except Exception as error:  # The model's own code may raise anything.
                answer = None, summary(error)
            kind, content = child.ask(answer)
    except ChildDied as death:
        raise ExportError(f"the process that converts {source.name!r} ended ({death})") from None
    finally:
        child.close()
    if kind == "error":
        raise content
    return content


# The child's side.


class _Original(logging.Handler):
    """The model in the parent process, which also gets this one's log."""

    def __init__(self, channel: Channel, backend: str) -> None:
        super().__init__()
        self.backend = backend
        self._channel = channel

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        return list(self._ask("run", arrays))

    def layer_results(self, arrays: Sequence[Array]) -> list[tuple[int, list[Array]]]:
        return list(self._ask("layer_results", arrays))

    def emit(self, record: logging.LogRecord) -> None:
        self._ask("log", record.getMessage())

    def _ask(self, *request: Any) -> Any:
        self._channel.send(request)
        result, error = self._channel.receive()
        if error is not None:
            raise ValueError(error)
        return result


def main() -> None:
    channel = channel_to_parent()
    name, backend, message = channel.receive()
    original = _Original(channel, backend)
    logger.addHandler(original)
    logger.setLevel(logging.INFO)
    try:
        job, twin = _load_twin(name, message)
        source = dataclasses.replace(job.request.source_for(twin), original=original)
        channel.send(("result", job.work(source)))
    except (ExportError, OSError, TypeError, ValueError) as error:
        channel.send(("error", error))


def _load_twin(name: str, message: bytes) -> tuple[_Job, Any]:
    try:
        job = pickle.loads(message)
        for setting, value in job.settings.items():
            getattr(keras.config, f"set_{setting}")(value)
        # The file is our own, and holds nothing that the parent was not running already.
        return job, keras.saving.load_model(
            job.saved, job.custom_objects, compile=False, safe_mode=False
        )
    except Exception as error:  # The model's own code may raise anything.
        raise _no_twin(name, "load it there", error) from error
