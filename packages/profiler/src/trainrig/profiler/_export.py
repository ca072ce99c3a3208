"""`export`: write traces for Perfetto."""

import os
from collections.abc import Iterable
from pathlib import Path

from ._files import TraceError, output_path
from ._formats import perfetto
from ._formats.load import Source, load_all
from ._formats.trace import Trace


def export(*traces: Source, output: str | os.PathLike[str] = "perfetto.json.gz") -> Path:
    """Write every span of some traces as JSON for [Perfetto](https://ui.perfetto.dev).

    There is no cap on the number of events. Counters and flow arrows are left out.

    Args:
        *traces: `Trace` objects, trace files or log folders.
        output: The file to write, atomically. It is gzipped if its name ends in `.gz`.

    Returns:
        The path of that file.

    Raises:
        TraceError: If a trace cannot be read, or `output` is one of them.
        OSError: If `output` cannot be written.
        TypeError: If there is no trace.
    """
    if not traces:
        raise TypeError("export() needs at least one trace")
    path = output_path(output)
    perfetto.export(load_for_output(traces, path), path)
    return path


def load_for_output(sources: Iterable[Source], output: Path) -> list[Trace]:
    """Load the traces, and refuse an output that would replace one of them."""
    traces = load_all(sources)
    for trace in traces:
        if output.exists() and Path(trace.path).exists() and output.samefile(trace.path):
            raise TraceError(f"{output} is the trace being read; give the output another name")
    return traces
