"""Find the traces of the newest run in a log folder, as the frameworks lay it out."""

import re
import zlib
from pathlib import Path

from . import _chrome
from ._files import TraceError

_TRACE_NAME = re.compile(r"(\.xplane\.pb|\.json)(\.gz)?$", re.I)
_TORCH_CYCLE = re.compile(r"\.\d+\.pt\.trace\.json(\.gz)?$")
_RANK = re.compile(r"(rank|worker|host|node|proc|process)[-_]?\d+", re.I)


def latest_run(folder: Path) -> tuple[list[Path], int]:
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
