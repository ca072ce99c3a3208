"""Recorded steps in `.npz` files, each of them whole and readable with `numpy.load` alone.

A *shard* has consecutive steps of one phase, structure and dtype. In format 1, its arrays are:

    format_version          1
    phase                   "train" or "validation"
    structure               the nesting of `Step.values`, as JSON
    epoch, batch, number    one integer per step; the epoch is -1 outside `fit`
    <key>                   one leaf of all the steps, joined; the key is its path, as in "x/image"
    <key>:shapes            that leaf's shape in each step, by which it is split again

Users keep these files, so every later release must read this format.
"""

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
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np

from .._core import tree
from .._core.arrays import Array
from .step import Step
from .writers import Writer, local_path, make_folder

FORMAT_VERSION = 1
# A shard is written once it reaches any of these, which bounds what a killed run loses.
SHARD_BYTES = 32 << 20
SHARD_STEPS = 10_000
SHARD_SECONDS = 30.0

_SHARD_NAME = re.compile(r"steps-(\d+)\.npz")
_NO_EPOCH = -1
_CONTAINERS = {"dict": dict, "list": list, "tuple": tuple}
# What NumPy, zipfile and json raise for a file that is cut short, corrupt or something else.
_DAMAGE = (ValueError, LookupError, EOFError, TypeError, zipfile.BadZipFile, zlib.error)

_live_writers: "weakref.WeakSet[ShardWriter]" = weakref.WeakSet()
_lock = threading.RLock()  # `read_shards` may flush a writer that another thread is filling


class _Layout(NamedTuple):
    """What the steps of one shard have in common."""

    phase: str
    spec: tree.Spec
    dtypes_and_ranks: list[tuple[Any, int]]


class ShardWriter(Writer):
    """Writes all of each step's values. It holds back at most one shard's worth of steps."""

    def __init__(self, path: Path, scalars: Sequence[str], worker: str | None) -> None:
        self.folder = make_folder(path, worker)
        self._next_number = max(_shards_in(self.folder), default=-1) + 1

        # The shard being filled: its steps without their values, and the leaves of each.
        self._steps: list[tuple[Step, list[Array]]] = []
        self._layout: _Layout | None = None
        self._bytes = 0
        self._started_at = 0.0
        with _lock:
            _live_writers.add(self)

    def write(self, steps: Sequence[Step]) -> None:
        with _lock:
            for step in steps:
                self._add(step)
            if time.monotonic() - self._started_at >= SHARD_SECONDS:
                self.flush()

    def flush(self) -> None:
        with _lock:
            if self._steps and self._layout is not None:
                self._save(_to_arrays(self._layout, self._steps))
                self._steps = []

    def _add(self, step: Step) -> None:
        leaves, spec = tree.flatten(step.values)
        layout = _Layout(step.phase, spec, [(leaf.dtype, leaf.ndim) for leaf in leaves])
        if layout != self._layout:
            self.flush()
        if not self._steps:
            self._layout = layout
            self._bytes = 0
            self._started_at = time.monotonic()

        # Copies, since `on_step` is handed the same arrays and may write to them.
        copies = list(map(_portable_copy, leaves))
        self._steps.append((step._replace(values={}), copies))
        self._bytes += sum(leaf.nbytes for leaf in leaves)
        if self._bytes >= SHARD_BYTES or len(self._steps) >= SHARD_STEPS:
            self.flush()

    def _save(self, arrays: dict[str, Any]) -> None:
        """Write under a temporary name and then rename, so that no reader sees half a shard."""
        partial = self.folder / f".{uuid.uuid4().hex}.partial"
        try:
            with partial.open("wb") as file:
                np.savez(file, **arrays)
            # Named last, since another run may have added shards meanwhile.
            partial.replace(self._next_free_path())
        finally:
            partial.unlink(missing_ok=True)

    def _next_free_path(self) -> Path:
        while True:
            path = self.folder / f"steps-{self._next_number:06d}.npz"
            if not path.exists():
                return path
            self._next_number += 1


def _portable_copy(array: Array) -> Array:
    """Copy an array in a dtype that NumPy's file format has."""
    if array.dtype.type.__module__ == "numpy":
        return array.astype(array.dtype)
    return array.astype(np.float32)  # which holds every value of bfloat16 and float8


