"""Recorded steps in `.npz` files, each of them whole and readable with `numpy.load` alone.

A *shard* has consecutive steps of one phase, structure and dtype. In format 1, its arrays are:

    format_version          1
    phase                   "train" or "validation"
    structure               the nesting of `Step.values`, as JSON
    epoch, batch, number    one integer per step; the epoch is -1 outside `fit`
    <key>                   one leaf of all the steps, joined; the key is its path, as in "x/image"
    <key>:shapes            that leaf's shape in each step, by which it is split again

The archive's comment is "last" at first, and is overwritten with "more" once the next shard is in
place. That is how a reader can tell that the end of a run is missing. Release 0.1.0 wrote none.

Users keep these files, so every later release must read this format.
"""

import contextlib
import io
import itertools
import json
import math
import os
import re
import threading
import time
import warnings
import weakref
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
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
NO_EPOCH = -1
# An archive's comment makes up the end of its file, and no checksum covers it.
_LAST, _FOLLOWED = b"last", b"more"
_CONTAINERS = {"dict": dict, "list": list, "tuple": tuple}
# How many missing shards a warning names.
_NAMES_SHOWN = 5
# The arrays of a shard that are not recorded values, and so names that no quantity may have.
OWN_KEYS = ("format_version", "phase", "structure", "epoch", "batch", "number")

_live_writers: "weakref.WeakSet[ShardWriter]" = weakref.WeakSet()
_lock = threading.RLock()  # `read_shards` may flush a writer that another thread is filling


def _forget_writers() -> None:
    """A forked process has copies of its parent's writers, whose steps the parent will write."""
    global _lock
    _lock = threading.RLock()
    _live_writers.clear()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_forget_writers)


class Shard(NamedTuple):
    """The contents of one file, checked to agree with one another."""

    phase: str
    spec: tree.Spec
    epochs: Array
    """One for each step, as are the next two. It is -1 outside `fit`."""
    batches: Array
    numbers: Array
    leaves: list[tuple[Array, Array]]
    """For each leaf, its values in all steps joined, and its shape in each step."""


class _Layout(NamedTuple):
    """What the steps of one shard have in common."""

    phase: str
    spec: tree.Spec
    dtypes_and_ranks: list[tuple[Any, int]]


class _Held(NamedTuple):
    """Steps of one shape that wait to be written."""

    positions: list[tuple[int, int, int]]
    """The epoch, batch and number of each."""
    leaves: list[Array]
    """Each with the steps on its first axis."""


class ShardWriter(Writer):
    """Writes all of each step's values. It holds back at most one shard's worth of steps."""

    def __init__(self, path: Path, scalars: Sequence[str], worker: str | None) -> None:
        self.folder = make_folder(path, worker)
        self._next_number = 0

        # The shard being filled.
        self._held: list[_Held] = []
        self._step_count = 0
        self._layout: _Layout | None = None
        self._bytes = 0
        self._started_at = 0.0
        self.start()

    def start(self) -> None:
        # A run that failed may still hold its last steps, which belong before those of this one.
        with _lock:
            _flush_writers_of(self.folder)
            _live_writers.add(self)
            # If the last shard has been lost, its number stays unused, so that readers see a gap.
            self._next_number = _count_written(_shards_in(self.folder))

    def write(self, steps: Sequence[Step]) -> None:
        self.write_blocks([[step] for step in steps])

    def write_blocks(self, blocks: Sequence[Sequence[Step]]) -> None:
        with _lock:
            for steps in blocks:
                self._add(steps)
            if time.monotonic() - self._started_at >= SHARD_SECONDS:
                self.flush()

    def flush(self) -> None:
        with _lock:
            if self._held and self._layout is not None:
                self._save(_to_arrays(self._layout, self._held))
                self._held = []

    def _add(self, steps: Sequence[Step]) -> None:
        first_leaves, spec = tree.flatten(steps[0].values)
        layout = _Layout(steps[0].phase, spec, [(leaf.dtype, leaf.ndim) for leaf in first_leaves])
        if layout != self._layout:
            self.flush()
        if not self._held:
            self._layout = layout
            self._bytes = self._step_count = 0
            self._started_at = time.monotonic()

        positions = []
        for _, epoch, batch, number, _ in steps:
            positions.append((NO_EPOCH if epoch is None else epoch, batch, number))
        leaves = [_stack_leaf(steps, path) for path in tree.paths(spec)]
        self._held.append(_Held(positions, leaves))
        self._bytes += sum(leaf.nbytes for leaf in leaves)
        self._step_count += len(steps)
        if self._bytes >= SHARD_BYTES or self._step_count >= SHARD_STEPS:
            self.flush()

    def _save(self, arrays: dict[str, Any]) -> None:
        """Write under a temporary name and then rename, so that no reader sees half a shard."""
        path, file = self._claim_next_number()
        try:
            with file:
                np.savez(file, **arrays)
                with zipfile.ZipFile(file, "a") as archive:
                    archive.comment = _LAST
            _partial(path).replace(path)
        except BaseException:
            _partial(path).unlink(missing_ok=True)
            raise
        _mark_followed(_shard_path(self.folder, self._next_number - 1))
        self._next_number += 1

    def _claim_next_number(self) -> tuple[Path, BinaryIO]:
        """Return the next shard's path and its temporary file, which only one writer can make."""
        while True:
            path = _shard_path(self.folder, self._next_number)
            try:
                file = _partial(path).open("x+b")
            except FileExistsError:
                pass
            else:
                # Only now, since another run may have finished this shard a moment ago.
                if not path.exists():
                    return path, file
                file.close()
                _partial(path).unlink()
            self._next_number += 1


