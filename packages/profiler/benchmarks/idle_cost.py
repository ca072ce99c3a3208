"""What an annotation costs while nothing records, with all three frameworks imported."""

import timeit

import jax
import tensorflow  # noqa: F401  (each imported framework adds a check)
import torch

from benchlib import interleave, print_setup, print_table
from trainrig import profiler

CALLS = 20_000
ANNOTATIONS = {
    "TraceContext": "with TraceContext('span'): pass",
    "TraceAnnotation": "with TraceAnnotation('span'): pass",
    "record_function": "with record_function('span'): pass",
    "trace_function": "trace_function()",
    "annotate_function": "annotate_function()",
    "TraceContext, metadata": "with TraceContext('span', size=3): pass",
    "TraceAnnotation, metadata": "with TraceAnnotation('span', size=3): pass",
}


def nothing():
    pass


NAMES = {
    "TraceContext": profiler.TraceContext,
    "TraceAnnotation": jax.profiler.TraceAnnotation,
    "record_function": torch.profiler.record_function,
    "trace_function": profiler.trace_function(nothing),
    "annotate_function": jax.profiler.annotate_function(nothing),
}


def repeated(statement):
    timer = timeit.Timer(statement, globals={**NAMES})
    return lambda: timer.timeit(CALLS)


print_setup("Idle cost of an annotation", "jax", "tensorflow", "torch")
timings = interleave({name: repeated(code) for name, code in ANNOTATIONS.items()}, rounds=31)


def row(ours, peer, ratio):
    times = (f"{timings[name].median / CALLS * 1e9:.0f} ns" for name in (ours, peer))
    return [ours, peer, *times, ratio]


def against(ours, peer):
    return row(ours, peer, timings[ours] / timings[peer])


cheaper = timings["record_function"] / timings["TraceContext"]
rows = [
    against("TraceContext", "TraceAnnotation"),
    against("TraceContext, metadata", "TraceAnnotation, metadata"),
    against("trace_function", "annotate_function"),
    row("TraceContext", "record_function", f"{cheaper} cheaper"),
]
print_table(["ours", "peer", "our time", "its time", "ratio"], rows)
