"""Runs ONNX files in a child process, since a bad file or an empty input can abort onnxruntime.

Starting a child takes longer than checking a small model, so one idle child is kept for next time.
"""

import atexit
import contextlib
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from .._core.child import Child, ChildDied
from .._core.types import Array
from . import worker

CPU_SECONDS = 60.0
"""How long a run may compute before it counts as endless, unless the caller allows more."""

# A child that has held more than this is ended, to give its memory back.
_MOST_BYTES_TO_KEEP = 1 << 26

# By the id of the process that started them, since a forked process must not share its parent's.
_idle: defaultdict[int, list[Child]] = defaultdict(list)


class Rejected(Exception):
    """onnxruntime raised an error."""


class Aborted(Rejected):
    """onnxruntime took its whole process down, or did not finish."""


def start_early() -> None:
    """Have a child start up while the caller traces and converts."""
    _put_back(_take())


def _take() -> Child:
    with contextlib.suppress(IndexError):
        child = _idle[os.getpid()].pop()
        if child.is_alive:
            return child
        child.close()
    return Child(worker.__name__)


def _put_back(child: Child) -> None:
    idle = _idle[os.getpid()]
    if idle:
        child.close()
    else:
        idle.append(child)


@atexit.register
def _end_idle_children() -> None:
    for child in _idle.pop(os.getpid(), ()):
        child.close()


class Session:
    """One file, loaded from a path or from bytes whose external data is in `data_folder`.

    Loading and running raise Rejected. After Aborted, the next run gets a new process.
    """

    def __init__(self, model: Path | bytes, data_folder: Path | None = None) -> None:
        self._model = model if isinstance(model, bytes) else str(model.absolute())
        self._data_folder = str(data_folder.absolute()) if data_folder else None
        self._size = len(model) if isinstance(model, bytes) else model.stat().st_size
        self._child: Child | None = None

    def __enter__(self) -> Self:
        try:
            self._load()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(
        self, names: Sequence[str] | None, feeds: Mapping[str, Array], seconds: float = CPU_SECONDS
    ) -> list[Any]:
        """Return the outputs of these names, or all for None."""
        if self._child is None:
            self._load()
        return list(self._ask("run", names, feeds, seconds))

    def close(self) -> None:
        child, self._child = self._child, None
        if child is None:
            return
        if self._size > _MOST_BYTES_TO_KEEP or not child.is_alive:
            child.close()
            return
        with contextlib.suppress(ChildDied):
            child.ask(("unload",))
            _put_back(child)

    def _load(self) -> None:
        self._child = _take()
        self._ask("load", self._model, self._data_folder)

    def _ask(self, *request: Any) -> Any:
        assert self._child is not None
        try:
            result, error = self._child.ask(request)
        except ChildDied as death:
            self._child = None
            if str(death).startswith("SIGPROF"):
                raise Aborted("it does not finish") from None
            raise Aborted(f"it ends the whole process ({death})") from None
        if error is not None:
            raise Rejected(error)
        return result
