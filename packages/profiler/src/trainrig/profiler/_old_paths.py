"""Keep the pickles of release 0.1.0 loading.

A pickle names each class and function by the module that defined it. Those modules have moved, so
each old name gets a stand-in in `sys.modules`, which imports the new module only when asked.
"""

import importlib
import sys
import types

_PACKAGE = "trainrig.profiler"

# For each old module, its names and where they are now, as "module:name".
_MOVED = {
    "_annotate": {
        "StepTraceContext": "_annotations.span:StepTraceContext",
        "TraceContext": "_annotations.span:TraceContext",
        "trace_function": "_annotations.api:trace_function",
        "wait": "_annotations.api:wait",
    },
    "_diff": {"Diff": "_analysis.diff:Diff", "diff": "_analysis.diff:diff"},
    "_finding": {"Finding": "_analysis.findings.finding:Finding"},
    "_load": {"load": "_formats.load:load"},
    "_record": {"Recording": "_recording.record:Recording", "record": "_recording.record:record"},
    "_server": {
        "Server": "_recording.server:Server",
        "start_server": "_recording.server:start_server",
    },
    "_span": {
        # A `Span` was stored as the three slots that `TraceContext` has, and a `_Shared` as a call
        # with its name.
        "Span": "_annotations.span:TraceContext",
        "_Shared": "_annotations.span:TraceContext",
        # cloudpickle stores the code of `trace_function`'s wrappers, which calls these two.
        "active": "_annotations.span:active",
        "dynamo_tracing": "_annotations.span:dynamo_tracing",
    },
    "_summary": {
        "Summary": "_analysis.summary:Summary",
        "summarize": "_analysis.summary:summarize",
    },
    "_trace": {"Event": "_formats.trace:Event", "Trace": "_formats.trace:Trace"},
    # cloudpickle could store a `Trace` of JSON, with these parts. `Trace` keeps only the text.
    "_intervals": {"Intervals": "_model.intervals:Intervals"},
    "_json_stream": {"Stream": "_formats.json_stream:Stream"},
    "_raw": {
        "Attribute": "_model.columns:Attribute",
        "Raw": "_model.columns:Columns",
        "Track": "_model.columns:Track",
    },
}


class _StandIn(types.ModuleType):
    """An old module. It has only the names in the table, so scanning it imports nothing."""

    def __getattr__(self, name: str) -> object:
        moved = _MOVED[self.__name__.rpartition(".")[2]]
        if name not in moved:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, new_name = moved[name].partition(":")
        return getattr(importlib.import_module(f"{_PACKAGE}.{module}"), new_name)


def install() -> None:
    """Put a stand-in for each old module in `sys.modules`."""
    for module in _MOVED:
        path = f"{_PACKAGE}.{module}"
        sys.modules[path] = _StandIn(path)
