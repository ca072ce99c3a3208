"""Work out what a rank would gain without a cause, by running its steps again.

A cause's share of the budget is not its gain. Take away compute, and the loading that it hid shows.
Take away a sync, and the host's work hides behind the device's.

The model is a host that feeds one queue. A *drain* is a moment at which the host has waited for the
queue to empty, so the stretches between drains follow one another and their lengths add up. Within
a stretch, the longest path runs along the host's work up to some launch, and along the device's
work from there. Both kinds of work are sets of intervals, from which a cause can be subtracted.
"""

from typing import NamedTuple

import numpy as np

from ..._model import event_names
from ..._model.columns import Array
from ..._model.intervals import Intervals
from ..._model.table import Kind
from ..host import LONG_GAP_US, Host
from .causes import CAUSES, Rank

# A host that goes on within this long of the queue's emptying had been waiting for that.
_WAKING_US = 100.0
# JAX runs small programs on a CPU within their call. From this share of the work, nothing queues.
_INLINE_SHARE = 0.5
# A loader's workers set the pace if the loop waits for them this often, for this share of its time.
_WAITS_FOR_WORKERS = 3
_WAITING_FOR_WORKERS_SHARE = 0.1
_BEYOND_WORKERS = ("input", "compile", "waiting_for_ranks")


def gains(rank: Rank) -> dict[str, float]:
    """Return the time that all the steps together would save without each cause.

    That of `waiting_for_ranks` is for a rank that no other holds up. The rest come on top of it.
    """
    host = rank.host
    shares = {cause: float(rank.per_step[cause].sum()) for cause in CAUSES}
    if _is_bound_by_workers(rank):  # a faster step would only wait longer for its batch
        return {cause: us * (cause in _BEYOND_WORKERS) for cause, us in shares.items()}
    if _is_asynchronous(rank):
        replayed = _Replay(rank).gains()
        # Work must still be launched. It can only be done so fast that the device never waits.
        replayed["launch"] = min(replayed["launch"], shares["launch"] + shares["host_sync"])
        return replayed
    # One thing follows another, except for collectives on threads of their own.
    shares["compute"] -= float(host.steps.covered_by(rank.unhindered & rank.compute).sum())
    return shares


def _is_asynchronous(rank: Rank) -> bool:
    host = rank.host
    if not (host.queued and host.table.on_cpu):
        return host.queued
    in_calls = rank.busy.within(host.dispatching.start, host.dispatching.end).sum()
    return host.runs_ahead or bool(in_calls < _INLINE_SHARE * rank.busy.total)


def _is_bound_by_workers(rank: Rank) -> bool:
    table = rank.host.table
    rows = table.rows_named(event_names.TORCH_LOADER_WITH_WORKERS)
    waits = np.sort(rank.parts["input"].within(table.start[rows], table.end[rows]))
    waits = waits[waits >= LONG_GAP_US]
    # The longest may be the start of the workers.
    limit = _WAITING_FOR_WORKERS_SHARE * rank.host.steps.period.sum()
    return len(waits) >= _WAITS_FOR_WORKERS and bool(waits[:-1].sum() >= limit)


class _Launches(NamedTuple):
    """The moments at which the host hands work to the queue, in order."""

    at: Array
    begins: Array  # when the device has done all earlier work, and starts on this
    done: Array  # when it has done this too


