"""Recorded steps in `.npz` files, each of them whole and readable with `numpy.load` alone."""

import json
import os
import re
import threading
import time
import uuid
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from . import _paths, _tree
from ._block import Array
from ._step import Step
from ._writers import Writer

FORMAT_VERSION = 1
SHARD_BYTES = 32 << 20
SHARD_STEPS = 10_000
SHARD_SECONDS = 30.0
_CONTAINERS = {"dict": dict, "list": list, "tuple": tuple}
_writers: "weakref.WeakSet[ShardWriter]" = weakref.WeakSet()
_lock = threading.RLock()  # `read_shards` may flush a writer that another thread is filling


class ShardWriter(Writer):
    """Holds back at most one shard's worth of steps."""

    def __init__(self, path: Path, scalars: Sequence[str], worker: str | None) -> None:
        self._folder = (path / (worker or "")).absolute()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._next = max(_shards_in(self._folder), default=-1) + 1
        self._steps: list[tuple[Step, list[Array]]] = []
        self._layout: Any = None
        self._bytes, self._since = 0, 0.0
        with _lock:
            _writers.add(self)

    def write(self, steps: Sequence[Step]) -> None:
        with _lock:
            self._add(steps)

    def flush(self) -> None:
        with _lock:
            self._save()

    def _add(self, steps: Sequence[Step]) -> None:
        for step in steps:
            leaves, spec = _tree.flatten(step.values)
            layout = (step.phase, spec, [(leaf.dtype, leaf.ndim) for leaf in leaves])
            if layout != self._layout:
                self.flush()
            if not self._steps:
                self._layout, self._bytes, self._since = layout, 0, time.monotonic()
            # Copies, since `on_step` is handed the same arrays.
            self._steps.append((step._replace(values={}), [_portable(leaf) for leaf in leaves]))
            self._bytes += sum(leaf.nbytes for leaf in leaves)
            if self._bytes >= SHARD_BYTES or len(self._steps) >= SHARD_STEPS:
                self.flush()
        if time.monotonic() - self._since >= SHARD_SECONDS:
            self.flush()

    def _save(self) -> None:
        if not self._steps:
            return
        phase, spec, _ = self._layout
        steps, leaves = zip(*self._steps, strict=True)
        arrays: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "phase": phase,
            "structure": json.dumps(_encode(spec)),
            "epoch": [-1 if step.epoch is None else step.epoch for step in steps],
            "batch": [step.batch for step in steps],
            "number": [step.number for step in steps],
        }
        for key, parts in zip(_keys(spec), zip(*leaves, strict=True), strict=True):
            rows_fit = len({part.shape[1:] for part in parts}) == 1
            arrays[key] = np.concatenate(
                [np.atleast_1d(p) if rows_fit else p.ravel() for p in parts]
            )
            arrays[f"{key}:shapes"] = np.array([part.shape for part in parts], np.int64)
        partial = self._folder / f".{uuid.uuid4().hex}.partial"
        try:
            with partial.open("wb") as file:
                np.savez(file, **arrays)
            # Named last, since another run may have added shards meanwhile.
            while (path := self._folder / f"steps-{self._next:06d}.npz").exists():
                self._next += 1
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        self._steps = []


def read_shards(folder: str | os.PathLike[str]) -> Iterator[Step]:
    """Yield the steps that `Recorder(npz=folder)` wrote, in order, holding one shard at a time."""
    path = _paths.local("folder", folder)
    # Keras tells a callback nothing when fit ends in an exception, so steps may be held back.
    with _lock:
        for writer in _writers:
            if writer._folder.resolve() == path.resolve():
                writer.flush()
    shards = _shards_in(path) if path.is_dir() else {}
    if not shards:
        raise FileNotFoundError(f"found no steps-*.npz in {path}; pass the folder given as npz=")
    return (step for number in sorted(shards) for step in _read(shards[number]))


def _read(path: Path) -> list[Step]:
    try:
        with path.open("rb") as file, np.load(file) as archive:
            version = int(archive["format_version"])
            if version == FORMAT_VERSION:
                return list(_steps_in(dict(archive)))
    except (ValueError, LookupError, EOFError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged or not a Recorder's shard; move it away") from error
    raise ValueError(
        f"{path} has format {version}, not {FORMAT_VERSION}; upgrade trainrig-ipu-outfeed"
    )


def _steps_in(shard: dict[str, Array]) -> Iterator[Step]:
    spec = _decode(json.loads(str(shard["structure"])))
    columns = []
    for key in _keys(spec):
        shapes = shard[f"{key}:shapes"]
        parts = np.split(shard[key].ravel(), np.cumsum(shapes.prod(axis=1))[:-1])
        columns.append([part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)])
    positions = (shard[key].tolist() for key in ("epoch", "batch", "number"))
    for epoch, batch, number, *leaves in zip(*positions, *columns, strict=True):
        values = _tree.unflatten(spec, leaves)
        yield Step(str(shard["phase"]), None if epoch < 0 else epoch, batch, number, values)


def _shards_in(folder: Path) -> dict[int, Path]:
    matches = ((re.fullmatch(r"steps-(\d+)\.npz", path.name), path) for path in folder.iterdir())
    return {int(match[1]): path for match, path in matches if match}


def _portable(array: Array) -> Array:
    # NumPy's format has no bfloat16 or float8, and float32 holds all their values.
    return array.astype(array.dtype if array.dtype.type.__module__ == "numpy" else np.float32)


def _keys(spec: _tree.Spec) -> list[str]:
    return ["/".join(quote(str(key), safe=" ") for key in path) for path in _tree.paths(spec)]


def _encode(spec: _tree.Spec) -> Any:
    if isinstance(spec, str):
        return spec
    kind, keys, children = spec
    name = kind.__name__ if kind in (dict, list) else "tuple"
    keys = [key if isinstance(key, (str, int)) else str(key) for key in keys]
    return [name, keys, [_encode(child) for child in children]]


def _decode(data: Any) -> _tree.Spec:
    if isinstance(data, str):
        return data
    name, keys, children = data
    return (_CONTAINERS[name], tuple(keys), tuple(_decode(child) for child in children))
