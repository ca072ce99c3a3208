"""JAX's profiler and tracing state, with every private JAX name that the package uses."""

import inspect
import logging
import re
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

import jax
from jax._src import api, core, xla_bridge
from jax._src.array import ArrayImpl
from jax._src.interpreters.partial_eval import DynamicJaxprTrace, diff_tracing_cache_keys
from jax._src.lib import _profiler

from . import _labels
from ._marks import marking

recording = jax.profiler.TraceAnnotation.is_enabled
_current_trace = core.trace_state_strong_ref
PROBES = _current_trace, core.eval_trace, recording

# On a CPU, a read leaves the same events as a plain wait. np.asarray cannot be wrapped, so the
# plain waits are.
_MARKED = (
    (ArrayImpl, "item", _labels.READ + ".item()"),
    (ArrayImpl, "block_until_ready", _labels.BLOCK),
    (vars(api)["xc"], "batched_block_until_ready", _labels.BLOCK),
)
_EXPLAIN = "jax_explain_cache_misses"
_STATIC = "a static argument went from {} to {}"
_UNEXPLAINED = "explanation unavailable"
_LOGGERS = ("interpreters.partial_eval", "compiler", "compilation_cache")
_ONLY_WHEN_EXPLAINING = re.compile(r"CACHE MISS|persistent (compilation )?cache|Not writing", re.I)


def span(name: str, suffix: str) -> AbstractContextManager[object]:
    return jax.profiler.TraceAnnotation(name + suffix)


def scope(name: str) -> AbstractContextManager[object] | None:
    return None if _current_trace.value is core.eval_trace else jax.named_scope(name)


def staging() -> bool:
    # Outside jit, grad and vmap are traces too, but they run each op as they meet it.
    trace: Any = _current_trace.value
    while trace is not None and not isinstance(trace, DynamicJaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def wait(value: object) -> None:
    jax.block_until_ready([x for x in jax.tree.leaves(value) if isinstance(x, jax.Array)])


def drain() -> None:
    """Wait for the work already dispatched, as far as the program still holds its results."""
    for array in jax.live_arrays() if xla_bridge.backends_are_initialized() else ():
        # It may be donated meanwhile. If its computation fails, whoever reads it is told.
        with suppress(RuntimeError):
            if not array.is_ready():
                array.block_until_ready()


def _closest_miss(logged: str) -> str:
    """Return how the call being explained differs from the earlier one that is most like it.

    JAX's own choice is the least like it: once a function has had two static values, it blames
    them for every new shape. The caller that logs has the cache keys.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "explain":
        frame = frame.f_back
    scope = frame.f_locals if frame else {}
    try:
        misses = []
        for key in scope["keys"]:
            # It checks the context, the structure and then the types, and says how far it got.
            reached, count, detail = diff_tracing_cache_keys(scope["key"], key)
            if _UNEXPLAINED in detail and (changes := _changes(key[1][0], scope["in_avals"])):
                count, detail = len(changes), _STATIC.format(*changes[0])
            misses.append((-reached, count, "metadata" not in detail, detail))
        return min(misses)[-1]
    except (AttributeError, LookupError, TypeError, ValueError):
        return logged


def _changes(*calls: Any) -> list[tuple[str, str]]:
    """JAX 0.12 no longer compares static arguments."""
    old, new = (
        map(repr, [*args, *kwargs.values()]) for args, kwargs in (c.unflatten() for c in calls)
    )
    return [(a, b) for a, b in zip(old, new, strict=False) if a != b]


def _reason(explanation: str) -> tuple[str, str] | None:
    """Turn JAX's account of a cache miss into the function's name and a clause, if any."""
    if unseen := re.search(r"never seen function:\s+(\S+)", explanation):
        return unseen[1], _labels.DEFINED_ANEW if "same line" in explanation else ""
    found = re.search(r"^  for (\S+).*closest previous key:\s*(.*)", explanation, re.S | re.M)
    if not found:
        return None
    name, detail = found[1], _closest_miss(found[2])
    if types := re.findall(r"\* at (.*?), now (.*) and before (.*)", detail):
        if detail.startswith("different input types"):
            return name, " and ".join(
                f"argument `{where}` went from {old} to {new}" for where, new, old in types[:3]
            )
        _, new, old = types[0]
        old = old.partition(", so ")[0]
        if "metadata" in new:
            old, new = (
                re.sub(r"^Static\(val=(.*)\)$", r"\1", side.partition("metadata ")[2])
                for side in (old, new)
            )
            return name, _STATIC.format(old, new)
        return name, f"the structure of its arguments went from {old} to {new}"
    if _UNEXPLAINED in detail:
        return None  # the finding then gives what the compiled programs say
    return name, " ".join(detail.split())


class _Recorder(logging.Filter):
    """A profiler session, and a log filter that moves JAX's cache-miss reports into its trace."""

    def __init__(self, python_tracer: bool) -> None:
        super().__init__()
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = int(python_tracer)
        options.raise_error_on_start_failure = True
        self._explained = getattr(jax.config, _EXPLAIN)
        with ExitStack() as changes:
            for name in _LOGGERS:
                logger = logging.getLogger(f"jax._src.{name}")
                logger.addFilter(self)
                changes.callback(logger.removeFilter, self)
            jax.config.update(_EXPLAIN, True)
            changes.callback(jax.config.update, _EXPLAIN, self._explained)
            for owner, name, label in _MARKED:
                changes.enter_context(marking(owner, name, label, span))
            # jax.profiler.stop_trace would write a folder, and spend longer on a JSON copy.
            self._session = _profiler.ProfilerSession(options)
            self._changes = changes.pop_all()
        with span(_labels.BLOCK, ""):
            pass

    def filter(self, record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if reason := _reason(message):
            with span(_labels.RECOMPILE, _labels.suffix({"function": reason[0], "why": reason[1]})):
                pass
        return bool(self._explained) or not _ONLY_WHEN_EXPLAINING.search(message)

    def stop(self) -> bytes:
        self._changes.close()
        space: bytes = self._session.stop()
        return space


start = _Recorder
