import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from trainrig.ipu_outfeed._ranking import ledger as ledger_module
from trainrig.ipu_outfeed._ranking.ledger import Ledger


def visits(margins, rivals=1, confidence=0.5):
    columns = np.broadcast_arrays(-1, 1.0, margins, confidence, 0, rivals)
    return np.stack(columns, axis=1).astype(np.float32)


@pytest.mark.parametrize("seed", range(10))
def test_any_split_into_blocks_gives_the_plain_sums(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(ledger_module, "_MIN_WAITING", rng.integers(1, 60))
    rows = rng.integers(-20, 20, 300) * 2**40
    if seed % 2:
        rows = (rows // 2**40 * rng.choice([1, 1000], 300)).astype(str)
    margins = rng.standard_normal(300).astype(np.float32)
    ledger = Ledger()
    for part in np.split(np.arange(300), np.sort(rng.integers(1, 300, 20))):
        ledger.add(np.array(rows[part].tolist() or rows[:0]), visits(margins[part]))
    ledger.settle()

    assert_array_equal(ledger.rows, np.unique(rows))
    of_each = [margins[rows == row] for row in ledger.rows]
    assert_allclose(ledger.mean("margin"), list(map(np.mean, of_each)), atol=1e-6)
    assert_array_equal(ledger.totals["lowest_margin"], list(map(np.min, of_each)))


def test_the_rival_with_most_of_the_weight_wins_in_any_order():
    rng = np.random.default_rng(0)
    ledger = Ledger()
    for row in range(50):
        ledger.add(np.full(9, row), visits(np.zeros(9), rng.permutation([4] * 5 + [1, 1, 2, 3])))
    ledger.settle()
    assert set(ledger.totals["rival"]) == {4}


def test_what_waits_is_bounded_by_the_examples_and_not_by_the_steps(monkeypatch):
    monkeypatch.setattr(ledger_module, "_MIN_WAITING", 100)
    ledger = Ledger()
    for _ in range(200):
        ledger.add(np.arange(10), visits(np.ones(10)))
        assert len(ledger._waiting) < 10
    assert ledger.totals["visits"].tolist() == [200] * 10


def test_a_non_finite_visit_is_counted_and_left_out():
    ledger = Ledger()
    ledger.add(np.array([0, 0, 1]), visits([2, np.nan, np.inf]))
    ledger.settle()
    assert_array_equal(ledger.mean("margin"), [2, np.nan])
    assert ledger.non_finite == 2
