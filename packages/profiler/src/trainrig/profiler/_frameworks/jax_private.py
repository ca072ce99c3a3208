"""JAX's profiler and tracing state, with every private JAX name that the package uses."""

import collections
import logging
import math
import re
import types
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any, NamedTuple

from .. import _labels
from . import jax_cache_misses, lookup, patching
from .adapter import Adapter, IdleChecks, Options, Recorder

_PARTIAL_EVAL = "jax._src.interpreters.partial_eval"

# On a CPU, a read leaves the same events as a plain wait. np.asarray cannot be wrapped, so the
# plain waits are, and a wait with no mark is then known to be a read.
_MARKED = {
    "jax._src.array:ArrayImpl.item": _labels.READ + ".item()",
    "jax._src.array:ArrayImpl.block_until_ready": _labels.BLOCK,
    "jax._src.api:xc.batched_block_until_ready": _labels.BLOCK,
}

_STAGING = "leaving out the spans under grad or vmap inside jit"
_CAUSES = "finding the cause of a recompile"
_EXPLAIN_OPTION = "jax_explain_cache_misses"
# With that option on, these modules log the messages that the pattern matches.
_EXPLAINING_MODULES = (_PARTIAL_EVAL, "jax._src.compiler", "jax._src.compilation_cache")
_ONLY_WHEN_EXPLAINING = re.compile(r"CACHE MISS|persistent (compilation )?cache|Not writing", re.I)


