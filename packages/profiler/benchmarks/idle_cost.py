"""What an annotation costs while nothing records, with all three frameworks imported."""

import timeit

import jax
import tensorflow  # noqa: F401  (each imported framework adds a check)
import torch

from benchlib import interleave, print_setup, print_table
from trainrig import profiler

CALLS = 20_000


def nothing():
    pass


NAMES = {
    "TraceContext": profiler.TraceContext,
    "TraceAnnotation": jax.profiler.TraceAnnotation,
    "record_function": torch.profiler.record_function,
    "trace_function": profiler.trace_function(nothing),
    "annotate_function": jax.profiler.annotate_function(nothing),
}


def repeated(name):
    statement = f"{name}()" if name in ("trace_function", "annotate_function") else None
    timer = timeit.Timer(statement or f"with {name}('span'): pass", globals={**NAMES})
    return lambda: timer.timeit(CALLS)


print_setup("Idle cost of an annotation", "jax", "tensorflow", "torch")
timings = interleave({name: repeated(name) for name in NAMES}, rounds=31)


def compare(ours, peer, verdict):
    times = (f"{timings[name].median / CALLS * 1e9:.0f} ns" for name in (ours, peer))
    return [ours, peer, *times, verdict(timings[ours], timings[peer])]


rows = [
    compare("TraceContext", "TraceAnnotation", lambda a, b: f"ours/peer {(a / b).at_most(1)}"),
    compare("TraceContext", "record_function", lambda a, b: f"peer/ours {(b / a).at_least(15)}"),
    compare(
        "trace_function", "annotate_function", lambda a, b: f"ours/peer {(a / b).at_most(0.6)}"
    ),
]
print_table(["ours", "peer", "our time", "its time", "ratio and target"], rows)