def _shard_path(folder: Path, number: int) -> Path:
    return folder / f"steps-{number:06d}.npz"


def _partial(shard: Path) -> Path:
    return shard.with_name(f".{shard.name}.partial")


def _comment(file: BinaryIO) -> bytes:
    """Return as many of a file's last bytes as a shard's comment has."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - len(_LAST)))
    return file.read()


def _mark_followed(shard: Path) -> None:
    # There may be no such shard, or the storage may not let a file change. No step depends on this.
    with contextlib.suppress(OSError), shard.open("r+b") as file:
        if _comment(file) == _LAST:
            file.seek(-len(_LAST), os.SEEK_END)
            file.write(_FOLLOWED)


def _count_written(shards: dict[int, Path]) -> int:
    """Return how many shards a folder is known to have had."""
    if not shards:
        return 0
    last = max(shards)
    with shards[last].open("rb") as file:
        is_followed = _comment(file) == _FOLLOWED
    # A run that is under way may have added the next one since the folder was listed.
    is_next_lost = is_followed and not _shard_path(shards[last].parent, last + 1).exists()
    return last + 2 if is_next_lost else last + 1


def _flush_writers_of(folder: Path) -> None:
    """Write what is held back: Keras tells a callback nothing when fit ends in an exception."""
    with _lock:
        for writer in _live_writers:
            if writer.folder.resolve() == folder.resolve():
                writer.flush()


def _stack_leaf(steps: Sequence[Step], path: tuple[Any, ...]) -> Array:
    """Return one leaf of all the steps, in a dtype that NumPy's file format has."""
    values = [step.values for step in steps]
    for key in path:
        values = [value[key] for value in values]
    # A copy, since `on_step` is handed the same arrays and may write to them.
    stacked = np.array(values)
    if stacked.dtype.type.__module__ == "numpy":
        return stacked
    return stacked.astype(np.float32)  # which holds every value of bfloat16 and float8


def _to_arrays(layout: _Layout, held: Sequence[_Held]) -> dict[str, Any]:
    """Return the contents of the shard with these steps."""
    epochs, batches, numbers = np.concatenate([each.positions for each in held]).T
    arrays: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "phase": layout.phase,
        "structure": json.dumps(_spec_to_json(layout.spec)),
        "epoch": epochs,
        "batch": batches,
        "number": numbers,
    }
    parts_by_leaf = zip(*[each.leaves for each in held], strict=True)
    for key, parts in zip(_keys(layout.spec), parts_by_leaf, strict=True):
        arrays[key] = _join_steps(parts)
        shapes = np.array([part.shape[1:] for part in parts], np.int64)
        arrays[f"{key}:shapes"] = np.repeat(shapes, list(map(len, parts)), axis=0)
    return arrays


def _join_steps(parts: Sequence[Array]) -> Array:
    """Join arrays of `[steps, batch, ...]` along the batch, or flat if other axes differ too."""
    if len({part.shape[2:] for part in parts}) > 1:
        return np.concatenate([part.ravel() for part in parts])
    rows = [part.reshape(math.prod(part.shape[:2]), *part.shape[2:]) for part in parts]
    return np.concatenate(rows)