def _to_arrays(layout: _Layout, held: Sequence[tuple[Step, list[Array]]]) -> dict[str, Any]:
    """Return the contents of the shard with these steps."""
    steps, leaves_by_step = zip(*held, strict=True)
    _, epochs, batches, numbers, _ = zip(*steps, strict=True)
    arrays: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "phase": layout.phase,
        "structure": json.dumps(_spec_to_json(layout.spec)),
        "epoch": [_NO_EPOCH if epoch is None else epoch for epoch in epochs],
        "batch": batches,
        "number": numbers,
    }
    steps_by_leaf = zip(*leaves_by_step, strict=True)
    for key, parts in zip(_keys(layout.spec), steps_by_leaf, strict=True):
        arrays[key] = _join_steps(parts)
        arrays[f"{key}:shapes"] = np.array([part.shape for part in parts], np.int64)
    return arrays


def _join_steps(parts: Sequence[Array]) -> Array:
    """Join one leaf of all steps along the batch axis, or flat if its other axes differ too."""
    row_shapes = {part.shape[1:] for part in parts}
    if len(row_shapes) == 1:
        return np.concatenate([np.atleast_1d(part) for part in parts])
    return np.concatenate([part.ravel() for part in parts])


def read_shards(folder: str | os.PathLike[str]) -> Iterator[Step]:
    """Yield the steps that `Recorder(npz=folder)` wrote, in order, holding one shard at a time."""
    path = local_path("folder", folder)
    # Keras tells a callback nothing when fit ends in an exception, so steps may be held back.
    with _lock:
        for writer in _live_writers:
            if writer.folder.resolve() == path.resolve():
                writer.flush()

    shards = _shards_in(path)
    if not shards:
        raise FileNotFoundError(f"found no steps-*.npz in {path}; pass the folder given as npz=")
    # A generator apart from this function, so that a wrong folder is an error at once.
    return _read_in_order(shards)


def _shards_in(folder: Path) -> dict[int, Path]:
    """Return the shards of a folder by their numbers; none if it is no folder."""
    shards = {}
    if folder.is_dir():
        for path in folder.iterdir():
            match = _SHARD_NAME.fullmatch(path.name)
            if match:
                shards[int(match[1])] = path
    return shards


def _read_in_order(shards: dict[int, Path]) -> Iterator[Step]:
    for number in sorted(shards):
        yield from _read_shard(shards[number])


def _read_shard(path: Path) -> list[Step]:
    """Return all the steps of a shard, or raise a `ValueError` that names it."""
    try:
        with path.open("rb") as file, np.load(file) as archive:
            version = int(archive["format_version"])
            if version == FORMAT_VERSION:
                return _from_arrays(dict(archive))
    except _DAMAGE as error:
        raise ValueError(f"{path} is damaged or not a Recorder's shard; move it away") from error
    raise ValueError(
        f"{path} has format {version}, not {FORMAT_VERSION}; upgrade trainrig-ipu-outfeed"
    )


def _from_arrays(shard: dict[str, Array]) -> list[Step]:
    """Undo `_to_arrays`."""
    phase = str(shard["phase"])
    spec = _spec_from_json(json.loads(str(shard["structure"])))
    positions = [shard[key].tolist() for key in ("epoch", "batch", "number")]
    steps_by_leaf = [_split_steps(shard[key], shard[f"{key}:shapes"]) for key in _keys(spec)]

    steps = []
    for epoch, batch, number, *leaves in zip(*positions, *steps_by_leaf, strict=True):
        if epoch <= _NO_EPOCH:
            epoch = None
        steps.append(Step(phase, epoch, batch, number, tree.unflatten(spec, leaves)))
    return steps


def _split_steps(joined: Array, shapes: Array) -> list[Array]:
    """Undo `_join_steps`. `shapes` has one row for each step."""
    ends = np.cumsum(shapes.prod(axis=1))
    parts = np.split(joined.ravel(), ends[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def _keys(spec: tree.Spec) -> list[str]:
    """Return each leaf's name in a shard.

    Dict keys are percent-encoded, so that `{"a/b": ...}` is not taken for `{"a": {"b": ...}}`.
    """
    keys = []
    for path in tree.paths(spec):
        parts = [quote(str(part), safe=" ") for part in path]
        keys.append("/".join(parts))
    return keys


def _spec_to_json(spec: tree.Spec) -> Any:
    """Return a spec in JSON's types. A named tuple becomes a plain one, and an odd key its text."""
    if spec in (tree.LEAF, tree.NONE):
        return spec
    container, keys, children = spec
    if container not in (dict, list):
        container = tuple
    json_keys = [key if isinstance(key, (str, int)) else str(key) for key in keys]
    return [container.__name__, json_keys, list(map(_spec_to_json, children))]


def _spec_from_json(data: Any) -> tree.Spec:
    if isinstance(data, str):
        return data
    name, keys, children = data
    return (_CONTAINERS[name], tuple(keys), tuple(map(_spec_from_json, children)))
