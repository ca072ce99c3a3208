"""Write traces as the JSON that Perfetto and chrome://tracing open."""

import contextlib
import gzip
import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ._chrome import EXPORT_KEY, EXPORT_VERSION
from ._files import replacing
from ._raw import Codes
from ._summary import labels
from ._trace import Trace

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def _plain(value: Any) -> Any:
    """Spell out what JSON, or JavaScript's numbers, cannot hold."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, int):
        return value if abs(value) < 2**53 else str(value)
    if isinstance(value, bytes):
        return f"({len(value)} bytes)"
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value


def _lane(lanes: list[list[int]], start: int, end: int) -> int:
    """Perfetto drops a span that overlaps another without nesting, so such a one moves down."""
    for index, open_until in enumerate(lanes):
        while open_until and open_until[-1] <= start:
            open_until.pop()
        if not open_until or end <= open_until[-1]:
            open_until.append(end)
            return index
    lanes.append([end])
    return len(lanes) - 1


def _events(traces: list[Trace]) -> Iterator[dict[str, Any]]:
    origin_ns = min(trace.origin_ns for trace in traces)
    processes: Codes[str] = Codes()
    threads: Codes[tuple[int, int, int]] = Codes()
    for label, trace in zip(labels(traces), traces, strict=True):
        shift_us = (trace.origin_ns - origin_ns) / 1000
        edges = np.flatnonzero(np.diff(trace._track, prepend=-1, append=-1)).tolist()
        for low, high in itertools.pairwise(edges):
            track = trace._raw.tracks[trace._track[low]]
            process = f"{label} {track.process}" if len(traces) > 1 else track.process
            if process not in processes:
                pid = processes[process] + 1
                yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": process}}
            pid, lanes = processes[process] + 1, list[list[int]]()
            for row in range(low, high):
                # Perfetto rounds to nanoseconds, a start and a duration each on its own, which
                # can make two spans that touch overlap. So both ends are rounded here.
                start_us = float(trace._start[row]) + shift_us
                end_us = start_us + float(trace._raw.duration[trace._source_row[row]])
                start, end = round(start_us * 1000), round(end_us * 1000)
                thread = pid, low, _lane(lanes, start, end)
                is_new = thread not in threads
                place = {"pid": pid, "tid": threads[thread] + 1}
                if is_new:
                    yield {
                        "ph": "M",
                        "name": "thread_name",
                        **place,
                        "args": {"name": track.thread},
                    }
                args = _plain(trace._metadata(row))
                category = {"cat": args.pop("cat")} if isinstance(args.get("cat"), str) else {}
                times = {"ts": start / 1000, "dur": (end - start) / 1000}
                yield {
                    "ph": "X",
                    "name": trace._text(row),
                    **category,
                    **place,
                    **times,
                    "args": args,
                }


def export(traces: list[Trace], path: Path) -> None:
    """Write every event, gzipped if the name ends in `.gz`."""
    losses = [loss for trace in traces for loss in trace._raw.losses]
    origin_ns = min(trace.origin_ns for trace in traces)
    header = {"baseTimeNanoseconds": origin_ns, "losses": losses}
    with contextlib.ExitStack() as stack:
        file: Any = stack.enter_context(replacing(path))
        if path.suffix == ".gz":
            file = stack.enter_context(gzip.GzipFile("", "wb", 3, file))
        file.write(f'{{"{EXPORT_KEY}":{EXPORT_VERSION},"traceEvents":['.encode())
        lines, separator = map(_encode, _events(traces)), "\n"
        while chunk := ",\n".join(itertools.islice(lines, 10_000)):
            file.write((separator + chunk).encode())
            separator = ",\n"
        file.write(f"\n],{_encode(header)[1:]}\n".encode())
