"""Say why a training step is slow, in JAX, TensorFlow and torch.

- Mark a program's parts with `TraceContext`, `StepTraceContext` and `trace_function`.
- Record it with `record`, or from outside with `start_server` and `capture`. The modules
  `huggingface`, `lightning` and `keras` each have a callback that records some steps of a trainer.
- Analyse the trace with `summarize` and `diff`, or read its events with `load`. These also take the
  traces that the frameworks write themselves, and need no framework.

The command `trainrig-profile` does the same from a shell, and can profile a script with no edit.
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

__version__ = "0.2.0"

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