class _Replay:
    """The critical path through one rank's steps."""

    def __init__(self, rank: Rank) -> None:
        self._rank, self._host = rank, rank.host
        host = rank.host
        self._starved, self._launches = _starved_gaps_and_launches(rank)
        self._own_code = _own_code(host)

        unseen_waits = self._unseen_waits()
        blocked = (host.syncing | unseen_waits) - self._starved
        self._host_work = host.spans.window - blocked
        # The device's own pauses between queued ops count as its work.
        self._recorded_work = host.steps.window - self._starved
        # From here on the rank runs alone. Its waits are the other ranks' work, which changes too.
        self._transfers = rank.unhindered & host.steps.window
        only_communicating = rank.communication - rank.compute - rank.copies
        self._device_work = (self._recorded_work - only_communicating) | self._transfers

        self._unseen_drains = self._starved.start[unseen_waits.holding(self._starved.start) >= 0]
        self._drains = np.union1d(rank.waking.start, self._unseen_drains)

    def _unseen_waits(self) -> Intervals:
        """Return where the host seems to work, but is held up by the device.

        A long call is blocked on a full queue, or runs until its result is there. A long stretch
        with no events is a wait if it ends as the queue empties, or if the trace records no waits.
        """
        host, table, launches = self._host, self._host.table, self._launches
        calls = np.flatnonzero(host.calls)
        long_calls = table.cover(calls[table.duration(calls) >= LONG_GAP_US]) - host.compiling
        annotations = np.flatnonzero(table.of_kind(Kind.ANNOTATION) & host.loop)
        launching = host.dispatching.within(table.start[annotations], table.end[annotations]) > 0
        blank = self._own_code - table.cover(annotations[~launching])
        if table.of_kind(Kind.WAIT, Kind.READ).any():
            emptied = np.append(-np.inf, launches.done)[np.searchsorted(launches.at, blank.end)]
            blank = blank.select(np.abs(blank.end - emptied) < _WAKING_US)
        return (long_calls | blank) - host.loading

    def gains(self) -> dict[str, float]:
        """Return the gain of each cause."""
        rank, host = self._rank, self._host
        on_host, on_device, drains = self._host_work, self._device_work, self._drains
        not_launching = host.compiling | host.loading | host.copying | rank.waking | self._own_code
        stalls = self._own_code | rank.parts["other_host"]
        only_transferring = self._transfers - rank.compute - rank.copies
        without = {
            "compute": (on_host, on_device - (rank.busy - self._transfers - rank.copies)),
            "communication": (on_host, on_device - only_transferring),
            "copies": (
                on_host - host.copying,
                on_device - (rank.parts["copies"] - self._transfers),
            ),
            "input": (on_host - host.loading, on_device),
            "launch": (on_host & not_launching, (rank.busy | self._transfers) & on_device),
            "compile": (on_host - host.compiling, on_device),
            "other_host": (on_host - stalls, on_device),
        }
        # What the model misses, such as a launch's latency, is in both terms and cancels.
        alone = self._length(on_host, on_device, drains)
        gains = dict.fromkeys(without, 0.0)
        for cause, (host_work, device_work) in without.items():
            if host_work is not on_host or device_work is not on_device:
                gains[cause] = alone - self._length(host_work, device_work, drains)
        has_syncs = len(drains) > len(self._unseen_drains)
        gains["host_sync"] = alone - self._length_without_syncs() if has_syncs else 0.0
        for_other_devices = rank.parts["waiting_for_ranks"] & self._starved
        gains["waiting_for_ranks"] = float(host.steps.covered_by(for_other_devices).sum())
        if rank.waiting:
            gains["waiting_for_ranks"] += self._length(on_host, self._recorded_work, drains) - alone
        return gains

    def _length_without_syncs(self) -> float:
        on_host, on_device = self._host_work - self._rank.waking, self._device_work
        length = self._length(on_host, on_device, self._unseen_drains)
        if len(self._unseen_drains):
            return length
        # The first step's host work has nothing to hide behind, but in a longer run it would.
        shorter, longer = sorted((on_host.total, on_device.total))
        return max(longer, length - shorter / len(self._host.steps))

    def _length(self, on_host: Intervals, on_device: Intervals, drains: Array) -> float:
        """Return how long the steps take, given the work on each side."""
        bounds = np.concatenate([[-np.inf], drains, [np.inf]])
        host_clock, device_clock = on_host.until(bounds), on_device.until(bounds)
        lengths = np.maximum(np.diff(host_clock), np.diff(device_clock))

        at, begins, _ = self._launches
        stretch = np.searchsorted(drains, at, "right")
        before = on_host.until(at) - host_clock[stretch]
        after = np.maximum(device_clock[stretch + 1] - on_device.until(begins), 0)
        np.maximum.at(lengths, stretch, before + after)
        return float(lengths.sum())


def _starved_gaps_and_launches(rank: Rank) -> tuple[Intervals, _Launches]:
    """Return the gaps in which the queue is empty, and the launches that fill it."""
    host, table, gaps = rank.host, rank.host.table, rank.gaps
    is_starved = (gaps.lengths >= LONG_GAP_US) | rank.drained
    calls = table.launches(rank.ops)
    if not (calls >= 0).any():
        # With no links, work counts as launched when it starts, if the device had run out.
        # A short gap means that only if it is the first that a call meets.
        first = np.searchsorted(gaps.end, host.dispatching.start, "right")
        meets = np.append(gaps.start, np.inf)[first] < host.dispatching.end
        is_starved[first[meets]] = True
        starved = gaps.select(is_starved)
        done = np.append(starved.start[1:], rank.busy.end[-1:])[: len(starved.end)]
        return starved, _Launches(starved.end, starved.end, done)

    ops, calls = rank.ops[calls >= 0], calls[calls >= 0]
    order = np.argsort(table.start[calls], kind="stable")
    ops, calls = ops[order], calls[order]
    done = np.maximum.accumulate(table.end[ops])
    begins = np.maximum(table.start[ops], np.append(-np.inf, done[:-1]))
    # A gap is the host's doing if the op that ends it had not been launched when it began.
    gap = gaps.holding(table.start[ops])
    calls_after, gap = calls[gap >= 0], gap[gap >= 0]
    is_starved[gap[table.end[calls_after] > gaps.start[gap]]] = True
    # The work is on its way once the call returns, or once it starts, if that is sooner.
    at = np.maximum.accumulate(np.minimum(table.end[calls], table.start[ops]))
    return gaps.select(is_starved), _Launches(at, begins, done)


def _own_code(host: Host) -> Intervals:
    """Return the long stretches in which the loop is in neither a framework nor a loader."""
    busy = host.table.cover(host.framework) | host.loading | host.compiling
    stretches = host.spans.window - busy
    return stretches.select(stretches.lengths >= LONG_GAP_US)
