"""Makes inputs that read the rows of a model's tables, and counts the rows that were read."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from ..._core.types import Array
from ..._model.dataflow import Node
from ..._model.tracing import describe
from ..facts import Facts
from .axes import Axes
from .probe import Notes, Probe
from .tables import Table

_BUDGETS_PER_RUN = 10
_MOST_RUNS = 500


class Sweep:
    """Feeds every key of each table that an input indexes.

    Running a whole vocabulary through a large model takes minutes. So if the file has an exact
    copy of the table, a selection of keys is enough: it shows that the copy is used rightly.
    """

    def __init__(
        self, facts: Facts, axes: Axes, tables: Sequence[Table], exact: Collection[Node]
    ) -> None:
        self.facts = facts
        self.axes = axes
        self.tables = tables
        self._exact = exact
        self._fed: dict[int, set[object]] = {}
        self._longest = 0
        for table in tables:
            self._fed.update({position: set() for position in table.inputs})

    def with_exact(self, exact: Collection[Node]) -> "Sweep":
        """Return a sweep for another file, which has true copies of these weights."""
        return Sweep(self.facts, self.axes, self.tables, exact)

    @property
    def key_inputs(self) -> Collection[int]:
        return self._fed.keys()

    def position_limits(self) -> Iterator[tuple[int, bool]]:
        """Yield the size of each table that may hold positions, and whether it was compared."""
        for table in self.tables:
            if table.weight is not None and not table.inputs:
                yield len(table.keys), table.weight in self._exact

    def batches(self, like: Sequence[Array], wanted: Collection[float]) -> Iterator[list[Array]]:
        """Yield inputs like the given ones. A selection of keys includes those near `wanted`."""
        pools = {position: self._pool(position, like[position]) for position in self._fed}
        if not pools:
            return
        length, is_batch = self.axes.length(like), self.axes.row_count(like) is not None
        unit = self.axes.with_rows(like, 1) if is_batch else list(like)
        unit_count = max(math.ceil(len(pools[each]) / unit[each].size) for each in pools)

        affordable = self.facts.affordable_rows(length) if is_batch else 1
        per_run = _BUDGETS_PER_RUN * affordable if is_batch else 1
        is_feasible = self.facts.is_feasible(unit_count, length)
        is_needed = any(table.inputs and table.weight not in self._exact for table in self.tables)
        if not (is_needed and is_feasible) and unit_count > affordable:
            unit_count = affordable
            for position, pool in pools.items():
                pools[position] = _selection(pool, unit_count * unit[position].size, wanted)

        for start in range(0, min(unit_count, _MOST_RUNS * per_run), per_run):
            count = min(per_run, unit_count - start)
            inputs = self.axes.with_rows(like, count) if is_batch else list(like)
            offsets = {position: start * unit[position].size for position in pools}
            yield _with_keys(inputs, pools, offsets)

    def _pool(self, position: int, like: Array) -> Array:
        """Return the keys that all tables of an input accept, in a random order."""
        own = [table for table in self.tables if position in table.inputs]
        # A vocabulary accepts any key, and the others only those of their rows.
        bounded = [table.keys for table in own if not table.is_vocabulary]
        keys = min(bounded, key=len) if bounded else np.concatenate([each.keys for each in own])
        with np.errstate(all="ignore"):
            fitting = keys.astype(like.dtype)
        pool = fitting[fitting == keys] if len(keys) else like.ravel()
        return np.random.default_rng(position).permutation(pool)

    def count(self, probe: Probe) -> None:
        """Note the keys of a probe on which the file agreed with the model."""
        self._longest = max([self._longest, *self.axes.lengths(probe.inputs)])
        for position, fed in self._fed.items():
            fed.update(probe.inputs[position].ravel().tolist())

    def add_notes(self, notes: Notes) -> None:
        """Say what the probes that were counted cover, and start counting anew."""
        for table in self.tables:
            layer = self.facts.trace.layer_of(table.reader.name)
            place = f"node {table.reader.name!r}" if layer is None else describe(layer)
            what = f"{len(table.keys)} rows of the table in {place}"
            missed = self._missed_rows(table)
            if not missed:
                notes.covered.append(f"all {what}")
            elif table.weight in self._exact:
                notes.covered.append(f"all {what}, by comparison with the file's copy")
            else:
                # Nothing steers the keys that the model computes, so there is nothing to advise.
                is_reachable = bool(table.inputs) or table.weight is not None
                notes.gap(f"up to {missed} of the {what}", warn=is_reachable)
        self._longest = 0
        for fed in self._fed.values():
            fed.clear()

    def _missed_rows(self, table: Table) -> int:
        if not table.reader.reads:  # Positions, of which a sequence reads the first ones.
            return max(len(table.keys) - self._longest, 0)
        fed = set().union(*(self._fed[position] for position in table.inputs))
        return len(set(table.keys.tolist()) - fed)


def _selection(pool: Array, count: int, wanted: Collection[float]) -> Array:
    """Choose keys, with those first at which an error of one or a wrong limit would show."""
    if pool.dtype == object:
        return pool[:count]
    edges = [pool.max(), pool.min(), *(number + step for number in wanted for step in (-1, 0, 1))]
    is_edge = np.isin(pool, edges)
    return np.concatenate([np.sort(pool[is_edge])[::-1], pool[~is_edge]])[:count]


def _with_keys(
    inputs: Sequence[Array], pools: Mapping[int, Array], offsets: Mapping[int, int]
) -> list[Array]:
    result = []
    for position, array in enumerate(inputs):
        if position in pools:
            places = np.arange(array.size).reshape(array.shape) + offsets[position]
            array = np.asarray(pools[position].take(places, mode="wrap"), array.dtype)
        elif array.dtype.kind in "biuf" and np.isin(array, (0, 1)).all():
            array = np.ones_like(array)  # A mask, which would hide some of the keys.
        result.append(array)
    return result
