"""torch's profiler, with every private torch name that recording and annotating use."""

import contextlib
import gc
import os
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import _labels
from . import lookup, patching, torch_modules
from .adapter import Adapter, IdleChecks, Options

# torch sets this variable while any of its profilers is on.
_SWITCH_MODULE = "torch.autograd.profiler"
_SWITCH = "_is_profiler_enabled"

# Each of torch's own profilers makes one of these, and prepares it before any steps of warm-up.
_PROFILE = "torch.autograd.profiler:profile"
_PREPARE = f"{_PROFILE}._prepare_trace"

COMPILED_MODULES = "torch._dynamo.eval_frame"  # where the class of compiled modules is
COMPILED_MODULE_CALL = f"{COMPILED_MODULES}:OptimizedModule.__call__"

_CAUSES = "finding the cause of a recompile"
_MODULES = "naming torch's modules"
_METRICS = ("recompile_reason", "start_time_us", "end_time_us", "co_name")


class TorchAdapter(Adapter):
    """torch's profiler, Kineto, writes JSON, which `stop` rewrites as an XSpace."""

    one_thread = True

    def __init__(self) -> None:
        self._recorder: TorchRecorder | None = None
        if hasattr(os, "register_at_fork"):  # Windows cannot fork
            os.register_at_fork(after_in_child=self._forget_in_child)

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
        self._draw_arrows = lookup.find("torch._C._profiler:_set_fwd_bwd_enabled_val", tool)
        self._enable_spans = lookup.find("torch._C._autograd:_enable_record_function", tool)
        lookup.find(_PREPARE, tool)

    def _find_annotation(self, tool: str) -> None:
        self._annotation = lookup.find("torch.profiler:record_function", tool)
        lookup.find(f"{_SWITCH_MODULE}:{_SWITCH}", tool)
        self._variables = vars(sys.modules[_SWITCH_MODULE])

    def recording(self) -> bool:
        return bool(self._variables[_SWITCH])

    def span(self, name: str, suffix: str = "") -> contextlib.AbstractContextManager[object]:
        recorder = self._recorder
        if recorder is not None and recorder.thread != threading.get_ident():
            return recorder.span_on_another_thread(name, suffix)
        return self._own_span(name, suffix)

    @contextlib.contextmanager
    def _own_span(self, name: str, suffix: str) -> Iterator[None]:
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

    def rank(self) -> int | None:
        from torch import distributed

        in_job = distributed.is_available() and distributed.is_initialized()
        return distributed.get_rank() if in_job and distributed.get_world_size() > 1 else None

    def start(self, options: Options, notes: list[str]) -> "TorchRecorder":
        import torch

        _refuse_during_a_warm_up()
        # With `profile_all_threads`, torch frees what other threads are still writing to as it
        # stops, and the process dies.
        profile = torch.profiler.profile(
            with_stack=options.python_tracer,
            record_shapes=options.shapes,
            profile_memory=options.memory,
            experimental_config=self._config(trace_only=not options.python_tracer),
        )
        recorder = TorchRecorder(profile)
        with contextlib.ExitStack() as undo:
            undo.enter_context(_ending_open_spans(recorder.before_stop))
            # Arrows from each op to its backward pass add to torch's work as it stops, and an
            # XSpace has no place for them. They are on by default.
            self._draw_arrows(False)  # noqa: FBT003
            undo.callback(self._draw_arrows, True)  # noqa: FBT003
            if options.modules:
                self._mark_modules(undo, notes)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*Profiler clears events at the end of each")
                profile.start()
            self._recorder = recorder
            undo.callback(setattr, self, "_recorder", None)
            undo.enter_context(_giving_way(recorder, notes))
            recorder.after_stop = undo.pop_all()
        return recorder

    def _mark_modules(self, undo: contextlib.ExitStack, notes: list[str]) -> None:
        if has_compiled():
            notes.append(
                f"{_labels.LACKS}the names of torch's modules, since marking them would make "
                "torch.compile compile again"
            )
            return
        try:
            span = lookup.find("torch._C._profiler:_RecordFunctionFast", _MODULES)
            undo.enter_context(around_modules(torch_modules.Spans(span).around, _MODULES))
        except RuntimeError as problem:
            lookup.warn(problem)

    def _forget_in_child(self) -> None:
        """A forked worker inherits the profiler, and would gather events that nobody collects."""
        if self._recorder is not None:
            self._recorder = None
            self._variables[_SWITCH] = False
            self._enable_spans(False)  # noqa: FBT003


