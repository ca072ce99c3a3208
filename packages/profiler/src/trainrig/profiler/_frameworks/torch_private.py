"""torch's profiler, with every private torch name that recording and annotating use."""

import contextlib
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .. import _labels
from . import lookup
from .adapter import Adapter, IdleChecks, Recorder

# torch sets this variable while any of its profilers is on.
_SWITCH_MODULE = "torch.autograd.profiler"
_SWITCH = "_is_profiler_enabled"

_CAUSES = "finding the cause of a recompile"
_METRICS = ("recompile_reason", "start_time_us", "end_time_us", "co_name")


class TorchAdapter(Adapter):
    """torch's profiler, Kineto, writes JSON, which `stop` rewrites as an XSpace."""

    def prepare_annotations(self) -> IdleChecks:
        tool = "annotations"
        self._find_annotation(tool)
        self._fast_annotation = lookup.find("torch._C._profiler:_RecordFunctionFast", tool)
        compiling = lookup.find("torch.compiler:is_dynamo_compiling", tool)
        return IdleChecks(variables=self._variables, switch=_SWITCH, compiling=compiling)

    def prepare_recording(self) -> None:
        tool = "recording"
        self._find_annotation(tool)
        self._config = lookup.find("torch._C._profiler:_ExperimentalConfig", tool)

    def _find_annotation(self, tool: str) -> None:
        self._annotation = lookup.find("torch.profiler:record_function", tool)
        lookup.find(f"{_SWITCH_MODULE}:{_SWITCH}", tool)
        self._variables = vars(sys.modules[_SWITCH_MODULE])

    def recording(self) -> bool:
        return bool(self._variables[_SWITCH])

    @contextlib.contextmanager
    def span(self, name: str, suffix: str = "") -> Iterator[None]:
        # torch 2.13 exports a name that is not ASCII as "unknown".
        with self._annotation(_labels.ascii_only(name)):
            if suffix:
                # In a child, the metadata leaves the name as torch's own tables should show it.
                with self._fast_annotation(_labels.METADATA + _labels.ascii_only(suffix)):
                    pass
            yield

    def wait(self, value: object) -> None:
        import torch

        try:
            tree_leaves = lookup.find("torch.utils._pytree:tree_leaves", "wait()")
        except RuntimeError as problem:
            lookup.warn(problem)
            return
        devices = {leaf.device for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)}
        for device in devices:
            if device.type not in ("cpu", "meta"):  # on these, a call returns when it is done
                torch.accelerator.synchronize(device)

    def start(self, *, python_tracer: bool) -> Recorder:
        import torch

        started_ns = time.time_ns()
        # By default it sees only the thread that starts it, which in a capture is the server's.
        config = self._config(profile_all_threads=True)
        profile = torch.profiler.profile(with_stack=python_tracer, experimental_config=config)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Profiler clears events at the end of each cycle")
            profile.start()
        return _Recorder(profile, started_ns)


class _Recorder(NamedTuple):
    profile: Any
    started_ns: int

    def stop(self) -> bytes:
        from .._formats.from_kineto import from_kineto  # annotating must not load NumPy

        self.profile.stop()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trace.json")
            self.profile.export_chrome_trace(str(path))
            return from_kineto(path.read_bytes(), _recompiles(self.started_ns))


def _recompiles(since_ns: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield a Unix time within each of Dynamo's recent recompilations, with a note of its cause."""
    for entry in _compilation_metrics():
        started_us = entry.start_time_us or 0
        if entry.recompile_reason and started_us * 1000 >= since_ns:
            middle_ns = (entry.start_time_us + entry.end_time_us) * 1000 // 2
            why = f"a guard failed: {_failed_guard(entry.recompile_reason)}"
            yield middle_ns, {"function": entry.co_name, "why": why}


def _compilation_metrics() -> list[Any]:
    """Return Dynamo's record of each recent compilation."""
    if "torch._dynamo" not in sys.modules:  # nothing was compiled, and importing it is slow
        return []
    try:
        for field in _METRICS:
            lookup.find(f"torch._dynamo.utils:CompilationMetrics.{field}", _CAUSES)
        get_metrics = lookup.find("torch._dynamo.utils:get_compilation_metrics", _CAUSES)
    except RuntimeError as problem:
        lookup.warn(problem)
        return []
    return list(get_metrics())


def _failed_guard(reason: str) -> str:
    """Return the guard in Dynamo's reason for recompiling.

    >>> _failed_guard("0/0: scale == 1  # return x * scale")
    'scale == 1'
    """
    first_line = reason.splitlines()[0]
    without_comment = first_line.split("  #")[0]
    return without_comment.split(": ", 1)[-1].strip()
