"""Follow each device's allocated memory through a trace, and say who holds it.

A *pool* is the memory of one device or allocator, and its *level* the bytes allocated in it. torch
leaves an event for each allocation and each release with `profile_memory=True`, and XLA's and
TensorFlow's allocators always do on an accelerator. A block is *live* until it is released.
"""

import collections
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._model import categories, event_names
from .._model.columns import HOST, Array, Codes
from .._model.table import EventTable
from .attribution import NO_SCOPE, Site, site_of_path, sites_of_callers
from .host import Host
from .steps import Steps
from .tables import Row

EARLIER = "(allocated before the trace)"

_MOST_HOLDERS = 20
_MOST_FAILURES = 10
_TIMELINE_BUCKETS = 300
# The first step also allocates what lasts, such as gradients and the optimiser's state.
_WARM_UP_STEPS = 1
# torch's numbers for the kinds of device. Any other is taken for a GPU.
_TORCH_DEVICES = {0: HOST, 13: "/device:MPS:{}", 19: "/device:MTIA:{}"}


class Pool(NamedTuple):
    """The events of one pool in order of time. The arrays have one entry for each."""

    name: str
    rows: Array
    at: Array
    change: Array  # in bytes; negative for a release, and 0 for a request that failed
    level: Array  # after the event
    address: Array  # a code, or -1
    from_start: bool  # the level counts only the blocks that the trace saw


def memory_rows(host: Host) -> list[Row]:
    """Return a row for each pool, largest peak first."""
    table = host.table
    pools = [*_torch_pools(table), *_xla_pools(table)]
    if not pools:
        return []
    holders = _Holders(table, np.concatenate([pool.rows[pool.change > 0] for pool in pools]))
    rows = [_row(host, pool, holders) for pool in pools]
    return sorted(rows, key=lambda row: -row["peak_bytes"])


def _torch_pools(table: EventTable) -> list[Pool]:
    failed = table.named(event_names.TORCH_OUT_OF_MEMORY)
    rows = table.by_start(np.flatnonzero(table.named(event_names.TORCH_ALLOCATION) | failed))
    if not len(rows):
        return []
    kinds, numbers = (
        np.nan_to_num(table.numbers(key, rows)) for key in ("Device Type", "Device Id")
    )
    devices, device = np.unique(np.column_stack([kinds, numbers]), axis=0, return_inverse=True)
    names = [_TORCH_DEVICES.get(kind, "/device:GPU:{}").format(int(n)) for kind, n in devices]
    # ROCm numbers a GPU in one way for its kernels, and in another for its memory.
    if not table.on_cpu and len(table.devices) == 1 == np.count_nonzero(devices[:, 0]):
        names = [name if name == HOST else table.devices[0] for name in names]
    change = np.where(failed[rows], 0, table.numbers("Bytes", rows))
    level, address = table.numbers("Total Allocated", rows), table.attribute("Addr", rows).codes
    return _split(table, rows, np.array(names)[device.ravel()], change, level, address)


def _xla_pools(table: EventTable) -> list[Pool]:
    released = table.named(event_names.XLA_DEALLOCATION)
    rows = np.flatnonzero(table.named(event_names.XLA_ALLOCATION) | released)
    if not len(rows):
        return []
    rows = table.by_start(rows)
    allocators, chips = (table.attribute(key, rows) for key in ("allocator_name", "index_on_host"))
    by_allocator = np.array([str(name) for name in allocators.values])[allocators.codes]
    by_chip = np.array([f"/device:TPU:{index}" for index in chips.values])[chips.codes]
    names = np.where((allocators.codes < 0) & (chips.codes >= 0), by_chip, by_allocator)
    change = table.numbers("allocation_bytes", rows) * np.where(released[rows], -1, 1)
    level, address = table.numbers("bytes_allocated", rows), table.attribute("addr", rows).codes
    return _split(table, rows, names, change, level, address)


def _split(
    table: EventTable, rows: Array, names: Array, change: Array, level: Array, address: Array
) -> list[Pool]:
    """Sort events into pools by name. An event's level and its change each give the other."""
    pools = []
    order = np.argsort(names, kind="stable")
    _, firsts = np.unique(names[order], return_index=True)
    for own in np.split(order, firsts[1:]):
        changes, levels = change[own], level[own]
        from_start = bool(np.isnan(levels).any())
        if from_start:
            changes = np.nan_to_num(changes)
            levels = np.cumsum(changes)
            levels -= min(levels.min(), 0)  # what is released must have been there
        else:
            changes = np.where(np.isnan(changes), np.diff(levels, prepend=levels[0]), changes)
        # On a CPU, torch's total leaves out what is older than the profiler, such as the weights.
        from_start |= bool(names[own[0]] == HOST and (address[own] >= 0).any())
        events = rows[own], table.start[rows[own]], changes, levels, address[own]
        pools.append(Pool(str(names[own[0]]), *events, from_start))
    return pools


