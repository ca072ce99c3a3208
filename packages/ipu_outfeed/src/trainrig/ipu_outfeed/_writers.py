"""Per-step scalars to CSV and to TensorBoard."""

import abc
import csv
import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ._step import Step


class Writer(abc.ABC):
    @abc.abstractmethod
    def write(self, steps: Sequence[Step]) -> None: ...

    def flush(self) -> None:  # noqa: B027
        """Write whatever is held back."""

    def close(self) -> None:
        """Flush, and release files and threads until the next `write`."""
        self.flush()


def _scalar(value: Any) -> Any:
    """Return the value itself, or the mean where a step has several or an unreduced one."""
    if isinstance(value, list):
        return np.mean([_scalar(item) for item in value])
    value = value if value.dtype.itemsize >= 4 else value.astype(np.float32)
    return value.mean() if value.ndim else value[()]


class CsvWriter(Writer):
    """Appends whole rows after each execution, so a killed run keeps all its finished steps."""

    def __init__(self, path: Path, scalars: Sequence[str], worker: str | None) -> None:
        path = path.with_stem(f"{path.stem}.{worker}") if worker else path
        self._path, self._scalars = path.absolute(), scalars
        self._header = ",".join(["phase", "epoch", "batch", "number", *scalars])
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            file.seek(0)
            start = file.read(4096).decode("utf-8-sig", "replace")
            found = next(iter(start.strip().splitlines()), "")
            names = next(csv.reader([found], skipinitialspace=True))
            if file.tell() and [name.strip() for name in names] != self._header.split(","):
                raise FileExistsError(
                    f"cannot add to {path}: its first line is {found[:80]!r}, not "
                    f"{self._header!r} in UTF-8; choose another path, or remove the file"
                )
            if file.tell():
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":
                    file.write(b"\n")
        self.write([])

    def write(self, steps: Sequence[Step]) -> None:
        lines = []
        for step in steps:
            cells = [step.phase, "" if step.epoch is None else step.epoch, step.batch, step.number]
            cells += [_scalar(step.values[n]) if n in step.values else "" for n in self._scalars]
            lines.append(",".join(map(str, cells)))
        with self._path.open("ab") as file:
            header = [] if file.tell() else [self._header]
            file.write("".join(f"{line}\n" for line in header + lines).encode())


class TensorBoardWriter(Writer):
    """Writes `step_<name>` to the runs `train` and `validation`, as Keras lays them out."""

    def __init__(self, path: Path, scalars: Sequence[str], worker: str | None) -> None:
        try:
            summary = importlib.import_module("tensorboard.summary")
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                f"writing for TensorBoard needs {error.name!r}; install "
                "trainrig-ipu-outfeed[tensorboard]",
                name=error.name,
            ) from error
        self._folder, self._scalars = (path / (worker or "")).absolute(), scalars
        self._folder.mkdir(parents=True, exist_ok=True)
        self._open = summary.Writer
        self._runs: dict[str, Any] = {}

    def write(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if step.phase not in self._runs:
                self._runs[step.phase] = self._open(str(self._folder / step.phase))
            for name in self._scalars:
                if name in step.values:
                    value = _scalar(step.values[name])
                    self._runs[step.phase].add_scalar(f"step_{name}", value, step.number)
        for run in self._runs.values():
            run.flush()

    def close(self) -> None:
        while self._runs:
            self._runs.popitem()[1].close()