class TorchRecorder:
    """torch's profiler on one thread, and the annotations of the others, which it cannot see."""

    def __init__(self, profile: Any) -> None:
        self.thread = threading.get_ident()
        self.before_stop = contextlib.ExitStack()
        self.after_stop = contextlib.ExitStack()
        self._profile = profile
        self._started_ns = time.time_ns()
        self.running = True
        self._json: bytes | None = None
        self._other_threads: list[tuple[int, str, str, str, int, int]] = []

    @contextlib.contextmanager
    def span_on_another_thread(self, name: str, suffix: str) -> Iterator[None]:
        """Time an annotation by the clock that torch's own events are converted to."""
        start_ns = time.time_ns()
        try:
            yield
        finally:
            thread = threading.get_native_id(), threading.current_thread().name
            self._other_threads.append((*thread, name, suffix, start_ns, time.time_ns()))

    def halt(self) -> None:
        """Stop the profiler, on the thread that started it. Any thread can then call `stop`."""
        if self.running:
            self.running = False
            with self.after_stop:
                self.before_stop.close()
                self._profile.stop()

    def export(self) -> bytes:
        """Stop the profiler, and return Kineto's JSON."""
        self.halt()
        if self._json is None:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "trace.json")
                self._profile.export_chrome_trace(str(path))
                self._json = path.read_bytes()
        return self._json

    def stop(self) -> bytes:
        """Return what was recorded, as a serialised XSpace."""
        from .._formats.from_kineto import Extra, from_kineto  # annotating must not load NumPy

        data, extras = self.export(), []
        for middle_ns, metadata in _recompiles(self._started_ns):
            extras.append(Extra(0, _labels.DYNAMO_LINE, _labels.RECOMPILE, metadata, middle_ns, 0))
        for thread_id, thread, name, suffix, start_ns, end_ns in self._other_threads.copy():
            metadata = _labels.parse_suffix(suffix) if suffix else {}
            line = f"thread {thread_id} ({thread})"
            extras.append(Extra(thread_id, line, name, metadata, start_ns, end_ns - start_ns))
        return from_kineto(data, extras)


def _refuse_during_a_warm_up() -> None:
    """A scheduled profiler that is warming up sets no switch, and ours would cancel it.

    torch keeps no list of them, but every instance refers to its class.
    """
    kind = lookup.find(_PROFILE, "recording")
    for other in gc.get_referrers(kind):
        state = vars(other) if type(other) is kind else {}
        if state.get("entered") and not state["profiling_start_time_ns"]:
            raise RuntimeError(
                "torch's profiler is already running, in the warm-up of its schedule; stop it first"
            )


def _giving_way(
    recorder: TorchRecorder, notes: list[str]
) -> contextlib.AbstractContextManager[None]:
    """End a recording before the program starts a torch profiler of its own.

    torch would let the second cancel the first, whose export then kills the process.
    """

    def wrap(prepare: patching.Function) -> patching.Function:
        def wrapper(profile: Any) -> None:
            if recorder.running:
                if recorder.thread != threading.get_ident():
                    raise RuntimeError(
                        "trainrig.profiler is recording torch on another thread, and torch can "
                        "run only one profiler at a time; start this one after that recording"
                    )
                recorder.export()
                notes.append(_labels.GAVE_WAY)
            prepare(profile)

        return wrapper

    return patching.wrapped(_PREPARE, "recording", wrap)


@contextlib.contextmanager
def _ending_open_spans(before_stop: contextlib.ExitStack) -> Iterator[None]:
    """Have each `record_function` that this thread leaves open end when `before_stop` closes.

    An open span points into its profiler's buffers. If it ended under a later profiler, as a span
    around a whole epoch would, torch would write to freed memory. Ending one twice is harmless.
    """
    thread = threading.get_ident()
    still_open: dict[int, Any] = {}

    def note_entry(enter: patching.Function) -> patching.Function:
        def wrapper(span: Any) -> Any:
            if threading.get_ident() == thread:
                still_open[id(span)] = span
            return enter(span)

        return wrapper

    def note_exit(exit_: patching.Function) -> patching.Function:
        def wrapper(span: Any, *error: object) -> Any:
            still_open.pop(id(span), None)
            return exit_(span, *error)

        return wrapper

    def end_all() -> None:
        for span in reversed(list(still_open.values())):
            span.__exit__(None, None, None)

    before_stop.callback(end_all)
    with (
        patching.wrapped("torch.profiler:record_function.__enter__", "recording", note_entry),
        patching.wrapped("torch.profiler:record_function.__exit__", "recording", note_exit),
    ):
        yield


def has_compiled() -> bool:
    """Whether torch.compile has compiled anything in this process."""
    return bool(_compilation_metrics())


def in_backward() -> bool:
    """Whether autograd called this code. It puts back the thread's profiler when that returns."""
    return bool(lookup.find("torch._C:_current_graph_task_id", "finding steps")() != -1)


def not_compiled(function: patching.Function) -> patching.Function:
    """Return a function that torch.compile calls as it is, without importing the compiler yet."""

    def plain(*args: Any) -> Any:  # torch sets an attribute on it, which a method would refuse
        return function(*args)

    wrapper: patching.Function = lookup.find("torch:_disable_dynamo", "finding steps")(plain)
    return wrapper


@contextlib.contextmanager
def around_modules(around: patching.Function, tool: str) -> Iterator[None]:
    """Turn each call of a module into `around(call, module, *args, **kwargs)`.

    Global hooks would do, but they make torch warn in every call of a compiled module.
    """
    compiling = lookup.find("torch.compiler:is_compiling", tool)
    over = False

    def wrap(call: patching.Function) -> patching.Function:
        def wrapper(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if compiling() or over:
                return call(module, *args, **kwargs)
            return around(call, module, *args, **kwargs)

        return wrapper

    with patching.wrapped("torch.nn:Module._call_impl", tool, wrap):
        try:
            yield
        finally:
            over = True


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
