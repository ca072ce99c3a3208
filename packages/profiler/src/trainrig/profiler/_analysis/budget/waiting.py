"""Tell a collective's transfer from its wait for the last rank.

A collective ends at about the same moment on every rank, and the rank that joins last waits for
none. So the shortest of its durations is the transfer, and whatever another rank spends beyond that
is waiting, which comes first. This needs no common clock.
"""

import numpy as np

from ..._model.columns import Array, Codes
from ..._model.intervals import Intervals
from ..._model.table import Kind
from .causes import Rank


def find_waits(ranks: list[Rank]) -> float:
    """Fill in each rank's waits. Return the share of collectives' time that matched no other's."""
    names: Codes[str] = Codes()
    found = [_collectives(rank, names) for rank in ranks]
    durations = np.concatenate(
        [rank.host.table.duration(rows) for rank, (rows, _) in zip(ranks, found, strict=True)]
    )
    if not durations.sum():
        return 0.0
    keys = np.concatenate([keys for _, keys in found])
    _, collective, members = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    collective = collective.ravel()
    transfer = np.full(len(members), np.inf)
    np.minimum.at(transfer, collective, durations)
    waits = durations - transfer[collective]

    ends = np.cumsum([len(rows) for rows, _ in found])
    for rank, (rows, _), waited in zip(ranks, found, np.split(waits, ends[:-1]), strict=True):
        table = rank.host.table
        joined = table.start[rows] + waited
        # Time in which another collective transfers is not lost to waiting.
        transferring = Intervals.union(joined, table.end[rows])
        rank.waiting = Intervals.union(table.start[rows], joined) - transferring
        moved = Intervals.union(table.start[rows], table.end[rows] - waited)
        rank.unhindered = (rank.communication - table.cover(rows)) | moved
    return float(durations[members[collective] == 1].sum() / durations.sum())


def _collectives(rank: Rank, names: Codes[str]) -> tuple[Array, Array]:
    """Return the rows of the collectives in a rank's steps, and keys that all ranks agree on.

    The key is the step's number, the name, how many of that name the step has, and which one it is.
    """
    host, table = rank.host, rank.host.table
    rows = table.by_start(rank.ops[table.kind[rank.ops] == Kind.COMMUNICATION])
    if not len(rows):
        return rows, np.zeros((0, 4), np.int64)
    launches = table.launches(rows)
    by_launch = host.spans.index(table.start[launches])
    step = np.where(launches >= 0, by_launch, host.steps.index(table.start[rows]))
    rows, step = rows[step >= 0], step[step >= 0]

    own_codes, name = np.unique(table.name[rows], return_inverse=True)
    name = np.array([names[table.names[code]] for code in own_codes.tolist()], np.int64)[name]
    pairs = np.column_stack([np.array(host.steps.numbers, np.int64)[step], name])
    _, group, count = np.unique(pairs, axis=0, return_inverse=True, return_counts=True)
    group = group.ravel()
    position = np.empty(len(rows), np.int64)
    position[np.argsort(group, kind="stable")] = np.arange(len(rows))
    position -= (np.cumsum(count) - count)[group]
    return rows, np.column_stack([pairs, count[group], position])
