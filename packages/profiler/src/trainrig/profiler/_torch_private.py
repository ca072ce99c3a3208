"""torch's profiler, with every private torch name that the package uses."""

import contextlib
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch._C._profiler import _ExperimentalConfig, _RecordFunctionFast
from torch.autograd import profiler as _autograd_profiler
from torch.utils._pytree import tree_leaves

from . import _labels

PROBES = torch.compiler.is_dynamo_compiling, _autograd_profiler


def recording() -> bool:
    return _autograd_profiler._is_profiler_enabled


@contextlib.contextmanager
def span(name: str, suffix: str) -> Iterator[None]:
    # torch 2.13 exports a name that is not ASCII as "unknown".
    with torch.profiler.record_function(_labels.ascii_only(name)):
        if suffix:
            # In a child, the metadata leaves the name as torch's own tables should show it.
            with _RecordFunctionFast(_labels.METADATA + _labels.ascii_only(suffix)):
                pass
        yield


def scope(name: str) -> AbstractContextManager[object] | None:
    return None


def staging() -> bool:
    return False


def wait(value: object) -> None:
    for device in {leaf.device for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)}:
        if device.type not in ("cpu", "meta"):
            torch.accelerator.synchronize(device)


def _recompiles(since_ns: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield a time within each of Dynamo's recent recompilations, with the guard that failed."""
    utils = sys.modules.get("torch._dynamo.utils")
    for entry in utils.get_compilation_metrics() if utils else ():
        if entry.recompile_reason and (entry.start_time_us or 0) * 1000 >= since_ns:
            guard = entry.recompile_reason.splitlines()[0].split("  #")[0].split(": ", 1)[-1]
            middle_ns = (entry.start_time_us + entry.end_time_us) * 500
            yield middle_ns, {"function": entry.co_name, "why": f"a guard failed: {guard.strip()}"}


class _Recorder:
    def __init__(self, python_tracer: bool) -> None:
        self._started_ns = time.time_ns()
        self._profile = torch.profiler.profile(
            with_stack=python_tracer,
            experimental_config=_ExperimentalConfig(profile_all_threads=True),
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Profiler clears events at the end of each cycle")
            self._profile.start()

    def stop(self) -> bytes:
        from . import _convert  # NumPy and protobuf are not needed until now

        self._profile.stop()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trace.json")
            self._profile.export_chrome_trace(str(path))
            return _convert.from_kineto(path.read_bytes(), _recompiles(self._started_ns))


start = _Recorder
