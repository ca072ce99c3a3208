"""Find the traces of the newest run in a log folder, as the frameworks lay it out.

JAX and TensorFlow write `plugins/profile/2025_01_31_12_00_00/HOST.xplane.pb`, with a JSON copy
beside it. torch's TensorBoard handler writes `WORKER.TIME.pt.trace.json` for each profiling cycle.
"""

import contextlib
import re
from pathlib import Path
from typing import NamedTuple

from .._files import TraceError
from . import chrome, compression, json_stream

_POSSIBLE_TRACE_NAME = re.compile(r"(\.xplane\.pb|\.json)(\.gz)?$", re.I)
_CERTAIN_TRACE_NAME = re.compile(r"\.(xplane\.pb|trace\.json)", re.I)
_TRACE_KEYS = re.compile(r'"traceEvents"|"deviceProperties"|"ph"\s*:')
_TIME_STAMP = re.compile(r"\d{4}(_\d\d){5}")
_TORCH_CYCLE = re.compile(r"\.(\d+)\.pt\.trace\.json(\.gz)?$")
_RANK = re.compile(r"(rank|worker|host|node|proc|process)[-_]?\d+", re.I)

# A trace shows one of its keys this early, and an export its own key, which it writes first.
_HEAD_BYTES = 1 << 16
_EXPORT_KEY_WITHIN_BYTES = 100
# JSON that is shorter may be a trace that was cut off before the first of those keys.
_SHORTEST_TRACE_BYTES = 100


class Run(NamedTuple):
    """One file for each host, newest first, and the number of other traces in the folder."""

    files: list[Path]
    left_out: int


def latest_run(folder: Path) -> Run:
    """Return a log folder's newest run. Raises TraceError if it holds no trace."""
    traces = _traces_under(folder)
    if not traces:
        raise TraceError(f"there is no .xplane.pb or trace JSON file under {folder}")

    def run_of(path: Path) -> str:
        """Folders whose names differ only in a rank, such as rank0/ and rank1/, are one run."""
        return _RANK.sub("", str(path.parent.relative_to(folder)))

    newest = run_of(max(traces, key=_recency))
    in_newest = [path for path in traces if run_of(path) == newest]
    originals = _without_json_copies(in_newest)

    # The paths are sorted, so each worker's last cycle replaces its earlier ones.
    by_worker = {}
    for path in originals:
        by_worker[path.parent, _TORCH_CYCLE.sub("", path.name)] = path
    in_other_runs = len(traces) - len(in_newest)
    earlier_cycles = len(originals) - len(by_worker)
    return Run(
        sorted(by_worker.values(), key=_recency, reverse=True), in_other_runs + earlier_cycles
    )


def _traces_under(folder: Path) -> list[Path]:
    """Return the trace files, sorted. A log folder also holds other JSON, such as settings."""
    recorded, exported, unreadable = [], [], []
    for path in sorted(folder.rglob("*")):
        if not (_POSSIBLE_TRACE_NAME.search(path.name) and path.is_file()):
            continue
        if any(part.startswith(".") for part in path.relative_to(folder).parts):
            continue
        head = _head(path)
        if not _counts_as_trace(path, head):
            if not json_stream.is_json(head) or len(head) < _SHORTEST_TRACE_BYTES:
                unreadable.append(path)
            continue
        if chrome.EXPORT_KEY.encode() in head[:_EXPORT_KEY_WITHIN_BYTES]:
            exported.append(path)
        else:
            recorded.append(path)
    # An empty "rank1.json" beside the trace "rank0.json" is a trace too, and must not go unnoticed.
    patterns = set(map(_without_numbers, recorded))
    recorded += [path for path in unreadable if _without_numbers(path) in patterns]
    # What `export` wrote there is a copy, which would count as one more rank.
    return sorted(recorded) or exported


def _without_numbers(path: Path) -> str:
    return re.sub(r"\d+", "0", str(path))


def _head(path: Path) -> bytes:
    """Return the start of a file, or as much of that as can be read."""
    head = b""
    with (
        contextlib.suppress(OSError, *compression.DAMAGED),
        compression.open_unpacked(path) as file,
    ):
        while len(head) < _HEAD_BYTES and (piece := file.read1(_HEAD_BYTES - len(head))):
            head += piece
    return head


def _counts_as_trace(path: Path, head: bytes) -> bool:
    """A file that is named as a trace but is damaged counts, so that reading it says so."""
    if _TRACE_KEYS.search(json_stream.decode(head)) or _CERTAIN_TRACE_NAME.search(path.name):
        return True
    return "trace" in path.name and not json_stream.is_json(head)


def _recency(path: Path) -> tuple[str, float]:
    """A time stamp in a name comes first, since copying a folder resets its times."""
    folder = path.parent.name
    stamp = folder if _TIME_STAMP.fullmatch(folder) else ""
    if cycle := _TORCH_CYCLE.search(path.name):
        # Unix time, in milliseconds or nanoseconds. Its first ten digits are the seconds.
        return stamp, float(f"{cycle[1][:10]}.{cycle[1][10:]}")
    return stamp, path.stat().st_mtime


def _without_json_copies(files: list[Path]) -> list[Path]:
    """XLA's JSON is a copy of the XSpace beside it, and capped at a million events."""
    hosts = {path.name.partition(".xplane.pb")[0] for path in files if ".xplane.pb" in path.name}
    if not hosts:
        return files
    originals = []
    for path in files:
        host = path.name.partition(".trace.json")[0]
        if host not in hosts and not path.name.startswith("perfetto_trace"):
            originals.append(path)
    return originals
