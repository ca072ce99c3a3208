"""Which kernel and grid each layout gets, and which layouts are refused."""

import random

import numpy as np
import pytest

from trainrig.gpu_ops import _cuda, _cuda_plan, _job, _rule

from ..layouts import channels_last


def plan(x, axes, *, address=0, offset=0, bias=None):
    dtype, units = _rule.DTYPES.index(x.dtype.name), _rule.unit_strides(x.shape, axes)
    bias = None if bias is None else np.broadcast_to(bias, x.shape).strides
    strides = (np.empty_like(x).strides, x.strides, bias, None)
    return _cuda_plan.plan(dtype, x.shape, units, strides, (0, address, 0, 0, offset), 1)


X = np.empty((32, 64, 7, 7), np.float32)
ROWS = X.reshape(-1, 64)
ELEMENTS, CHANNELS, SAMPLES = (0, 1, 2, 3), (0, 1), (0,)


@pytest.mark.parametrize(
    ("launch", "kind", "variant", "grid"),
    [
        (lambda: plan(X, ELEMENTS), "flat", "rank1", 49),
        (lambda: plan(X, ELEMENTS, offset=4), "flat", "rank1", 49),
        (lambda: plan(X.view(np.float16), ELEMENTS, offset=4), "flat", "rank1_straddle", 49),
        (lambda: plan(X.ravel()[:-1], (0,)), "flat", "rank1_tail", 50),
        (lambda: plan(X, CHANNELS), "planes", "rank1_straddle", 98),
        (lambda: plan(channels_last(X), SAMPLES), "rows", "rank2_shared", 49),
        (lambda: plan(X[::2], ELEMENTS), "rows", "rank2", 25),
        (lambda: plan(X, ELEMENTS, address=4), "rows", "rank1_gather_x", 49),
        (lambda: plan(ROWS, (0, 1), bias=ROWS[0]), "rows", "rank2_has_bias", 49),
        (lambda: plan(channels_last(X), CHANNELS), "channels", "rank3", 14),
        (lambda: plan(channels_last(X), ELEMENTS), "transposed", "rank3_straddle", 14),
        (lambda: plan(channels_last(X[:, :3]), ELEMENTS), "strided", "rank3_straddle", 2),
        (lambda: plan(X, ELEMENTS, bias=X[0, 0, 0]), "strided", "rank2_has_bias_straddle", 56),
    ],
)
def test_kernel_choice_and_grid(launch, kind, variant, grid):
    kernel, got_grid, _ = launch()
    assert (kernel.kind, kernel.name.partition("index32_")[2], got_grid) == (kind, variant, grid)


def plan_dense(count):
    return _cuda_plan.plan(2, (count,), (1,), ((1,), (1,), None, None), (0,) * 5, 4)


def test_large_arrays_get_a_wide_index_or_a_refusal():
    assert [plan_dense(count).kernel.index_bits for count in (2**30, 2**31)] == [32, 64]
    with pytest.raises(ValueError, match="more than CUDA launches"):
        plan_dense(2**42)


@pytest.mark.parametrize("bits", [32, 64])
def test_multiplying_by_the_reciprocal_divides(bits):
    rng, limit = random.Random(0), 2 ** (bits - 1)
    for _ in range(2000):
        size = rng.randrange(1, 2 ** rng.randrange(1, bits))
        multiplier, shift = _cuda_plan.reciprocal(size, bits)
        assert multiplier < 2**bits
        last_multiple = (limit - 1) // size * size
        for number in (0, last_multiple - 1, last_multiple, limit - 1):
            assert ((number * multiplier >> bits) + number) >> shift == number // size


def test_too_many_axes_are_refused():
    with pytest.raises(ValueError, match="contiguous"):
        plan(np.empty((2,) * 9, np.float32).T, tuple(range(9)))


def test_misaligned_elements_are_refused():
    with pytest.raises(ValueError, match="multiple of 4 bytes"):
        plan(np.zeros(9, [("x", "f4"), ("flag", "u1")])["x"], (0,))
    job = _job.describe(_rule.DTYPES.index("float32"), (9,), axes=(0,), p=0.5)
    with pytest.raises(ValueError, match="multiple of 4 bytes"):
        _cuda.run(job, 0, 0, ((64, (4,)), (130, (4,)), None, None), device=0)
