"""Running statistics for each example, in memory that does not grow with the number of steps."""

import numpy as np

from .._core.arrays import Array
from .._keras.quantities.margins import COLUMNS, SINGLE_LABEL

# Visits wait until there are this many, or a quarter as many as examples, to be added in bulk.
_MIN_WAITING = 1 << 16

# What is kept for each example, with its value before the first visit.
_START = {
    "visits": 0.0,
    "loss": 0.0,  # these three are sums
    "margin": 0.0,
    "confidence": 0.0,
    "squared_confidence": 0.0,
    "lowest_margin": np.inf,
    "label": np.nan,
    "rival": -1.0,
    "votes": 0.0,  # the rival's lead over all the other classes
}


class Ledger:
    """The sums of each example's visits. `rows` is sorted, and `totals` are in the same order."""

    def __init__(self) -> None:
        self.rows: Array = np.empty(0, np.int64)
        self.totals: dict[str, Array] = {name: np.empty(0) for name in _START}
        # The number of visits that were left out for being NaN or infinite.
        self.non_finite = 0
        # A row that had two different labels, if there is one.
        self.relabelled_row: object = None
        # A row whose label is none of the model's classes, and that label, if there is one.
        self.unknown_label: tuple[object, float] | None = None

        self._waiting: list[tuple[Array, Array]] = []
        self._waiting_count = 0

    def add(self, rows: Array, measures: Array) -> None:
        """Take visits in the order they happened. `measures` is `[visits, len(COLUMNS)]`."""
        self._waiting.append((rows, measures))
        self._waiting_count += len(rows)
        if self._waiting_count >= max(_MIN_WAITING, len(self.rows) // 4):
            self.settle()

    def settle(self) -> None:
        """Bring `rows` and `totals` up to date."""
        if not self._waiting:
            return
        all_rows, all_measures = zip(*self._waiting, strict=True)
        kinds = {rows.dtype.kind for rows in (*all_rows, self.rows) if len(rows)}
        if len(kinds) > 1:
            raise ValueError("some rows are strings and some integers; use a ranking for each")
        rows, measures = np.concatenate(all_rows), np.concatenate(all_measures)
        self._waiting, self._waiting_count = [], 0

        slots = self._slots_for(rows)
        visit = dict(zip(COLUMNS, measures.astype(np.float64).T, strict=True))
        counts = visit["labels"] != 0
        # JAX gives such a label a loss of 0, where the other back ends raise or give NaN.
        unknown = counts & np.isneginf(visit["margin"]) & np.isfinite(visit["loss"])
        if unknown.any():
            self.unknown_label = rows[unknown][0].item(), visit["label"][unknown][0].item()
        counts &= ~unknown

        is_regression = np.isnan(visit["rival"])
        finite = np.isfinite(visit["loss"]) & (is_regression | np.isfinite(visit["margin"]))
        self.non_finite += int((counts & ~finite).sum())

        usable = np.flatnonzero(counts & finite)
        for indices in _rounds(slots[usable]):
            chosen = usable[indices]
            self._add_round(slots[chosen], {name: each[chosen] for name, each in visit.items()})

    def _slots_for(self, rows: Array) -> Array:
        """Make room for the rows that are new, and return the index of each in `self.rows`."""
        distinct, inverse = np.unique(rows, return_inverse=True)
        known = self.rows if len(self.rows) else distinct[:0]
        new = np.setdiff1d(distinct, known, assume_unique=True)
        if len(new):
            self.rows = np.sort(np.concatenate([known, new]), kind="stable")
            old_slots = np.searchsorted(self.rows, known)
            for name, start in _START.items():
                grown = np.full(len(self.rows), start)
                grown[old_slots] = self.totals[name]
                self.totals[name] = grown
        return np.searchsorted(self.rows, distinct)[inverse]

    def _add_round(self, slots: Array, visit: dict[str, Array]) -> None:
        """Add one visit each to some distinct examples."""
        totals = self.totals
        had_label = (totals["visits"][slots] > 0) & (visit["labels"] == SINGLE_LABEL)
        relabelled = had_label & (totals["label"][slots] != visit["label"])
        if relabelled.any() and self.relabelled_row is None:
            self.relabelled_row = self.rows[slots[relabelled][0]].item()

        totals["visits"][slots] += 1
        for name in ("loss", "margin", "confidence"):
            totals[name][slots] += visit[name]
        totals["squared_confidence"][slots] += visit["confidence"] ** 2
        lowest = totals["lowest_margin"]
        lowest[slots] = np.minimum(lowest[slots], visit["margin"])

        # With many labels, the worst position may move, and votes about another label are void.
        totals["votes"][slots] *= totals["label"][slots] == visit["label"]
        totals["label"][slots] = visit["label"]
        self._vote(slots, visit["rival"], weight=1 - visit["confidence"])

    def _vote(self, slots: Array, rivals: Array, weight: Array) -> None:
        """Keep the class that has most of the weight, if one has, without a count for each class.

        This is Boyer and Moore's majority vote: a visit for the leader adds to its lead, and any
        other takes from it, and becomes the leader if that uses the lead up.
        """
        leaders, leads = self.totals["rival"], self.totals["votes"]
        lead = leads[slots] + np.where(leaders[slots] == rivals, weight, -weight)
        leaders[slots] = np.where(lead <= 0, rivals, leaders[slots])
        leads[slots] = np.abs(lead)

    def mean(self, name: str) -> Array:
        """Return each example's mean of a sum, which is NaN if none of its visits counted."""
        visits = self.totals["visits"]
        return np.asarray(self.totals[name] / np.where(visits > 0, visits, np.nan))


def _rounds(slots: Array) -> list[Array]:
    """Return the indices of each example's first visit, then those of the second, and so on.

    >>> _rounds(np.array([7, 3, 7, 7, 3]))
    [array([1, 0]), array([4, 2]), array([3])]
    """
    by_slot = np.argsort(slots, kind="stable")
    ordered = slots[by_slot]
    nth_visit = np.arange(len(slots)) - np.searchsorted(ordered, ordered)
    by_round = by_slot[np.argsort(nth_visit, kind="stable")]
    return np.split(by_round, np.cumsum(np.bincount(nth_visit))[:-1])
