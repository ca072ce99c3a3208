import concurrent.futures

import numpy as np
import pytest

from trainrig import gpu_ops

from . import layouts, reference
from .reference import assert_same_bits, values


def test_awkward_shapes(cpu_kernel):
    layouts.check_shapes(gpu_ops)


def test_random_layouts_with_and_without_out(cpu_kernel):
    layouts.check_random_layouts(gpu_ops, 1000)


def test_fused_equals_the_separate_steps(cpu_kernel):
    layouts.check_fused(gpu_ops, 500)


def test_special_values(cpu_kernel):
    layouts.check_special_values(gpu_ops)


@pytest.mark.parametrize("dtype", reference.DTYPES)
def test_dropped_inf_and_nan_are_positive_zero(cpu_kernel, dtype):
    x = np.array([np.inf, -np.inf, np.nan, -1] * 50, dtype)
    for p in (0.5, 1.0):
        dropped = gpu_ops.dropout(x, p, seed=3)[~gpu_ops.keep_mask(200, p, seed=3)]
        assert dropped.size > 50
        assert not any(dropped.tobytes())


@pytest.mark.parametrize("name", ["dropout", "dropout2d"])
@pytest.mark.parametrize("shape", [(9, 70, 97, 101), (130, 900, 7, 7)])
@pytest.mark.slow
def test_threads_and_streaming_stores_change_nothing(monkeypatch, name, shape):
    x = np.random.default_rng(0).random(shape, np.float32)
    units = shape[: reference.FUNCTIONS[name][0]]
    with monkeypatch.context() as patch:
        patch.setattr("trainrig.gpu_ops._cpu.run", gpu_ops._numpy_kernel.run)
        keep = gpu_ops.keep_mask(units, 0.5, seed=1, offset=3)
    want = 2 * x * keep.reshape(units + (1,) * (4 - len(units)))
    off_by_one = np.empty(x.size + 1, x.dtype)[1:].reshape(shape)
    for threads, out in (("1", None), ("2", off_by_one), ("7", None)):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        for laid_out in (x, layouts.channels_last(x)):
            got = getattr(gpu_ops, name)(laid_out, 0.5, seed=1, offset=3, out=out)
            assert np.array_equal(got, want)
        if name == "dropout":
            assert np.array_equal(
                gpu_ops.dropout_add(x, x, 0.5, seed=1, offset=3, out=out), x + want
            )


