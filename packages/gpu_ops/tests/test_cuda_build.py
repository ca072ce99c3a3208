"""What can be known about the CUDA kernels without a GPU, other than their results."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from trainrig.gpu_ops import _cuda, _cuda_plan, _rule

from .layouts import channels_last

KINDS = ["flat", "planes", "channels", "transposed", "strided"]
KERNELS = [f"{kind}_{dtype}" for kind in KINDS for dtype in _rule.DTYPES]


def compile_for(architecture, kernels):
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(_cuda.source(*kernels), "dropout.cu", (), ())
    try:
        # CuPy adds -ftz=true to every compilation.
        options = [*_cuda.OPTIONS, "-ftz=true", f"-arch={architecture}", "--ptxas-options=-v"]
        options.append("--diag-suppress=177")  # the functions of other dtypes go unused
        try:
            nvrtc.compileProgram(program, options)
        except nvrtc.NVRTCError:
            pytest.fail(nvrtc.getProgramLog(program))
        return nvrtc.getCUBIN(program), nvrtc.getPTX(program).decode(), nvrtc.getProgramLog(program)
    finally:
        nvrtc.destroyProgram(program)


# Below sm_80, only the rounding to bfloat16 is other code.
@pytest.mark.parametrize(
    ("architecture", "dtype"), [("sm_75", "bfloat16"), ("sm_80", ""), ("sm_90", "")]
)
def test_nvrtc_builds_the_kernels(architecture, dtype):
    kernels = [name for name in KERNELS if name.endswith(dtype)]
    cubin, ptx, log = compile_for(architecture, kernels)
    assert cubin.startswith(b"\x7fELF")
    assert "warning" not in log
    bodies = {body.partition("(")[0]: body for body in ptx.split(".entry ")[1:]}
    assert set(bodies) == set(kernels)
    for name, body in bodies.items():
        assert re.match(rf"{name}\(\s*\.param \.align 8 \.b8 \w+\[488\]\s*\)", body), name
        assert not re.search(r"\.local|fma\.|(mul|add)\.ftz", body), name
        if not name.startswith("strided"):
            for access in ("ld", "st"):
                assert re.search(rf"{access}\.global\.(v4\.[ubf]32|v2\.[ubf]64)", body), name


def plan(x, axes, aligned=True, bias=None):
    dtype, units = _rule.DTYPES.index(x.dtype.name), _rule.unit_strides(x.shape, axes)
    bias = None if bias is None else np.broadcast_to(bias, x.shape).strides
    return _cuda_plan.plan(
        dtype, x.shape, units, aligned, 1, np.empty_like(x).strides, x.strides, bias, None
    )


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
    assert _cuda_plan.plan(2, (2**42,), (1,), True, 4, (1,), (1,), None, None).grid == 2**31 - 1


def test_too_many_axes_are_refused():
    with pytest.raises(ValueError, match="contiguous"):
        plan(np.empty((2,) * 9, np.float32).T, tuple(range(9)))


def test_misaligned_elements_are_refused():
    with pytest.raises(ValueError, match="multiple of 4 bytes"):
        plan(np.zeros(9, [("x", "f4"), ("flag", "u1")])["x"], (0,))
    with pytest.raises(ValueError, match="multiple of 4 bytes"):
        _cuda.run(0, None, 0, 1, 2, (9,), (1,), 1, 1.0, 0, 0, (64, (4,)), (130, (4,)), None, None)


def test_cupy_compiles_and_launches_on_a_stand_in_driver():
    result = subprocess.run(
        [sys.executable, "-m", "tests.cupy_without_gpu"],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"CUPY_CACHE_IN_MEMORY": "1"},
        text=True,
        capture_output=True,
    )
    assert (result.returncode, result.stdout) == (0, "checked\n"), result.stderr
    assert "Traceback" not in result.stderr  # ctypes only prints an error in a callback
