"""Which event lies inside which, without a Python loop over the events.

Rows are in the table's order: by track, then by start, with an event before those inside it.
"""

import itertools

import numpy as np

from .columns import Array

# Timestamps are rounded, so a child can seem to outlast its parent by this many microseconds.
_SLACK_US = 0.0021


def parents(track: Array, start: Array, end: Array) -> Array:
    """Return the row of the innermost event around each one on its track, or -1.

    >>> parents(np.zeros(4), np.array([0.0, 1, 2, 6]), np.array([9.0, 5, 3, 7])).tolist()
    [-1, 0, 1, 0]
    """
    parent = np.empty(len(track), np.int32)
    track_changes = np.flatnonzero(track[1:] != track[:-1]) + 1
    for low, high in itertools.pairwise([0, *track_changes.tolist(), len(track)]):
        on_track = _parents_on_track(start[low:high], end[low:high])
        np.add(on_track, low, out=on_track, where=on_track >= 0)
        parent[low:high] = on_track
    return parent


def _parents_on_track(start: Array, end: Array) -> Array:
    """An event's parent is the last event before it that lasts until its end."""
    # To enclose a row, an event must last until `needed`. An instant at its very end is outside.
    needed = end - _SLACK_US
    brief = np.flatnonzero(needed <= start)
    needed[brief] = np.nextafter(start[brief], np.inf)

    # The common case: the parent is the row just before.
    parent = np.full(len(start), -1, np.int32)
    holds_next = np.flatnonzero(end[:-1] >= needed[1:])
    parent[holds_next + 1] = holds_next

    # Any other row can lie only in a long event, which is one that reaches two rows on.
    long = np.flatnonzero(end[:-2] > start[2:])
    if not len(long):
        return parent
    first = long[0] + 2
    rows_until_next_long = np.diff(long, append=len(start) - 2)
    furthest_end = np.repeat(np.maximum.accumulate(end[long]), rows_until_next_long)
    pending = np.flatnonzero((furthest_end >= needed[first:]) & (parent[first:] < 0)) + first

    # These rows do have a parent. Guess the latest long event, and move back while it is too short.
    latest_long = np.repeat(long.astype(np.int32), rows_until_next_long)
    parent[pending] = latest_long[pending - first]
    while True:
        pending = pending[end.take(parent[pending]) < needed[pending]]
        if not len(pending):
            return parent
        # Whatever lies between a row and its own guess ends earlier, so it can be skipped at once.
        tried = parent[pending]
        further = parent.take(tried)
        parent[pending] = np.where(further >= 0, further, tried - 1)


def nearest(parent: Array, chosen: Array, among: Array | None = None) -> Array:
    """Return for each row its closest chosen ancestor, not counting itself, or -1.

    Only the rows in the mask `among` are sure to be worked out.
    """
    ancestor = parent.copy()
    has_parent = ancestor >= 0
    pending = np.flatnonzero(has_parent if among is None else among & has_parent)
    while True:
        pending = pending[~chosen[ancestor[pending]]]
        if not len(pending):
            return ancestor
        # Jump to where that ancestor has got to itself, which halves the way that is left.
        ancestor[pending] = ancestor[ancestor[pending]]
        pending = pending[ancestor[pending] >= 0]


def subtree_sums(above: Array, values: Array) -> Array:
    """Return each item's value plus those of all beneath it. `above` has its parent, or -1.

    >>> subtree_sums(np.array([-1, 0, 1, 0]), np.array([1.0, 2, 4, 8])).tolist()
    [15.0, 6.0, 4.0, 8.0]
    """
    sums, ancestor = values.copy(), above.copy()
    # After n rounds, a sum covers 2**n levels, and `ancestor` is that many levels up.
    while len(pending := np.flatnonzero(ancestor >= 0)):
        sums += np.bincount(ancestor[pending], sums[pending], minlength=len(sums))
        ancestor[pending] = ancestor[ancestor[pending]]
    return sums


def self_times(rows: Array, above: Array, start: Array, end: Array) -> Array:
    """Return each row's duration less the time in which one of the rows beneath it runs.

    `above` gives each row's nearest ancestor among `rows`. Siblings may overlap, as asyncio's do:
    children that run from 1 to 5 and from 3 to 6 take 5 from their parent, and not 7.
    """
    children = rows[above[rows] >= 0]
    own: Array = end[rows] - start[rows]
    if not len(children):
        return own.clip(min=0)
    children = children[np.argsort(above[children], kind="stable")]
    owner = above[children]

    # A child counts from the end of the sibling before it, if that is later than its own start.
    follows_sibling = owner == np.roll(owner, 1)
    sibling_end = np.where(follows_sibling, np.roll(end[children], 1), -np.inf)
    sibling_end[:1] = -np.inf
    counted_from = np.maximum(start[children], sibling_end)
    counted_until = np.minimum(end[children], end[owner])
    counted = np.maximum(counted_until - counted_from, 0)

    own -= np.bincount(np.searchsorted(rows, owner), counted, minlength=len(rows))
    return own.clip(min=0)