def test_calls_from_several_threads_do_not_disturb_each_other():
    x = values(600_000)
    want = [gpu_ops.dropout(x, 0.5, seed=seed) for seed in range(16)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert np.array_equal(
            list(pool.map(lambda s: gpu_ops.dropout(x, 0.5, seed=s), range(16))), want
        )


@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    count = 2**31 + 1000
    out = np.empty(count, np.float16)
    gpu_ops.dropout(np.broadcast_to(np.float16(1), count), 0.5, seed=1, out=out)
    for start in (0, 2**30 - 1000, 2**31 - 1000):
        want = reference.apply("dropout", np.ones(2000, np.float16), 0.5, seed=1, offset=start)
        assert_same_bits(out[start : start + 2000], want)


@pytest.mark.parametrize("name", reference.FUNCTIONS)
def test_shards_with_offsets_equal_the_whole(name):
    unit_rank, rank = reference.FUNCTIONS[name]
    x, function = values((5, 3, 3, 5, 2)[:rank]), getattr(gpu_ops, name)
    per_sample = np.prod(x.shape[1:unit_rank], dtype=int)
    shards = [function(x[a:b], 0.5, seed=1, offset=a * per_sample) for a, b in ((0, 3), (3, 5))]
    assert_same_bits(np.concatenate(shards), function(x, 0.5, seed=1))


def test_the_result_is_laid_out_like_the_input_which_is_untouched():
    x = layouts.channels_last(values((2, 3, 4, 5)))
    x.flags.writeable = False
    assert gpu_ops.dropout(x, 0.5, seed=1).strides == x.strides
    assert_same_bits(x, values((2, 3, 4, 5)))


def test_unaligned_broadcast_and_interleaved_arrays(cpu_kernel):
    record = np.zeros(100, [("flag", "u1"), ("x", "f4"), ("out", "f4")])
    record["x"] = values(100)
    gpu_ops.dropout(record["x"], 0.5, seed=1, out=record["out"])
    assert_same_bits(record["out"], reference.apply("dropout", values(100), 0.5, seed=1))
    assert not record["flag"].any()
    x = np.broadcast_to(values(9), (5, 9))
    assert_same_bits(gpu_ops.dropout(x, 0.5, seed=1), reference.apply("dropout", x, 0.5, seed=1))


def test_numpy_scalars_serve_as_arguments():
    got = gpu_ops.dropout(values(50), np.float32(0.5), seed=np.uint64(2**63), offset=np.int8(3))
    assert_same_bits(got, reference.apply("dropout", values(50), 0.5, seed=2**63, offset=3))


def read_only(array):
    array.flags.writeable = False
    return array


MEMORY = np.ones(20, np.float32)
BAD = [
    ({"p": -0.1}, ValueError, "between 0 and 1, got -0.1"),
    ({"p": 1.1}, ValueError, "between 0 and 1"),
    ({"p": float("nan")}, ValueError, "got nan"),
    ({"p": "0.5"}, TypeError, "got str"),
    ({"p": np.ones(2)}, TypeError, "must be a number"),
    ({"seed": -1}, ValueError, "seed must be"),
    ({"seed": 2**64}, ValueError, "seed must be"),
    ({"seed": 1.0}, TypeError, "seed must be"),
    ({"seed": None}, TypeError, "seed must be"),
    ({"offset": -1}, ValueError, "offset must be"),
    ({"offset": 2**64 - 9}, ValueError, "smaller offset"),
    ({"x": np.ones(10, np.int32)}, TypeError, "got int32"),
    ({"x": np.ones(10, np.complex64)}, TypeError, "got complex64"),
    ({"x": np.ones(10, np.dtype("f4").newbyteorder())}, TypeError, "convert"),
    ({"x": [1.0] * 10}, TypeError, "numpy.asarray"),
    ({"out": read_only(MEMORY[10:])}, ValueError, "read-only"),
    ({"out": MEMORY[11:]}, ValueError, r"shape \(9,\) but x has \(10,\)"),
    ({"out": np.ones(10)}, TypeError, "out is float64 but x is float32"),
    ({"out": MEMORY[1:11]}, ValueError, "partly overlaps x"),
    ({"out": MEMORY[9::-1]}, ValueError, "partly overlaps x"),
    ({"out": np.lib.stride_tricks.as_strided(MEMORY[10:], (10,), (0,))}, ValueError, "share"),
    ({"residual": MEMORY[9:19]}, ValueError, "partly overlaps residual"),
    ({"residual": np.ma.masked_less(values(10), 0)}, TypeError, "residual is a masked array"),
    ({"residual": None}, TypeError, "residual must be"),
    ({"residual": np.ones((2, 10), np.float32)}, ValueError, "does not broadcast"),
    ({"bias": MEMORY[10:11]}, ValueError, "partly overlaps bias"),
    ({"bias": np.ones(3, np.float32)}, ValueError, "does not broadcast"),
    ({"bias": np.ones(10)}, TypeError, "astype"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD)
def test_bad_input_is_refused_before_anything_is_written(change, error, message):
    good = {"x": MEMORY[:10], "residual": values(10), "p": 0.5, "seed": 1, "out": MEMORY[10:]}
    with pytest.raises(error, match=message):
        gpu_ops.dropout_add(**good | change)
    assert (MEMORY == 1).all()


@pytest.mark.parametrize("shape", [values((2, 3)), (2, 1.5), (2, -1)])
def test_keep_mask_refuses_what_is_not_a_shape(shape):
    with pytest.raises((TypeError, ValueError), match="each size in shape must be an integer"):
        gpu_ops.keep_mask(shape, 0.5, seed=1)


def test_a_wrong_rank_is_told_what_to_pass():
    with pytest.raises(ValueError, match=r"\(N, C, H, W\).*\(3, 4, 5\).*x\[None\].*dropout1d"):
        gpu_ops.dropout2d(values((3, 4, 5)), 0.5, seed=1)
    for function in (gpu_ops.dropout1d, gpu_ops.dropout3d, gpu_ops.drop_path):
        with pytest.raises(ValueError, match="expected"):
            function(values(()), 0.5, seed=1)
