"""Find trace files, and tell their format by their content."""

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
from ._raw import Raw
from ._trace import Trace

Source = Trace | str | os.PathLike[str]

_TRACE_NAME = re.compile(r"(\.xplane\.pb|\.json)(\.gz)?$", re.I)
_TORCH_CYCLE = re.compile(r"\.\d+\.pt\.trace\.json(\.gz)?$")
_RANK = re.compile(r"(rank|worker|host|node|proc|process)[-_]?\d+", re.I)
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


def _latest_run(folder: Path) -> tuple[list[Path], int]:
    """Return one file per host from a log folder's newest run, and how many are left out."""
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if _TRACE_NAME.search(path.name)
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    # A log folder also holds JSON of other kinds, such as a configuration.
    heads = {path: _head(path) for path in files}
    files = [path for path in files if _may_be_trace(path, heads[path])]
    # What `export` wrote there is a copy, which would count as one more rank.
    files = [p for p in files if _chrome.EXPORT_KEY.encode() not in heads[p][:100]] or files
    if not files:
        raise TraceError(f"there is no .xplane.pb or trace JSON file under {folder}")

    def age(path: Path) -> tuple[object, ...]:
        stamped = re.fullmatch(r"\d{4}(_\d\d){5}", path.parent.name)
        return path.parent.name if stamped else "", path.stat().st_mtime

    def run_of(path: Path) -> str:
        """Folders whose names differ only in a rank, such as rank0/ and rank1/, are one run."""
        return _RANK.sub("", str(path.parent.relative_to(folder)))

    newest = run_of(max(files, key=age))
    run = [path for path in files if run_of(path) == newest]
    others = len(files) - len(run)
    # XLA's JSON is a capped copy of the XSpace beside it.
    if spaces := [path for path in run if ".xplane.pb" in path.name]:
        copies = {p.name.partition(".xplane.pb")[0] for p in spaces}
        run = [
            path
            for path in run
            if path.name.partition(".trace.json")[0] not in copies
            and not path.name.startswith("perfetto_trace")
        ]
    # torch's TensorBoard handler writes a file per worker and profiling cycle.
    by_worker = {(path.parent, _TORCH_CYCLE.sub("", path.name)): path for path in run}
    return list(by_worker.values()), others + len(run) - len(by_worker)


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            head = file.read(1 << 16)
        if head.startswith(b"\x1f\x8b"):
            head = zlib.decompressobj(31).decompress(head, 1 << 16)
    except (OSError, zlib.error):
        return b""
    return head


def _may_be_trace(path: Path, head: bytes) -> bool:
    """A file that is named as a trace but is damaged counts, so that reading it says so."""
    if re.search(r'"traceEvents"|"deviceProperties"|"ph"\s*:', _chrome.decode(head)):
        return True
    if re.search(r"\.(xplane\.pb|trace\.json)", path.name, re.I):
        return True
    return "trace" in path.name and not _chrome.is_json(head)


def load_all(sources: Iterable[Source]) -> list[Trace]:
    """Return the given traces, with each file loaded and each folder expanded."""
    traces = []
    for source in sources:
        if isinstance(source, Trace):
            traces.append(source)
        elif not isinstance(source, str | os.PathLike):
            raise TypeError(f"expected a Trace or a path, got {type(source).__name__}")
        elif Path(source).is_dir():
            files, older = _latest_run(Path(source))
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
