"""XLA marks some work with one short event where it starts and another where it ends.

The op "dot.3" is closed by an event named "end: dot.3", called its *mark* below.
"""

import numpy as np

from . import event_names
from .columns import Array
from .table import EventTable, Kind


def join_split_events(table: EventTable) -> None:
    """Make the first event of each pair last as long as the work."""
    _join_awaits(table)
    if table.on_cpu:
        _join_pooled_ops(table)


def _join_awaits(table: EventTable) -> None:
    """A wait for a buffer leaves two events of the same name, which alternate on each thread."""
    awaits = table.rows_named(event_names.SPLIT_BUFFER_WAIT)
    if not len(awaits):
        return
    for rows in np.split(awaits, np.flatnonzero(np.diff(table.track[awaits])) + 1):
        # Only a second half has a consumer's id, "_c". The trace began during this wait.
        if "_c" in table.metadata(rows[0]):
            rows = rows[1:]
        first_halves, second_halves = rows[: len(rows) - 1 : 2], rows[1::2]
        table.end[first_halves] = table.end[second_halves]
        table.kind[second_halves] = Kind.RUNTIME


def _join_pooled_ops(table: EventTable) -> None:
    """On the CPU, an op that hands its work to a thread pool returns at once.

    Its mark can come long after that work is done, because the thread that finishes it first goes
    on with the rest of the program. Say that a pool's thread finishes "broadcast", runs "sort" for
    90 ms, and only then writes "end: broadcast". Then "broadcast" ends where "sort" starts.
    """
    closed_name = _names_closed_by_marks(table.names)
    marks = np.flatnonzero((closed_name >= 0)[table.name])

    # An op that finished before it returned has its mark inside it, and is right as it is.
    around = table.parent[marks]
    is_inline = (around >= 0) & (table.name[around] == closed_name[table.name[marks]])
    marks = marks[~is_inline]
    if not len(marks):
        return
    unfinished = table.is_op()
    every_op = np.flatnonzero(unfinished)
    unfinished[around[is_inline]] = False
    # A loop's time is that of its ops, which would count twice if they ran on other threads.
    ops = np.flatnonzero(unfinished & ~table.of_kind(Kind.CONTROL))

    work_ends = table.start[_first_op_of_task(table, marks, every_op)]
    ops, ends = _pair_with_ends(table, ops, closed_name[table.name[marks]], work_ends)

    # The last op's mark can be later still, since by then the host has been woken.
    programs = table.cover(table.named(event_names.XLA_PROGRAM_RUNNING))
    program_ends = np.append(programs.end, np.inf)[np.searchsorted(programs.end, table.end[ops])]
    table.end[ops] = np.maximum(table.end[ops], np.minimum(ends, program_ends))


def _names_closed_by_marks(names: list[str]) -> Array:
    """Return for each name the code of the op that it is the mark of, or -1."""
    codes = {name: code for code, name in enumerate(names)}
    closed = np.full(len(names), -1)
    for code, name in enumerate(names):
        if name.startswith(event_names.XLA_END_PREFIX):
            closed[code] = codes.get(name.removeprefix(event_names.XLA_END_PREFIX), -1)
    return closed


def _first_op_of_task(table: EventTable, marks: Array, ops: Array) -> Array:
    """Return the row of the first op in the pool's task that left each mark, or else the mark."""
    tasks = np.append(-1, table.rows_named(event_names.XLA_POOL_TASK))
    task = tasks[np.searchsorted(tasks, marks) - 1]
    first_op = np.append(ops, len(table))[np.searchsorted(ops, task)]
    task_is_known = (task >= 0) & (table.track[task] == table.track[marks])
    return np.where(task_is_known, np.minimum(first_op, marks), marks)


def _pair_with_ends(
    table: EventTable, ops: Array, end_names: Array, end_times: Array
) -> tuple[Array, Array]:
    """Return the ops that have an end of their name, and the time of that end for each."""
    names = np.append(table.name[ops], end_names)
    times = np.append(table.start[ops], end_times)
    is_start = np.arange(len(names)) < len(ops)
    # Sorted by name and then time, an op is directly followed by its end. At a tie the end goes
    # first, since it belongs to the turn before.
    order = np.lexsort((is_start, times, names))
    earlier, later = order[:-1], order[1:]
    is_pair = is_start[earlier] & ~is_start[later] & (np.diff(names[order]) == 0)
    return ops[earlier[is_pair]], times[later[is_pair]]