class JaxAdapter(Adapter):
    """JAX has a profiler that any thread can write to, and a current trace for each thread."""

    _bytes_in_use: dict[Any, int]  # by device, at the last sample

    def prepare_annotations(self) -> IdleChecks:
        tool = "annotations"
        self._find_annotation(tool)
        self._named_scope = lookup.find("jax:named_scope", tool)
        self._current_trace = lookup.find("jax._src.core:trace_state_strong_ref", tool)
        self._eager_trace = lookup.find("jax._src.core:eval_trace", tool)
        self._staging_trace = lookup.find(f"{_PARTIAL_EVAL}:DynamicJaxprTrace", tool)
        # Calling the property's getter, bound in advance, is faster than reading the property.
        getter = lookup.find("jax._src.core:trace_state_strong_ref.__class__.value.fget", tool)
        self._check_parent_traces()
        return IdleChecks(
            recording=self._is_enabled,
            current_trace=types.MethodType(getter, self._current_trace),
            eager_trace=self._eager_trace,
        )

    def _check_parent_traces(self) -> None:
        """Warn unless `staging` can get from each transformation's trace to the one around it.

        Some traces have no parent, so `staging` cannot tell by itself that the link has moved. The
        transformations here get no arrays, so they compile nothing and start no back end.
        """
        import jax

        outer = self._current_trace.value
        reached = []

        def look_for_outer() -> None:
            reached.append(any(trace is outer for trace in self._open_traces()))

        try:
            jax.vmap(look_for_outer, axis_size=1)()
            jax.jvp(look_for_outer, (), ())
            jax.vjp(look_for_outer)
        except (AttributeError, TypeError, ValueError) as error:
            lookup.warn(lookup.moved("jax", _STAGING, f"checking its traces raised {error!r}"))
            return
        if not all(reached):
            what = "a transformation's trace no longer has a parent_trace"
            lookup.warn(lookup.moved("jax", _STAGING, what))

    def _open_traces(self) -> Iterator[object]:
        """Yield this thread's current trace, and then those around it."""
        trace = self._current_trace.value
        while trace is not None:
            yield trace
            trace = getattr(trace, "parent_trace", None)

    def prepare_recording(self) -> None:
        tool = "recording"
        self._find_annotation(tool)
        self._options = lookup.find("jax.profiler:ProfileOptions", tool)
        # jax.profiler.stop_trace would write a folder, and spend longer on a JSON copy.
        self._session = lookup.find("jax._src.lib:_profiler.ProfilerSession", tool)
        self._has_back_end = lookup.find("jax._src.xla_bridge:backends_are_initialized", tool)

    def _find_annotation(self, tool: str) -> None:
        self._annotation = lookup.find("jax:profiler.TraceAnnotation", tool)
        self._is_enabled = lookup.find("jax:profiler.TraceAnnotation.is_enabled", tool)

    def recording(self) -> bool:
        return bool(self._is_enabled())

    def span(self, name: str, suffix: str = "") -> AbstractContextManager[object]:
        span: AbstractContextManager[object] = self._annotation(name + suffix)
        return span

    def scope(self, name: str) -> AbstractContextManager[object] | None:
        if self._current_trace.value is self._eager_trace:
            return None
        scope: AbstractContextManager[object] = self._named_scope(name)
        return scope

    def staging(self) -> bool:
        # Outside jit, grad and vmap are traces too, but they run each op as they meet it. Inside
        # it, the trace that stages is somewhere among their parents.
        if self._current_trace.value is self._eager_trace:  # the usual case, kept fast
            return False
        return any(isinstance(trace, self._staging_trace) for trace in self._open_traces())

    def wait(self, value: object) -> None:
        import jax

        arrays = [leaf for leaf in jax.tree.leaves(value) if isinstance(leaf, jax.Array)]
        jax.block_until_ready(arrays)

    def initialize_devices(self) -> None:
        import jax

        jax.devices()

    def drain(self) -> None:
        """JAX runs ahead of its devices, and its profiler sees only what runs while it is on.

        Only work whose result the program still holds can be waited for.
        """
        import jax

        if not self._has_back_end():  # asking for the live arrays would start one
            return
        for array in jax.live_arrays():
            # It may be donated meanwhile. If its computation fails, whoever reads it is told.
            with suppress(RuntimeError):
                if not array.is_ready():
                    array.block_until_ready()

    def rank(self) -> int | None:
        import jax

        return jax.process_index() if self._has_back_end() and jax.process_count() > 1 else None

    def sample_memory(self) -> None:
        """Write the size of each device's live arrays."""
        import jax

        if not self._has_back_end():
            return
        in_use = collections.Counter(dict.fromkeys(self._bytes_in_use, 0))
        for array in jax.live_arrays():
            with suppress(RuntimeError):  # another thread may donate it meanwhile
                shard_bytes = math.prod(array.sharding.shard_shape(array.shape)) * array.itemsize
                in_use.update(dict.fromkeys(array.sharding.addressable_devices, shard_bytes))
        for device, total in in_use.items():
            change = total - self._bytes_in_use.get(device, 0)
            self.mark_memory(total, change, on_cpu=device.platform == "cpu", device_id=device.id)
        self._bytes_in_use = in_use

    def start(self, options: Options, notes: list[str]) -> Recorder:
        settings = self._options()
        settings.python_tracer_level = int(options.python_tracer)
        settings.raise_error_on_start_failure = True
        self._bytes_in_use = {}
        if options.memory:
            notes.append(
                f"{_labels.LACKS}the memory that a JAX program uses while it runs: the figures "
                "are those of the arrays that are live between steps"
            )
        with ExitStack() as undo:
            _note_cache_misses(self, undo)
            waits_are_marked = patching.mark_calls(self, _MARKED, undo)
            recorder = _Recorder(self._session(settings), undo.pop_all())
        if waits_are_marked:
            # This tells the reader so, even if the program never waits.
            self.mark(_labels.BLOCK)
        return recorder


class _Recorder(NamedTuple):
    session: Any
    undo: ExitStack

    def stop(self) -> bytes:
        self.undo.close()
        space: bytes = self.session.stop()
        return space


