"""Tell a CPU that ran slower for a whole run, which no spread within it shows, from slower code."""

from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from . import _schema
from ._planes import HOST
from ._raw import Array
from ._trace import Kind, Trace

# A core runs at about half speed while its sibling thread is busy. Less is allowed where the
# traces cannot prove that the work was the same.
_MOST_FOR_SAME_WORK = 2.0
_MOST = 1.6

# Each program's instructions, with the number of its ops that run in a step.
_Work = list[tuple[list[tuple[Any, ...]], float]]


class Speed(NamedTuple):
    """What a run's traces say about its CPU. Times are medians."""

    overheads: dict[str, float]  # the time of one call
    ops: dict[str, float]  # the time in a step
    work: _Work  # empty if it is unknown


class Drift(NamedTuple):
    same_work: bool | None
    factor: float = 1.0
    evidence: str = ""
    host_factor: float = 1.0  # for the code between ops, which a busy machine slows the most


def measure(traces: list[Trace], steps: list[int], ops: dict[str, float]) -> Speed:
    if any(trace._devices != [HOST] for trace in traces):
        return Speed({}, {}, [])
    overheads = {
        f"{rank} {name}": time
        for rank, trace in enumerate(traces)
        for name, time in _overheads(trace).items()
    }
    work = list(map(_work, traces, steps))
    return Speed(overheads, ops, [entry for rank in work for entry in rank] if all(work) else [])


def _overheads(trace: Trace) -> dict[str, float]:
    """The framework's own tiny events do the same work in any program."""
    times = trace._end - trace._start
    rows = np.flatnonzero(trace._of(Kind.RUNTIME, Kind.COMPUTE) & (times > 0) & (times < 20))
    rows = rows[np.argsort(trace._name[rows], kind="stable")]
    calls = np.bincount(trace._name)
    return {
        trace._text(group[0]): float(np.median(times[group]))
        for group in np.split(rows, np.flatnonzero(np.diff(trace._name[rows])) + 1)
        if len(group) >= 10 and len(group) > 0.8 * calls[trace._name[group[0]]]
    }


def _work(trace: Trace, steps: int) -> _Work:
    """Only XLA records what it ran in full: every instruction, with its type and shape."""
    rows = np.flatnonzero(trace._device >= 0)
    (module, modules), (number, numbers) = (
        trace._attribute(key, rows) for key in ("hlo_module", "program_id")
    )
    _, first, calls = np.unique(number, return_index=True, return_counts=True)
    work = []
    for index, count in zip(first.tolist(), calls.tolist(), strict=True):
        data = trace._raw.programs.get(f"{modules[module[index]]}({numbers[number[index]]})", b"")
        try:
            computations = _schema.Hlo.FromString(data).module.computations
        except DecodeError:
            return []
        if not computations:
            return []
        ops = [op for computation in computations for op in computation.instructions]
        shapes = sorted((op.opcode, op.shape.element_type, *op.shape.dimensions) for op in ops)
        work.append((shapes, count / steps))
    return sorted(work)


def _same(old: _Work, new: _Work) -> bool | None:
    if not (old and new):
        return None
    if [program for program, _ in old] != [program for program, _ in new]:
        return False
    most = max(max(a / b, b / a) for (_, a), (_, b) in zip(old, new, strict=True))
    # A capture that starts or ends in the middle of a step leaves the count a little off.
    return True if most == 1 else False if most > 1.2 else None


def _ratios(old: dict[str, float], new: dict[str, float]) -> tuple[Array, Array]:
    """Return each shared name's earlier time, and the factor by which that grew."""
    pairs = [(old[name], new[name] / old[name]) for name in old if name in new and old[name]]
    before, ratios = np.array(pairs).reshape(-1, 2).T
    return before, ratios


def compare(old: Speed, new: Speed) -> Drift:
    """Return how much slower the CPU itself ran, and what says so."""
    same = _same(old.work, new.work)
    (before, ratios), (_, fixed) = _ratios(old.ops, new.ops), _ratios(old.overheads, new.overheads)
    overhead = float(np.clip(np.median(fixed), 1, _MOST_FOR_SAME_WORK)) if len(fixed) >= 8 else 1.0
    # Each sizeable op has one vote, so that one which takes most of the step cannot excuse itself.
    if same and len(votes := ratios[before >= before.sum() / 200]) >= 3:
        factor = float(np.clip(np.median(votes), 1, _MOST_FOR_SAME_WORK))
        evidence = "both did the same work, and most of its ops slowed that much"
        return Drift(same, factor, evidence, max(factor, overhead))
    # A change to the program seldom slows both the fixed overheads and most of the ops.
    if not len(before):
        return Drift(same)
    order = np.argsort(ratios)
    typical = ratios[order[np.searchsorted(np.cumsum(before[order]), before.sum() / 2)]]
    factor = float(np.clip(min(overhead, typical), 1, _MOST))
    return Drift(
        same, factor, "the framework's fixed overheads slowed as well as the ops", overhead
    )
