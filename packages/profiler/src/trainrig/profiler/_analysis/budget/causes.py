"""Give every microsecond of a device's steps to exactly one cause."""

import dataclasses
from functools import cached_property

import numpy as np

from ..._model.columns import Array
from ..._model.intervals import Intervals
from ..._model.table import Kind
from ..host import LONG_GAP_US, Host

CAUSES = (
    *("compute", "communication", "waiting_for_ranks", "copies"),
    *("input", "launch", "host_sync", "compile", "other_host"),
)

# A device with less than this share of the busiest one's compute only assists, and is no rank.
_LEAST_SHARE_OF_WORK = 0.1


@dataclasses.dataclass
class Rank:
    """One device's time by what it does. With no device in the trace, the host stands for it.

    `compute`, `communication` and `copies` may overlap. `waiting` is the part of `communication`
    before the last rank has joined, and `unhindered` is where the transfers would lie if no rank
    were late. `waiting.find_waits` fills in those two.
    """

    trace: str
    device: str
    host: Host
    ops: Array
    busy: Intervals
    compute: Intervals
    communication: Intervals
    copies: Intervals
    waiting: Intervals = dataclasses.field(default_factory=Intervals.empty)
    unhindered: Intervals = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.unhindered = self.communication

    @cached_property
    def gaps(self) -> Intervals:
        """The idle stretches between ops, and from the first step's start and to the last's end."""
        steps = self.host.steps
        start, end = (
            np.append(steps.start[0], self.busy.end),
            np.append(self.busy.start, steps.until[-1]),
        )
        return Intervals(start, end).select(start < end)

    @cached_property
    def _gap_of_sync(self) -> Array:
        """For each stretch of `host.syncing`, the gap in which it ends, or -1."""
        return self.gaps.holding(self.host.syncing.end)

    @cached_property
    def drained(self) -> Array:
        """For each gap, whether a sync ends in it: the host waited until the device had run dry."""
        drained = np.zeros(len(self.gaps.start), bool)
        drained[self._gap_of_sync[self._gap_of_sync >= 0]] = True
        return drained

    @cached_property
    def waking(self) -> Intervals:
        """The end of each such sync, from the moment when the device had run dry."""
        syncs = self.host.syncing.select(self._gap_of_sync >= 0)
        ran_dry = self.gaps.start[self._gap_of_sync[self._gap_of_sync >= 0]]
        return Intervals(np.maximum(syncs.start, ran_dry), syncs.end)

    @cached_property
    def parts(self) -> dict[str, Intervals]:
        """Each cause's time. No two overlap, and together they cover the steps."""
        exposed = self.communication - self.compute
        copies = self.copies - self.compute - self.communication
        parts = self._idle_parts()
        # This also takes in a loop's own time between the ops inside it.
        parts["compute"] = self.busy - exposed - copies
        parts["communication"] = exposed - self.waiting
        parts["waiting_for_ranks"] |= exposed & self.waiting
        parts["copies"] |= copies
        return parts

    def _idle_parts(self) -> dict[str, Intervals]:
        """Idle time goes to what the host is doing. Of several things, the first here holds."""
        host, gaps = self.host, self.gaps
        short = gaps.lengths < LONG_GAP_US
        long_gaps = gaps.select(~short)
        # Where work is queued, the launches after a sync would have been hidden without it.
        refilling = Intervals.empty()
        if host.queued:
            dispatching = gaps.select(self.drained) & host.dispatching
            refilling = gaps.select(self.drained & short) | dispatching
        others_busy = host.table.busy if len(host.table.devices) > 1 else Intervals.empty()
        # The host already waits for work that the runtime has yet to start.
        starting = (long_gaps & host.syncing) - others_busy
        claims = {
            "compile": gaps & host.compiling,
            "input": gaps & host.loading,
            "copies": long_gaps & host.copying,
            "host_sync": self.waking | refilling,
            "launch": gaps.select(short) | (long_gaps & host.dispatching) | starting,
            "waiting_for_ranks": long_gaps & others_busy,
            "other_host": long_gaps,
        }
        parts: dict[str, Intervals] = {}
        for cause, claim in claims.items():
            for earlier in parts.values():
                claim -= earlier
            parts[cause] = claim
        return parts

    @cached_property
    def per_step(self) -> dict[str, Array]:
        """Each cause's time in each step."""
        return {cause: self.host.steps.covered_by(self.parts[cause]) for cause in CAUSES}


def ranks_of(trace: str, host: Host) -> list[Rank]:
    """Return a rank for each of a trace's devices that does a share of the work."""
    table = host.table
    if not table.devices:
        nothing = Intervals.empty()
        return [Rank(trace, "host", host, table.op_rows, nothing, nothing, nothing, nothing)]

    ranks = []
    for device, ops in enumerate(table.ops_by_device()):
        if table.on_cpu and host.loaders.any():
            # A loader's own ops run on the same cores, and are still the loader's time.
            in_loader = table.inside(host.loaders, among=table.is_op())[ops]
            ops = ops[~in_loader] if in_loader.any() else ops
        kinds = table.kind[ops]
        computes = kinds == Kind.COMPUTE
        # `cover` sorts, so the same ops are not covered twice.
        busy = table.busy if ops is table.op_rows else table.cover(ops)
        rank = Rank(
            trace=trace,
            device=table.devices[device],
            host=host,
            ops=ops,
            busy=busy,
            compute=busy if computes.all() else table.cover(ops[computes]),
            communication=table.cover(ops[kinds == Kind.COMMUNICATION]),
            copies=table.cover(ops[kinds == Kind.MEMORY]),
        )
        ranks.append(rank)
    if len(ranks) == 1:
        return ranks
    window = host.steps.window
    work = [window.within(rank.compute.start, rank.compute.end).sum() for rank in ranks]
    least = _LEAST_SHARE_OF_WORK * max(work)
    return [rank for rank, us in zip(ranks, work, strict=True) if us >= least]
