"""Load trace files, telling their format by their content."""

import gzip
import os
import re
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from . import _chrome, _schema, _xplane
from ._classify import interpret
from ._files import MAX_BYTES, TraceError
from ._folders import latest_run
from ._raw import Raw
from ._trace import Trace

Source = Trace | str | os.PathLike[str]

_NOT_A_TRACE = "it is not a trace: expected an .xplane.pb, or Kineto or Chrome JSON"
_TOO_LARGE = "it is over the limit of 2 GiB, unpacked; record fewer steps"


def _is_xspace(head: bytes) -> bool:
    # An XSpace starts with one of its four fields, and a plane's name comes early.
    return head[:1] in b"\x0a\x12\x1a\x22" and not head.isspace()


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        if not file.seekable():
            data = file.read(MAX_BYTES + 1)
            if data.startswith(b"\x1f\x8b"):
                raise TraceError("it is a gzipped stream; unpack it, or give the file's path")
            return data
        head = file.read(4096)
        file.seek(0)
        if not head.startswith(b"\x1f\x8b"):
            if path.stat().st_size > MAX_BYTES:
                raise TraceError(_TOO_LARGE)
            return file.read() if _chrome.is_json(head) or _is_xspace(head) else head
        with gzip.open(file) as unpacked:
            # Measuring first keeps a small file that unpacks hugely out of memory.
            if unpacked.seek(MAX_BYTES + 1) > MAX_BYTES:
                raise TraceError(_TOO_LARGE)
            unpacked.seek(0)
            return unpacked.read()


def parse(data: bytes, origin: str) -> Trace:
    if len(data) > MAX_BYTES:
        raise TraceError(_TOO_LARGE)
    if not data or data.isspace():
        cause = "; JAX leaves an empty file when a trace passes 2 GB, so record fewer steps"
        raise TraceError("it is empty" + (cause if ".json" not in Path(origin).name else ""))
    head = data[:4096]
    read: Callable[[Any], Raw]
    try:
        if _chrome.is_json(head):
            content, read = _chrome.decode(data), _chrome.read
        elif _is_xspace(head):
            content, read = _schema.Space.FromString(data), _xplane.read
        else:
            raise TraceError(_NOT_A_TRACE)
        del data  # the file's bytes are the largest thing in memory
        return interpret(read(content), origin)
    except DecodeError:
        if re.search(rb"/host:|/device:|Task Environment", head):
            raise TraceError("it is a cut-off or damaged .xplane.pb; copy it again") from None
        raise TraceError(_NOT_A_TRACE) from None
    except RecursionError:
        raise TraceError("it is not a trace: its JSON is nested too deeply") from None


def _load_file(path: Path) -> Trace:
    # Once glibc has freed a block this large, it reuses smaller ones instead of handing each back
    # to the system. Otherwise a tenth of the time goes to page faults in NumPy's temporaries.
    bytes(31 << 20)
    try:
        trace = parse(_read(path), str(path))
        if not len(trace):
            raise TraceError("it has no events; record while the program is doing its work")
    except TraceError as error:
        raise TraceError(f"cannot read {path}: {error}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise TraceError(f"cannot read {path}: its gzip data is cut off or damaged") from None
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror or error}") from None
    return trace


def load_all(sources: Iterable[Source]) -> list[Trace]:
    """Return the given traces, with each file loaded and each folder expanded."""
    traces = []
    for source in sources:
        if isinstance(source, Trace):
            traces.append(source)
        elif not isinstance(source, str | os.PathLike):
            raise TypeError(f"expected a Trace or a path, got {type(source).__name__}")
        elif Path(source).is_dir():
            files, older = latest_run(Path(source))
            traces += map(_load_file, files)
            if older:
                traces[-1].warnings.append(
                    f"read the newest run in {source}; {older} other traces there were not read"
                )
        else:
            traces.append(_load_file(Path(source)))
    return traces


def load(path: str | os.PathLike[str]) -> Trace:
    """Read an `.xplane.pb`, Kineto or Chrome JSON file, or the newest run in a log folder.

    Raises `TraceError` if it is empty, cut off, not a trace, or over 2 GiB unpacked.
    """
    first, *others = load_all([path])
    if others:
        raise TraceError(
            f"{path} holds the traces of {len(others) + 1} hosts; load one, such as {first.path}, "
            "or give the folder to summarize()"
        )
    return first
