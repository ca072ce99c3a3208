"""XLA tracing that says why a step is slow."""

import importlib
from typing import TYPE_CHECKING

from ._annotate import StepTraceContext, TraceContext, trace_function, wait
from ._files import TraceError

if TYPE_CHECKING:
    from ._diff import Diff, diff
    from ._finding import Finding
    from ._load import load
    from ._record import Recording, record
    from ._server import Server, start_server
    from ._summary import Summary, summarize
    from ._trace import Event, Trace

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
    "diff",
    "load",
    "record",
    "start_server",
    "summarize",
    "trace_function",
    "wait",
]

# These need NumPy, protobuf or grpcio, which a program that only annotates should not load.
_LAZY = {
    "Diff": "_diff",
    "Event": "_trace",
    "Finding": "_finding",
    "Recording": "_record",
    "Server": "_server",
    "Summary": "_summary",
    "Trace": "_trace",
    "diff": "_diff",
    "load": "_load",
    "record": "_record",
    "start_server": "_server",
    "summarize": "_summary",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)

    def __dir__():
        return __all__
