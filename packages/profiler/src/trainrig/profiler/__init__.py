"""XLA tracing that says why a step is slow.

A program marks its parts with `TraceContext`, `StepTraceContext` and `trace_function`. `record`, or
a capture from `start_server`, runs the frameworks' own profilers. `load` reads what they wrote, and
`summarize` and `diff` say where the time went. The modules `huggingface`, `lightning` and `keras`
each hold a callback that does all this for some steps of a trainer.
"""

import importlib
from typing import TYPE_CHECKING

from . import _old_paths
from ._annotations.api import trace_function, wait
from ._annotations.span import StepTraceContext, TraceContext
from ._files import TraceError

if TYPE_CHECKING:
    from ._analysis.diff import Diff, diff
    from ._analysis.findings.finding import Finding
    from ._analysis.summary import Summary, summarize
    from ._export import export
    from ._formats.load import load
    from ._formats.trace import Event, Trace
    from ._recording.client import capture
    from ._recording.record import Recording, record
    from ._recording.server import Server, start_server

__version__ = "0.1.0"

__all__ = [
    "Diff",
    "Event",
    "Finding",
    "Recording",
    "Server",
    "StepTraceContext",
    "Summary",
    "Trace",
    "TraceContext",
    "TraceError",
    "capture",
    "diff",
    "export",
    "load",
    "record",
    "start_server",
    "summarize",
    "trace_function",
    "wait",
]

# These need NumPy, protobuf or grpcio, which a program that only annotates should not load.
_LAZY = {
    "Diff": "._analysis.diff",
    "Event": "._formats.trace",
    "Finding": "._analysis.findings.finding",
    "Recording": "._recording.record",
    "Server": "._recording.server",
    "Summary": "._analysis.summary",
    "Trace": "._formats.trace",
    "capture": "._recording.client",
    "diff": "._analysis.diff",
    "export": "._export",
    "load": "._formats.load",
    "record": "._recording.record",
    "start_server": "._recording.server",
    "summarize": "._analysis.summary",
}

_old_paths.install()

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
