"""Say which threads and processes worked during a recording without being in its trace."""

import contextlib
import multiprocessing
import threading
from collections.abc import Iterator
from typing import Any

from .. import _labels
from .._frameworks import patching, python_private
from . import machine

_TOOL = "saying what a trace lacks"
_MOST_NAMED = 5
# These packages keep threads that wake up now and then, and never run a framework's ops.
_HOUSEKEEPING = ("grpc", "multiprocessing", "tqdm", "trainrig")


@contextlib.contextmanager
def _collecting_starts(path: str, started: list[str]) -> Iterator[None]:
    """Keep the name of each thread or process that starts, since it may be gone by the end."""

    def wrap(start: patching.Function) -> patching.Function:
        def wrapper(worker: Any) -> None:
            if not _is_housekeeping(worker):
                started.append(worker.name)
            start(worker)

        return wrapper

    with patching.wrapped(path, _TOOL, wrap):
        yield


def _is_housekeeping(worker: Any) -> bool:
    is_thread = isinstance(worker, threading.Thread)
    return is_thread and python_private.package_of(worker) in _HOUSEKEEPING


def _listed(names: list[str]) -> str:
    listed = ", ".join(f"`{name}`" for name in names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        return f"{listed} and {len(names) - _MOST_NAMED} more"
    return listed


@contextlib.contextmanager
def noting_threads(notes: list[str]) -> Iterator[None]:
    """Add a note that names the other threads which ran during the block."""
    this_thread = threading.current_thread()
    others = [thread for thread in threading.enumerate() if thread is not this_thread]
    before = machine.thread_times()
    started: list[str] = []
    with _collecting_starts("threading:Thread.start", started):
        yield
    after = machine.thread_times()
    # Only a thread whose times are known, and the same, is sure to have slept throughout.
    asleep = {thread_id for thread_id in before if before[thread_id] == after.get(thread_id)}
    ran = [t.name for t in others if t.native_id not in asleep and not _is_housekeeping(t)]
    if ran or started:
        notes.append(
            f"{_labels.LACKS}any torch ops of other threads ({_listed(ran + started)}): torch can "
            f"safely record only one thread, here `{this_thread.name}`, and its backward pass"
        )


@contextlib.contextmanager
def noting_processes(notes: list[str]) -> Iterator[None]:
    """Add a note if the program had worker processes during the block."""
    workers = [child.name for child in multiprocessing.active_children()]
    with _collecting_starts("multiprocessing.process:BaseProcess.start", workers):
        yield
    if workers:
        notes.append(
            f"{_labels.LACKS}the ops and annotations of worker processes ({_listed(workers)}); "
            "it shows only how long the program waits for them. To see inside a data loader, "
            "record with num_workers=0"
        )