def read_shards(folder: str | os.PathLike[str]) -> Iterator[Step]:
    """Yield the steps that `Recorder(npz=folder)` wrote, in order, holding one shard at a time.

    Steps that a recorder in this process still holds back are written first. A `RuntimeWarning`
    names the shards that are missing from the folder.

    Raises:
        FileNotFoundError: The folder has no shards.
        ValueError: A shard is damaged, or has a later format. The error names it.
    """
    paths = find_shards(folder)
    # A generator apart from this function, so that a wrong folder is an error at once.
    return (step for path in paths for step in _steps_of(load(path)))


def find_shards(folder: str | os.PathLike[str]) -> list[Path]:
    """Return the shards of a user's folder in order, and warn of any that are missing."""
    path = local_path("folder", folder)
    _flush_writers_of(path)
    shards = _shards_in(path)
    if not shards:
        raise FileNotFoundError(f"found no steps-*.npz in {path}; pass the folder given as npz=")

    # Count the gaps rather than list them, as a stray file may have any number.
    written = _count_written(shards)
    missing_count = written - len(shards)
    if missing_count:
        gaps = (number for number in range(written) if number not in shards)
        names = [_shard_path(path, number).name for number in itertools.islice(gaps, _NAMES_SHOWN)]
        more = f" and {missing_count - len(names)} more" if missing_count > len(names) else ""
        warnings.warn(
            f"{path} lacks {', '.join(names)}{more}, so some steps are left out. A shard was "
            "removed, or a run was killed while it wrote one, or is writing one now",
            RuntimeWarning,
            stacklevel=3,
        )
    return [shards[number] for number in sorted(shards)]


def _shards_in(folder: Path) -> dict[int, Path]:
    """Return the shards of a folder by their numbers; none if it is no folder."""
    shards = {}
    if folder.is_dir():
        for path in folder.iterdir():
            match = _SHARD_NAME.fullmatch(path.name)
            if match:
                shards[int(match[1])] = path
    return shards


def load(path: Path) -> Shard:
    """Return a shard's contents, or raise a `ValueError` that names it."""
    contents = io.BytesIO(path.read_bytes())
    try:
        # NumPy checks an array's checksum only if its header leads it to read to the end.
        with zipfile.ZipFile(contents) as zipped:
            if (member := zipped.testzip()) is not None:
                raise ValueError(f"{member} has a wrong checksum")
        contents.seek(0)
        with np.load(contents) as archive:
            version = int(archive["format_version"])
            if version == FORMAT_VERSION:
                return _from_arrays(dict(archive))
    except MemoryError:
        raise
    # The file is in memory by now, so only its bytes can be at fault. Between them, zipfile, NumPy
    # and json raise a dozen kinds of error for those.
    except Exception as error:
        raise ValueError(f"{path} is damaged or not a Recorder's shard; move it away") from error
    raise ValueError(
        f"{path} has format {version}, not {FORMAT_VERSION}; upgrade trainrig-ipu-outfeed"
    )


def _from_arrays(arrays: dict[str, Array]) -> Shard:
    """Undo `_to_arrays`."""
    spec = _spec_from_json(json.loads(str(arrays["structure"])))
    positions = [arrays[key] for key in ("epoch", "batch", "number")]
    leaves = [(arrays[key], arrays[f"{key}:shapes"]) for key in _keys(spec)]

    step_counts = {len(column) for column in positions}
    for joined, shapes in leaves:
        step_counts.add(len(shapes))
        if joined.size != shapes.prod(axis=1).sum():
            raise ValueError("an array does not have the size that its shapes add up to")
    if len(step_counts) > 1:
        raise ValueError("its arrays disagree on the number of steps")
    epochs, batches, numbers = positions
    return Shard(str(arrays["phase"]), spec, epochs, batches, numbers, leaves)


def _steps_of(shard: Shard) -> Iterator[Step]:
    positions = [column.tolist() for column in (shard.epochs, shard.batches, shard.numbers)]
    steps_by_leaf = [split_steps(joined, shapes) for joined, shapes in shard.leaves]
    for epoch, batch, number, *leaves in zip(*positions, *steps_by_leaf, strict=True):
        if epoch <= NO_EPOCH:
            epoch = None
        yield Step(shard.phase, epoch, batch, number, tree.unflatten(shard.spec, leaves))


def split_steps(joined: Array, shapes: Array) -> list[Array]:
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
