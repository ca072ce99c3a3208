"""The mask rule is a promise: a change in any value here breaks users' stored seeds."""

import hashlib

import numpy as np
import pytest

from trainrig import gpu_ops

from . import reference

KNOWN_ANSWERS = [  # from Random123's kat_vectors
    ([0] * 4, [0] * 2, (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]
GOLDEN = [  # seed, offset, p, and the first 64 units, the first in the highest bit
    (0, 0, 0.5, "bfc680c4f7a67c4e"),
    (1, 0, 0.1, "5f7fffe6fffd7fdf"),
    (0x0123456789ABCDEF, 5, 0.3, "6aefdf6effae7feb"),
    (2**64 - 1, 2**35 - 20, 0.5, "9256e5af1b2d89b9"),
    (42, 2**63 + 1, 0.9, "081008d002020002"),
]


@pytest.mark.parametrize(("counter", "key", "output"), KNOWN_ANSWERS)
def test_the_reference_is_philox(counter, key, output):
    assert reference.philox(counter, key) == output


@pytest.mark.parametrize(("seed", "offset", "p", "bits"), GOLDEN)
def test_golden_masks(cpu_kernel, seed, offset, p, bits):
    for module in (gpu_ops, reference):
        mask = module.keep_mask((64,), p, seed=seed, offset=offset)
        assert np.packbits(mask).tobytes().hex() == bits


def test_golden_digest_of_a_long_mask(cpu_kernel):
    mask = np.packbits(gpu_ops.keep_mask(1_000_003, 0.1, seed=2024, offset=1))
    assert hashlib.sha256(mask).hexdigest()[:32] == "dca46f4e29c45c130565e6dfebd83c42"


def test_a_field_equal_to_the_threshold_is_kept(cpu_kernel):
    fields = [0xE8D5, 0x6627, 0xC58D, 0xE169, 0xAC4C, 0xBC57, 0xDBD8, 0x9B00]
    for unit, field in enumerate(fields):
        for extra, kept in ((0, True), (0.4, True), (0.6, False), (0.5, field % 2 == 0)):
            assert gpu_ops.keep_mask(8, (field + extra) / 65536, seed=0)[unit] == kept


def test_the_last_units_can_be_reached(cpu_kernel):
    options = {"seed": 2**64 - 1, "offset": 2**64 - 100}
    assert (
        gpu_ops.keep_mask(100, 0.5, **options) == reference.keep_mask((100,), 0.5, **options)
    ).all()


@pytest.mark.parametrize("dtype", reference.DTYPES)
def test_the_rate_does_not_depend_on_the_dtype(dtype):
    dropped = gpu_ops.dropout(np.ones(1_000_000, dtype), 0.01, seed=1) == 0
    assert dropped.mean() == pytest.approx(0.01, abs=0.0004)
    assert (dropped != gpu_ops.keep_mask(1_000_000, 0.01, seed=1)).all()


def test_neighbouring_seeds_and_units_are_unrelated():
    a, b = (gpu_ops.keep_mask(500_000, 0.5, seed=seed) for seed in (1, 2))
    for other in (b, np.roll(a, 1), np.roll(a, 8)):
        assert (a == other).mean() == pytest.approx(0.5, abs=0.003)
