"""Which kernel and grid each layout gets, and which layouts are refused."""

import numpy as np
import pytest

from trainrig.gpu_ops import _cuda, _cuda_plan, _job, _rule

from ..layouts import channels_last


def plan(x, axes, aligned=True, bias=None):
    dtype, units = _rule.DTYPES.index(x.dtype.name), _rule.unit_strides(x.shape, axes)
    bias = None if bias is None else np.broadcast_to(bias, x.shape).strides
    strides = (np.empty_like(x).strides, x.strides, bias, None)
    return _cuda_plan.plan(dtype, x.shape, units, strides, aligned=aligned, stride_bytes=1)


X = np.empty((32, 64, 7, 7), np.float32)
ELEMENTS, CHANNELS, SAMPLES = (0, 1, 2, 3), (0, 1), (0,)


@pytest.mark.parametrize(
    ("launch", "kernel", "grid"),
    [
        (lambda: plan(X, ELEMENTS), "flat_float32", 98),
        (lambda: plan(X.view(np.float16), ELEMENTS), "flat_float16", 98),
        (lambda: plan(X, CHANNELS), "planes_float32", 98),
        (lambda: plan(channels_last(X), SAMPLES), "planes_float32", 98),
        (lambda: plan(channels_last(X), CHANNELS), "channels_float32", 14),
        (lambda: plan(channels_last(X), ELEMENTS), "transposed_float32", 14),
        (lambda: plan(channels_last(X[:, :3]), ELEMENTS), "strided_float32", 19),
        (lambda: plan(X, ELEMENTS, aligned=False), "strided_float32", 392),
        (lambda: plan(X[::2], ELEMENTS), "strided_float32", 196),
        (lambda: plan(X.reshape(-1, 64), (0, 1), bias=X.ravel()[:64]), "flat_float32", 98),
        (lambda: plan(X, ELEMENTS, bias=X[0, 0, 0]), "strided_float32", 392),
    ],
)
def test_kernel_choice_and_grid(launch, kernel, grid):
    assert launch()[:2] == (kernel, grid)


def test_the_grid_stays_within_cudas_limit():
    strides = ((1,), (1,), None, None)
    launch = _cuda_plan.plan(2, (2**42,), (1,), strides, aligned=True, stride_bytes=4)
    assert launch.grid == 2**31 - 1


def test_too_many_axes_are_refused():
    with pytest.raises(ValueError, match="contiguous"):
        plan(np.empty((2,) * 9, np.float32).T, tuple(range(9)))


def test_misaligned_elements_are_refused():
    with pytest.raises(ValueError, match="multiple of 4 bytes"):
        plan(np.zeros(9, [("x", "f4"), ("flag", "u1")])["x"], (0,))
    job = _job.describe(_rule.DTYPES.index("float32"), (9,), axes=(0,), p=0.5)
    with pytest.raises(ValueError, match="multiple of 4 bytes"):
        _cuda.run(job, 0, 0, ((64, (4,)), (130, (4,)), None, None), device=0)