def _note_cache_misses(adapter: Adapter, undo: ExitStack) -> None:
    """Have JAX explain each miss of jit's cache, into the trace, until `undo` closes."""
    import jax

    try:
        notes = _CacheMissNotes(adapter)
        loggers = [lookup.find(f"{module}:logger", _CAUSES) for module in _EXPLAINING_MODULES]
    except RuntimeError as problem:
        lookup.warn(problem)
        return
    for logger in loggers:
        logger.addFilter(notes)
        undo.callback(logger.removeFilter, notes)
    jax.config.update(_EXPLAIN_OPTION, val=True)
    undo.callback(jax.config.update, _EXPLAIN_OPTION, notes.user_wants_log)


class _Miss(NamedTuple):
    """How a call differs from one earlier call. The smallest is the most similar."""

    distance: int  # minus the number of JAX's checks on which the two calls agree
    differences: int
    is_not_static: bool
    detail: str


class _CacheMissNotes(logging.Filter):
    """A log filter that moves JAX's explanations of cache misses from its log into the trace."""

    def __init__(self, adapter: Adapter) -> None:
        super().__init__()
        self._adapter = adapter
        self._explain = lookup.find_code(
            f"{_PARTIAL_EVAL}:explain", _CAUSES, variables=("keys", "key", "in_avals")
        )
        self._compare_keys = lookup.find(f"{_PARTIAL_EVAL}:diff_tracing_cache_keys", _CAUSES)
        self.user_wants_log = bool(lookup.find(f"jax:config.{_EXPLAIN_OPTION}", _CAUSES))

    def filter(self, record: logging.LogRecord) -> bool:
        """Leave a note if this is an explanation, and return whether to log it."""
        message = record.getMessage()
        variables = lookup.variables_of_caller(self._explain)
        if variables is not None:
            self._note(message, variables)
        elif jax_cache_misses.parse(message):
            self._warn(f"{_PARTIAL_EVAL}.explain no longer writes the explanations")
        return self.user_wants_log or not _ONLY_WHEN_EXPLAINING.search(message)

    def _note(self, message: str, variables: dict[str, Any]) -> None:
        miss = jax_cache_misses.parse(message)
        if miss is None:
            self._warn("its explanation of a cache miss is worded differently")
            return
        why: str | None = miss.why_new
        if why is None:
            try:
                why = jax_cache_misses.clause(self._closest_miss(variables))
            except (AttributeError, LookupError, TypeError, ValueError):
                self._warn("its cache keys have another form")
        # With no note, the finding gives what the compiled programs say.
        if why is not None:
            self._adapter.mark(_labels.RECOMPILE, {"function": miss.function, "why": why})

    def _closest_miss(self, variables: dict[str, Any]) -> str:
        """Return how the call being explained differs from the earlier one that is most like it.

        JAX's own choice is the least like it. Say that `f(x, scale)` has run with the static
        scales 1 and 2, and now gets a new shape with scale 1. JAX blames the change from 2 to 1.
        """
        misses = []
        for earlier in variables["keys"]:
            # It checks the context, the structure and then the types, and says how far it got.
            passed, count, detail = self._compare_keys(variables["key"], earlier)
            if jax_cache_misses.UNEXPLAINED in detail:
                changes = _changed_arguments(earlier, variables["in_avals"])
                if changes:
                    count, detail = len(changes), jax_cache_misses.static_change(*changes[0])
            misses.append(_Miss(-passed, count, "metadata" not in detail, detail))
        return min(misses).detail

    def _warn(self, what: str) -> None:
        lookup.warn(lookup.moved("jax", _CAUSES, what))


def _changed_arguments(earlier_key: Any, arguments: Any) -> list[tuple[str, str]]:
    """Return (old, new) for each argument that differs. JAX 0.12 does not compare static ones."""
    _context, (earlier_arguments, *_), _keywords = earlier_key
    pairs = zip(_shown(earlier_arguments), _shown(arguments), strict=False)
    return [(old, new) for old, new in pairs if old != new]


def _shown(arguments: Any) -> list[str]:
    match arguments.unflatten():
        case (tuple() | list() as args, dict() as kwargs):
            return list(map(repr, [*args, *kwargs.values()]))
        case _:  # a function that JAX traces for itself, such as a loop's body
            return []
