"""XLA marks some work with one short event where it starts and another where it ends."""

import numpy as np

from ._planes import HOST
from ._raw import Array
from ._trace import Kind, Trace


def join_split_events(trace: Trace) -> None:
    """Make the first event of each pair last as long as the work."""
    _join_awaits(trace)
    if trace._devices == [HOST]:
        _join_pooled_ops(trace)


def _join_awaits(trace: Trace) -> None:
    awaits = trace._rows(r"CommonPjRtBuffer::Await\Z")
    for track in np.unique(trace._track[awaits]).tolist():
        rows = awaits[trace._track[awaits] == track]
        rows = rows[1:] if "_c" in trace._metadata(rows[0]) else rows
        begins, ends = rows[: len(rows) - 1 : 2], rows[1::2]
        trace._end[begins] = trace._end[ends]
        trace._kind[ends] = Kind.RUNTIME


def _join_pooled_ops(trace: Trace) -> None:
    """On the CPU, an op that hands its work to a thread pool returns at once.

    Its mark, "end: name", can come long after that work is done: the thread that finishes it
    first goes on with the rest of the program. So it ends where that thread starts its next op.
    """
    codes = {name: code for code, name in enumerate(trace._names)}
    closes = np.array([codes.get(n[5:], -1) if n[:5] == "end: " else -1 for n in trace._names])
    marks = np.flatnonzero((closes >= 0)[trace._name])
    # An op that finished before it returned has its mark inside it.
    around = trace._parent[marks]
    inside = (around >= 0) & (trace._name[around] == closes[trace._name[marks]])
    if not len(marks := marks[~inside]):
        return
    is_op = trace._device >= 0
    every_op = np.flatnonzero(is_op)
    is_op[around[inside]] = False
    # A loop's time is that of its ops, which would count twice if they ran on other threads.
    ops = np.flatnonzero(is_op & ~trace._of(Kind.CONTROL))
    ended = trace._start[_work_ends(trace, marks, every_op)]

    # Sorted by name and then time, an op is directly followed by its end.
    names = np.append(trace._name[ops], closes[trace._name[marks]])
    is_start = np.arange(len(names)) < len(ops)
    order = np.lexsort((is_start, np.append(trace._start[ops], ended), names))
    pairs = is_start[order[:-1]] & ~is_start[order[1:]] & (np.diff(names[order]) == 0)
    op, end = ops[order[:-1][pairs]], ended[order[1:][pairs] - len(ops)]
    # The last op's mark can be later still, since by then the host has been woken.
    programs = trace._cover(trace._named(r"ThunkExecutor::Execute \(wait for completion"))
    latest = np.append(programs.end, np.inf)[np.searchsorted(programs.end, trace._end[op])]
    trace._end[op] = np.maximum(trace._end[op], np.minimum(end, latest))


def _work_ends(trace: Trace, marks: Array, ops: Array) -> Array:
    """Return the row of the first op in the pool's task that left each mark, or else the mark."""
    tasks = np.append(-1, trace._rows("ThreadpoolListener::StartRegion"))
    task = tasks[np.searchsorted(tasks, marks) - 1]
    first_op = np.append(ops, len(trace))[np.searchsorted(ops, task)]
    known = (task >= 0) & (trace._track[task] == trace._track[marks])
    return np.where(known, np.minimum(first_op, marks), marks)
