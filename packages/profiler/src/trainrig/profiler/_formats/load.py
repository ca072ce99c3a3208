"""Load traces from files and log folders."""

import os
from collections.abc import Iterable
from pathlib import Path

from .._files import MAX_BYTES, TraceError
from . import compression
from .folders import latest_run
from .jobs import Job
from .parse import HEAD_BYTES, TOO_LARGE, may_be_trace, parse
from .trace import Trace

Source = Trace | str | os.PathLike[str]


def load(path: str | os.PathLike[str]) -> Trace:
    """Read one host's trace.

    Args:
        path: An `.xplane.pb`, or Kineto or Chrome JSON, gzipped or not. The content tells the
            format, and not the name. A log folder gives its newest run.

    Raises:
        TraceError: If it is missing, empty, cut off, not a trace, or over 2 GiB unpacked; or if
            the folder's newest run has several hosts.
    """
    first, *others = load_all([path])
    if others:
        raise TraceError(
            f"{path} holds the traces of {len(others) + 1} hosts; load one, such as {first.path}, "
            "or give the folder to summarize()"
        )
    return first


def load_all(sources: Iterable[Source]) -> list[Trace]:
    """Return the given traces, with each file loaded and each folder expanded."""
    traces = []
    for source in sources:
        if isinstance(source, Trace):
            traces.append(source)
        elif not isinstance(source, str | os.PathLike):
            raise TypeError(f"expected a Trace or a path, got {type(source).__name__}")
        elif Path(source).is_dir():
            traces += _load_folder(source)
        else:
            traces.append(_load_file(Path(source)))
    return traces


def _load_folder(folder: str | os.PathLike[str]) -> list[Trace]:
    run = latest_run(Path(folder))
    # Only their contents tell the files of a restarted job from those of other ranks.
    newest, *older = run.files
    job = Job(_load_file(newest))
    for path in older:
        job.admit(_load_file(path))
    traces = sorted(job.traces, key=lambda trace: Path(trace.path))
    if left_out := run.left_out + len(run.files) - len(traces):
        traces[-1].warnings.append(
            f"read the newest run in {folder}; {left_out} other traces there were not read"
        )
    return traces


def _load_file(path: Path) -> Trace:
    try:
        # The bytes go straight to `parse`, which can then free them early.
        table = parse(_read(path), str(path))
        if not len(table):
            raise TraceError("it has no events; record while the program is doing its work")
    except TraceError as error:
        raise TraceError(f"cannot read {path}: {error}") from None
    except compression.DAMAGED:
        raise TraceError(f"cannot read {path}: its gzip data is cut off or damaged") from None
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror or error}") from None
    return Trace(table, str(path))


def _read(path: Path) -> bytes:
    """Return a file's unpacked bytes, or as many as `parse` needs to refuse it."""
    with compression.open_unpacked(path) as file:
        if not path.is_file():  # a pipe, which can be read only once
            return file.read(MAX_BYTES + 1)
        head = file.read(HEAD_BYTES)
        # Measuring first keeps a small file that unpacks hugely out of memory.
        file.seek(MAX_BYTES)
        if file.read(1):
            raise TraceError(TOO_LARGE)
        if not may_be_trace(head):
            return head
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        return file.read(size)  # with no size, gzip would gather pieces and then copy them all
