"""Where recorded files may go, what every writer does, and the writers of per-step scalars."""

import abc
import csv
import io
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._core import extras, tree
from .step import LAYERS, Step

PathLike = str | os.PathLike[str]

# The start of a URL such as gs://bucket. A scheme of one letter would be a Windows drive.
_URL = re.compile(r"[a-zA-Z][\w+.-]+:/")
# The columns of a CSV file that come before the scalars.
_POSITION_COLUMNS = ("phase", "epoch", "batch", "number")
# How much of another header an error shows.
_SHOWN_CHARACTERS = 80
_FLOAT32_BYTES = 4


def local_path(argument: str, path: PathLike) -> Path:
    """Return a user's path on this machine, with `~` expanded; `argument` is its name in errors."""
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"{argument} must be a path, got {path!r}")
    # Path would take gs://bucket for a local folder named "gs:".
    if _URL.match(os.fspath(path)):
        raise ValueError(
            f"{argument} must be a local path, got {os.fspath(path)!r}; mount the storage, or "
            "copy the files"
        )
    return Path(path).expanduser()


def make_folder(path: Path, worker: str | None) -> Path:
    """Make and return this process's folder: `path` itself, or a worker's subfolder of it."""
    if worker:
        path = path / worker
    path.mkdir(parents=True, exist_ok=True)
    return path.absolute()  # in case the working directory changes during training


class Writer(abc.ABC):
    """Writes steps to one kind of file.

    Each is made from the user's path, the names of the recorded scalars, and this process's worker
    name or None. Making one fails if the path is unusable, which is before any step is taken.
    """

    def start(self) -> None:  # noqa: B027
        """Prepare for a later run of the same recorder."""

    @abc.abstractmethod
    def write(self, steps: Sequence[Step]) -> None:
        """Take some steps."""

    def write_blocks(self, blocks: Sequence[Sequence[Step]]) -> None:
        """Take the steps of one execution. Those of a block have one structure, shape and dtype."""
        self.write([step for block in blocks for step in block])

    def flush(self) -> None:  # noqa: B027
        """Write whatever is held back."""

    def close(self) -> None:
        """Flush, and release files and threads until the next `write`."""
        self.flush()


def _scalar(value: Any) -> Any:
    """Return the value itself, or the mean where a step has several or an unreduced one."""
    if not isinstance(value, np.ndarray):
        numbers = [_scalar(leaf) for leaf in tree.flatten(value)[0]]
        if len(set(numbers)) == 1:  # so that the iteration of two optimizers stays an integer
            return numbers[0]
        return np.mean(numbers)
    if value.itemsize < _FLOAT32_BYTES:
        value = value.astype(np.float32)  # half precision would lose digits in a mean
    if value.ndim:
        return value.mean()
    return value[()]


class CsvWriter(Writer):
    """Appends whole rows after each execution, so a killed run keeps all its finished steps."""

    def __init__(self, path: Path, scalars: Sequence[str], worker: str | None) -> None:
        if worker:
            path = path.with_stem(f"{path.stem}.{worker}")
        self._path = path.absolute()
        self._scalars = scalars
        self._columns = [*_POSITION_COLUMNS, *scalars]

        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_file() and path.stat().st_size:
            _check_header(path, self._columns)
            _end_last_line(path)
        self.write([])  # gives a new file its header

    def write(self, steps: Sequence[Step]) -> None:
        text = "".join(map(self._line, steps))
        with self._path.open("ab", buffering=0) as file:
            if file.tell() == 0:  # the file is new, or was removed during the run
                text = self._header() + text
            _append_whole(file, text.encode())

    def _header(self) -> str:
        line = io.StringIO()
        csv.writer(line, lineterminator="\n").writerow(self._columns)  # a metric may have any name
        return line.getvalue()

    def _line(self, step: Step) -> str:
        """No cell of a step can hold a comma or a quote, so none needs quoting."""
        phase, epoch, batch, number, values = step
        line = f"{phase},{'' if epoch is None else epoch},{batch},{number}"
        for name in self._scalars:
            # Validation has no grad_norm, say.
            line += f",{_scalar(values[name])!s}" if name in values else ","
        return line + "\n"


def _append_whole(file: io.FileIO, data: bytes) -> None:
    """Append all of `data` or none, since a full disk would otherwise leave half a number."""
    written = 0
    try:
        while written < len(data):
            written += file.write(data[written:])
    except OSError as error:
        if written:
            file.truncate(file.tell() - written)
        raise OSError(error.errno, error.strerror, str(file.name)) from error


def _check_header(path: Path, columns: list[str]) -> None:
    """Refuse a file whose columns are not ours, since new rows would land under wrong names.

    Another program may have saved the file since, with quotes or spaces around the names.
    """
    try:
        header = _first_row(path)
    except csv.Error as error:  # such as a cell that is too long
        problem = f"it is no CSV file ({error})"
    else:
        if header == columns:
            return
        shown = ",".join(header)[:_SHOWN_CHARACTERS]
        problem = f"its first line is {shown!r}, not {','.join(columns)!r} in UTF-8"
    raise FileExistsError(
        f"cannot add to {path}: {problem}; choose another path, or remove the file"
    )


def _first_row(path: Path) -> list[str]:
    """Return the cells of the first row that is not blank, without the spaces around them."""
    with path.open(encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        for row in csv.reader(file, skipinitialspace=True):
            cells = [cell.strip() for cell in row]
            if any(cells):
                return cells
    return []


def _end_last_line(path: Path) -> None:
    """Add the final line break that an editor may have removed."""
    with path.open("a+b") as file:
        file.seek(-1, os.SEEK_END)
        if file.read(1) != b"\n":
            file.write(b"\n")


class TensorBoardWriter(Writer):
    """Writes `step_<name>` to the runs `train` and `validation`, as Keras lays them out."""

    def __init__(self, path: Path, scalars: Sequence[str], worker: str | None) -> None:
        summary = extras.require("tensorboard.summary", extra="tensorboard", tool="tensorboard=")
        self._folder = make_folder(path, worker)
        self._scalars = scalars
        self._open_run = summary.Writer
        self._runs: dict[str, Any] = {}  # by phase; each has an open file and a thread

    def write(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if step.phase not in self._runs:
                self._runs[step.phase] = self._open_run(str(self._folder / step.phase))
            run = self._runs[step.phase]
            for name in self._scalars:
                if name in step.values:
                    run.add_scalar(f"step_{name}", _scalar(step.values[name]), step.number)
            for layer, figures in step.values.get(LAYERS, {}).items():
                for figure, value in figures.items():
                    run.add_scalar(f"step_{figure}/{layer}", _scalar(value), step.number)
        for run in self._runs.values():
            run.flush()

    def close(self) -> None:
        while self._runs:
            _, run = self._runs.popitem()
            run.close()
