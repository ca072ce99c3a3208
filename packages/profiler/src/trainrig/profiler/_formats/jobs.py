"""Tell the ranks of one job from the traces of separate runs."""

from .trace import Trace, table_of


class Job:
    """Traces that ran at the same time, no two of which claim the same rank."""

    def __init__(self, first: Trace) -> None:
        self.traces = [first]
        self._start_ns, self._end_ns = _extent_ns(first)
        self._ranks = {table_of(first).columns.rank}
        self._world_size = table_of(first).columns.world_size

    def admit(self, trace: Trace) -> bool:
        """Add a trace if it can be another rank of this job, and return whether it was."""
        columns = table_of(trace).columns
        start_ns, end_ns = _extent_ns(trace)
        if start_ns > self._end_ns or end_ns < self._start_ns:
            return False
        if columns.rank is not None and columns.rank in self._ranks:
            return False
        if len({columns.world_size, self._world_size} - {None}) > 1:
            return False
        self.traces.append(trace)
        self._ranks.add(columns.rank)
        self._start_ns, self._end_ns = min(self._start_ns, start_ns), max(self._end_ns, end_ns)
        return True


def _extent_ns(trace: Trace) -> tuple[int, int]:
    """A rank may be idle for most of a capture, so the profiler's own times count too."""
    table = table_of(trace)
    offsets_us = (table.start.min(), table.end.max()) if len(table) else (0,)
    times = [*table.columns.profiled_ns, *(trace.origin_ns + int(us * 1000) for us in offsets_us)]
    return min(times), max(times)


def split_into_jobs(traces: list[Trace]) -> list[list[int]]:
    """Group traces by job, and return their indices. The jobs are in order of start."""
    members: dict[Job, list[int]] = {}
    for index in sorted(range(len(traces)), key=lambda index: traces[index].origin_ns):
        job = next((job for job in reversed(members) if job.admit(traces[index])), None)
        members.setdefault(job or Job(traces[index]), []).append(index)
    return list(map(sorted, members.values()))
