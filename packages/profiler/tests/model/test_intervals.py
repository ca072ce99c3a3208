"""The vectorised interval code, against plain loops on seeded random cases."""

import numpy as np
import pytest

from trainrig.profiler._model.intervals import Intervals
from trainrig.profiler._model.nesting import nearest, parents, self_times

each_seed = pytest.mark.parametrize("seed", range(20))


def draw(random, most=40):
    count = random.integers(0, most)
    start = random.integers(0, 100, count).astype(float)
    return start, start + random.integers(0, random.choice([4, 15, 80]), count)


def points(start, end):
    return {t for low, high in zip(start, end, strict=True) for t in range(int(low), int(high))}


@each_seed
def test_set_operations(seed):
    random = np.random.default_rng(seed)
    a, b = draw(random, 12), draw(random, 12)
    x, y, p, q = Intervals.union(*a), Intervals.union(*b), points(*a), points(*b)
    for got, want in ((x, p), (x | y, p | q), (x & y, p & q), (x - y, p - q)):
        assert (points(got.start, got.end), got.total) == (want, len(want))
        assert (got.start[1:] >= got.end[:-1]).all()
    assert x.within(*b).tolist() == [len(p & points([s], [e])) for s, e in zip(*b, strict=True)]


@each_seed
def test_nesting_and_self_time(seed):
    random = np.random.default_rng(seed)
    start, end = draw(random, 120)
    track = random.integers(0, 2, len(start))
    order = np.lexsort((-end, start, track))
    start, end, track, rows = start[order], end[order], track[order], np.arange(len(start))
    parent = parents(track, start, end)
    for i in rows:
        around = (track[:i] == track[i]) & (end[:i] >= end[i]) & (end[:i] > start[i])
        assert parent[i] == max(np.flatnonzero(around), default=-1)
    chosen = random.random(len(rows)) < 0.5
    above = nearest(parent, chosen)
    for i in rows:
        j = parent[i]
        while j >= 0 and not chosen[j]:
            j = parent[j]
        assert above[i] == j
    own = self_times(rows, parent, start, end)
    for i in rows:
        assert own[i] == end[i] - start[i] - len(points(start[parent == i], end[parent == i]))