class _Holders:
    """Says for each allocation where it was made: its module or scope, and its op."""

    def __init__(self, table: EventTable, allocations: Array) -> None:
        self._table = table
        self._rows = np.sort(allocations)

    @cached_property
    def _codes_and_labels(self) -> tuple[Array, list[tuple[str, str]]]:
        table, rows = self._table, self._rows
        sites: Codes[Site] = Codes()
        site = sites_of_callers(table, rows, sites)
        places = list(map(_place, sites))
        # The op that the program called, and not the `aten::empty` inside it.
        ops = table.has("cat", *categories.OPS) & ~table.named(event_names.ANY_MODULE)
        ops &= ~table.named(event_names.TORCH_BACKWARD) & ~table.named(event_names.TORCH_CALL)
        outermost = ops & ~table.inside(ops, among=ops)
        op = table.enclosing(outermost)[rows]
        op_name = np.where(op >= 0, table.name[op], -1)
        paths = table.attribute("tf_op", rows)

        distinct, codes = np.unique(
            np.column_stack([site, op_name, paths.codes]), axis=0, return_inverse=True
        )
        labels = []
        for site_code, name_code, path_code in distinct.tolist():
            if (path := paths.values[path_code]) not in (None, "", "(null)"):  # TensorFlow says it
                labels.append((_place(site_of_path(str(path))), str(path).rpartition("/")[2]))
            else:
                labels.append((places[site_code], table.names[name_code] if name_code >= 0 else ""))
        return codes.ravel(), labels

    def of(self, pool: Pool, live: Array, *, level: float = 0) -> list[Row]:
        """Add up a pool's live blocks by holder. The rest of `level` is from before the trace."""
        if not (pool.address >= 0).any():
            return []
        codes, labels = self._codes_and_labels
        held = np.bincount(codes[np.searchsorted(self._rows, pool.rows[live])], pool.change[live])
        sizes: collections.Counter[tuple[str, str]] = collections.Counter()
        for code in np.flatnonzero(held).tolist():
            sizes[labels[code]] += int(held[code])
        if level > held.sum():
            sizes[EARLIER, ""] = int(level - held.sum())
        largest = sizes.most_common(_MOST_HOLDERS)
        return [{"name": name, "op": op, "bytes": size} for (name, op), size in largest]


def _place(site: Site) -> str:
    name = "".join(site.module) or site.scope or NO_SCOPE
    return f"{name} (backward)" if site.backward else name


def _next_at_address(pool: Pool) -> Array:
    """Return for each event the index of the next at its address, or the number of events."""
    order = np.argsort(pool.address, kind="stable")
    following = np.full(len(order), len(order))
    same = pool.address[order[1:]] == pool.address[order[:-1]]
    following[order[:-1][same]] = order[1:][same]
    return following


def _row(host: Host, pool: Pool, holders: _Holders) -> Row:
    table, steps = host.table, host.spans
    index, released = np.arange(len(pool.rows)), _next_at_address(pool)
    is_block = (pool.change > 0) & (pool.address >= 0)

    def holders_after(event: int) -> list[Row]:
        live = is_block & (index <= event) & (released > event)
        return holders.of(pool, live, level=pool.level[event])

    def step_number(event: int) -> int | None:
        step = steps.index_at(pool.at[event]) if host.has_steps else -1
        return steps.numbers[step] if step >= 0 else None

    failed = np.flatnonzero(table.named(event_names.TORCH_OUT_OF_MEMORY)[pool.rows])
    failed = failed[:_MOST_FAILURES]
    failures = []
    for event, size in zip(failed.tolist(), table.numbers("Bytes", pool.rows[failed]), strict=True):
        failure = {
            "at_us": float(pool.at[event]),
            "step": step_number(event),
            "requested_bytes": int(np.nan_to_num(size)),
            "allocated_bytes": int(pool.level[event]),
            "holders": holders_after(event),
        }
        failures.append(failure)

    floors = _floors(pool, steps)[_WARM_UP_STEPS:]
    growth, kept = None, []
    if len(floors) > 1:
        growth = float(floors[-1] - floors[0]) / (len(floors) - 1)
    if growth and growth > 0:
        # What the last step allocates may yet be released in the next.
        settled = (pool.at >= steps.start[_WARM_UP_STEPS]) & (pool.at < steps.start[-1])
        end = np.searchsorted(pool.at, steps.until[-1])
        kept = holders.of(pool, is_block & settled & (released >= end))

    peak = int(np.argmax(pool.level))
    return {
        "name": pool.name,
        "peak_bytes": int(max(pool.level[peak], _level_before(pool))),
        "peak_us": float(pool.at[peak]),
        "peak_step": step_number(peak),
        "counted_from_start": pool.from_start,
        "holders": holders_after(peak),
        "step_floor_bytes": floors.astype(np.int64).tolist(),
        "growth_bytes_per_step": growth,
        "growth_holders": kept,
        "out_of_memory": failures,
        "timeline": _timeline(pool),
    }


def _level_before(pool: Pool) -> float:
    return float(pool.level[0] - pool.change[0])


def _floors(pool: Pool, steps: Steps) -> Array:
    """Return the lowest level in each step, which is what lasts from one step to the next."""
    floors: Array = np.append(_level_before(pool), pool.level)[
        np.searchsorted(pool.at, steps.start)
    ]
    step = steps.index(pool.at)
    np.minimum.at(floors, step[step >= 0], pool.level[step >= 0])
    return floors


def _timeline(pool: Pool) -> list[list[float]]:
    """Return [time, level] pairs: of each stretch of time, the lowest, the highest and the last."""
    edges = np.linspace(pool.at[0], pool.at[-1], _TIMELINE_BUCKETS + 1)[1:-1]
    kept = {0}
    for events in np.split(np.arange(len(pool.at)), np.searchsorted(pool.at, edges)):
        if len(events):
            levels = pool.level[events]
            kept |= {events[np.argmin(levels)], events[np.argmax(levels)], events[-1]}
    return [[float(pool.at[event]), int(pool.level[event])] for event in sorted(kept)]
